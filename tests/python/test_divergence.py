"""The divergences through autograd, against plain PyTorch in float64."""

import pytest
import torch
from support import assert_near, make_batch, needs_gpu, on_each_device, tolerance_of

import grpojit

each_kind = pytest.mark.parametrize("kind", ["forward_kl", "reverse_kl", "jsd"])


class Pair:
    """A student, and a wider teacher."""

    def __init__(self, device="cpu", dtype=None, **sizes):
        student = make_batch(device, dtype, **sizes)
        teacher = make_batch(device, dtype, width=48, seed=1, **sizes)
        self.leaves = [student.hidden, student.weight]
        self.heads = [*self.leaves, teacher.hidden, teacher.weight]
        self.logits = [student.logits, teacher.logits]
        self.mask, self.token_ids = student.mask, student.token_ids
        self.upstream = student.old_logprobs

    def exact(self, kind, beta=0.5, temperature=1.0, tensors=None):
        """The float64 leaves, and each token's divergence, entropy and log-prob."""
        wide = [each.detach().double().requires_grad_() for each in tensors or self.heads]
        logits = wide if len(wide) == 2 else [wide[0] @ wide[1].T, wide[2] @ wide[3].T]
        s, t = ((each / temperature).log_softmax(-1) for each in logits)
        m = (beta * t.exp() + (1 - beta) * s.exp()).log()
        terms = {
            "forward_kl": t.exp() * (t - s),
            "reverse_kl": s.exp() * (s - t),
            "jsd": beta * t.exp() * (t - m) + (1 - beta) * s.exp() * (s - m),
        }[kind]
        chosen = s.gather(-1, self.token_ids[..., None])[..., 0]
        results = terms.sum(-1), -(s.exp() * s).sum(-1), chosen
        return wide[: len(wide) // 2], [each * self.mask for each in results]


def assert_same_gradients(got, leaves, want, wide):
    pairs = (
        torch.autograd.grad(got, leaves, retain_graph=True),
        torch.autograd.grad(want, wide, retain_graph=True),
    )
    for leaf, gradient, wanted in zip(leaves, *pairs, strict=True):
        assert gradient.dtype == leaf.dtype
        assert_near(gradient, wanted, tolerance_of(leaf.dtype))


@on_each_device
@each_kind
@pytest.mark.parametrize("function", ["linear_divergence", "divergence"])
def test_a_policy_loss_and_a_divergence_share_one_call_and_two_backwards(device, kind, function):
    pair = Pair(device)
    tensors = pair.heads if function == "linear_divergence" else pair.logits
    keywords = {"jsd_beta": 0.2, "temperature": 1.5, "mask": pair.mask, "token_ids": pair.token_ids}
    got = getattr(grpojit, function)(*tensors, kind=kind, **keywords)
    wide, want = pair.exact(kind, 0.2, 1.5, tensors)
    for ours, exact in zip(got, want, strict=True):
        assert_near(ours, exact)
    assert not got[1].requires_grad
    for factor in 1, -3:
        losses = [(each[0] * factor + each[2].exp() * pair.upstream).sum() for each in (got, want)]
        assert_same_gradients(losses[0], tensors[: len(wide)], losses[1], wide)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_head_keeps_no_logits_and_its_backward_calls_nothing(device, dtype):
    pair = Pair(device, dtype)
    pair.heads[1].requires_grad_(False)
    flat = [each.flatten(0, -2) for each in pair.heads]
    got, _ = grpojit.linear_divergence(*flat, kind="reverse_kl", mask=pair.mask.flatten())
    assert sum(each.numel() for each in got.grad_fn.saved_tensors) == got.numel() * (32 + 1)
    wide, want = pair.exact("reverse_kl")
    before = grpojit.counters()["calls_by_route"]
    losses = [(each.view_as(pair.upstream) * pair.upstream).sum() for each in (got, want[0])]
    assert_same_gradients(losses[0], pair.leaves[:1], losses[1], wide[:1])
    assert grpojit.counters()["calls_by_route"] == before


@on_each_device
@pytest.mark.parametrize(
    ("keywords", "aggregate"),
    [
        ({}, lambda each, mask: each.sum() / mask.sum()),
        ({"num_items_in_batch": 500, "world_size": 2}, lambda each, _: each.sum() / 250),
        ({"aggregation": "sequence_mean"}, lambda each, mask: (each.sum(1) / mask.sum(1)).mean()),
        (
            {"aggregation": "fixed_length", "max_completion_length": 50, "loss_scale": 4},
            lambda each, _: each.sum() / 50,
        ),
    ],
)
def test_the_loss_aggregates_as_the_policy_loss_does(device, keywords, aggregate):
    pair = Pair(device)
    loss, metrics = grpojit.linear_divergence_loss(
        *pair.heads, kind="jsd", mask=pair.mask, **keywords
    )
    wide, (each, entropy, _) = pair.exact("jsd")
    assert_near(loss, want := aggregate(each, pair.mask))
    assert_near(metrics["mean_divergence"], each.sum() / pair.mask.sum())
    assert_near(metrics["mean_entropy"], entropy.sum() / pair.mask.sum())
    for factor in 2, -1:
        assert_same_gradients(loss * factor, pair.leaves, want * factor, wide)


@on_each_device
@pytest.mark.parametrize("function", ["linear_divergence", "linear_divergence_loss"])
def test_fp32_heads_under_autocast_add_to_a_buffer_in_little_memory(device, function):
    pair = Pair(device, torch.bfloat16)
    heads = [each.detach().float().requires_grad_() for each in pair.heads]
    buffer = torch.ones_like(heads[1])
    keywords = {"grad_weight_buffer": buffer, "workspace_limit": (3 << 20) + 60000}
    with torch.autocast(device, torch.bfloat16):
        got, _ = getattr(grpojit, function)(*heads, kind="forward_kl", mask=pair.mask, **keywords)
    (got.sum() * (pair.mask.sum() if function.endswith("loss") else 1)).backward()
    wide, want = pair.exact("forward_kl")
    for ours, exact in zip(
        [heads[0].grad, buffer - 1], torch.autograd.grad(want[0].sum(), wide), strict=True
    ):
        assert_near(ours, exact, 5e-3)
    assert all(each.grad is None for each in heads[1:])


@on_each_device
def test_an_fp16_loss_takes_its_scale_before_any_rounding(device):
    pair = Pair(device, torch.float16)
    keywords = {"kind": "forward_kl", "mask": pair.mask, "num_items_in_batch": 1e6}
    loss, _ = grpojit.linear_divergence_loss(*pair.heads, **keywords)
    wide, want = pair.exact("forward_kl")
    assert_same_gradients(loss * 65536, pair.leaves, want[0].sum() * 0.065536, wide)


@on_each_device
def test_the_gradient_may_overwrite_the_logits(device):
    pair = Pair(device)
    logits = pair.logits[0] * 1
    got, _ = grpojit.divergence(logits, pair.logits[1], kind="jsd", mask=pair.mask, inplace=True)
    wide, want = pair.exact("jsd", tensors=pair.logits)
    assert_same_gradients(got.sum(), pair.logits[:1], want[0].sum(), wide)
    assert_near(logits, torch.autograd.grad(want[0].sum(), wide)[0], tolerance_of(logits.dtype))


def test_one_full_graph_serves_many_lengths_and_mixtures():
    def step(heads, mask, token_ids, beta):
        keywords = {"kind": "jsd", "jsd_beta": beta, "mask": mask}
        each, _, chosen = grpojit.linear_divergence(*heads, token_ids=token_ids, **keywords)
        loss, _ = grpojit.linear_divergence_loss(*heads, aggregation="token_sum", **keywords)
        return (each - chosen).sum() + loss

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager", dynamic=True)
    # PyTorch 2.6 makes a float symbolic only once it has changed.
    first = [(24, 0.3), (32, 0.4)][: 1 + (torch.__version__ < "2.7")]
    for length, beta in [*first, (40, 0.6)]:
        pair = Pair(shape=(4, length))
        with (
            torch._functorch.config.patch(donated_buffer=False),
            torch.compiler.set_stance("fail_on_recompile" if length == 40 else "default"),
        ):
            got = compiled(pair.heads, pair.mask, pair.token_ids, beta)
            wide, (each, _, chosen) = pair.exact("jsd", beta)
            assert_near(got, want := (2 * each - chosen).sum())
            assert_same_gradients(got, pair.leaves, want, wide)


@needs_gpu
def test_a_cuda_graph_replays_the_loss_under_any_mask():
    pair = Pair("cuda")

    def step():
        loss, _ = grpojit.linear_divergence_loss(*pair.heads, kind="jsd", mask=pair.mask)
        return loss, *torch.autograd.grad(loss, pair.leaves)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        captured = step()
    pair.mask[:, ::2] = False
    graph.replay()
    wide, (each, _, _) = pair.exact("jsd")
    want = each.sum() / pair.mask.sum()
    for ours, exact in zip(captured, [want, *torch.autograd.grad(want, wide)], strict=True):
        assert_near(ours, exact, 5e-3)


def test_heads_that_differ_in_padding_need_the_true_size():
    pair = Pair()
    padded = [*pair.heads[:3], torch.nn.functional.pad(pair.heads[3], (0, 0, 0, 5), value=9)]
    with pytest.raises(
        ValueError, match=r"203 ids and the teacher 208; .* give the true vocab_size"
    ):
        grpojit.linear_divergence(*padded, kind="jsd")
    got, _ = grpojit.linear_divergence(*padded, kind="jsd", mask=pair.mask, vocab_size=203)
    assert_near(got, pair.exact("jsd")[1][0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kind": "kl"}, "forward_kl"),
        ({"kind": None}, "kind is None"),
        ({"jsd_beta": 1.0}, "for a KL, choose that kind"),
        ({"vocab_size": 204}, "vocab_size is 204, but the student has 203"),
        ({"teacher_bias": torch.zeros(7)}, r"teacher_bias has shape \[7\]; wanted \[203\]"),
        ({"workspace_limit": 1000}, "needs at least"),
        ({"route": "fused"}, "has no fused route"),
        ({"gradient_tolerance": 0.1}, "does not take gradient_tolerance$"),
        ({"aggregation": "sequence_mean"}, "cu_seqlens is needed"),
    ],
)
def test_bad_input_is_named(keywords, message):
    flat = [each.flatten(0, -2) for each in Pair().heads]
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        grpojit.linear_divergence_loss(*flat, **{"kind": "jsd"} | keywords)
