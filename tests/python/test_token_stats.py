"""Supports, score ids, temperatures and statistics, against float64 and against TRL's own head."""

import pytest
import torch
from support import (
    assert_near,
    each_operation,
    make_batch,
    make_ids,
    mix,
    needs_gpu,
    on_each_device,
    tolerance_of,
)

import grpojit
from grpojit import TokenStats

ALL = TokenStats._fields
each_stats_operation = pytest.mark.parametrize("operation", ["token_stats", "linear_token_stats"])
with_and_without_support = pytest.mark.parametrize("with_support", [False, True])


def exact_stats(
    batch, leaves, support_ids=None, score_ids=None, temperature=1.0, entropy_over=None
):
    logits = leaves[0] if len(leaves) == 1 else leaves[0] @ leaves[1].T
    if isinstance(temperature, torch.Tensor):
        temperature = temperature.view(len(temperature), -1, 1)
    logits, own = logits / temperature, batch.token_ids[..., None]
    whole = every = logits.log_softmax(-1)
    if support_ids is not None:
        ids = torch.cat([own, support_ids.where(support_ids >= 0, own)], -1)
        inside = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, ids, True)
        every = logits.where(inside, -1e4).log_softmax(-1)
    spread = every if entropy_over == "support" else whole
    scores = None
    if score_ids is not None:
        scores = every.gather(-1, score_ids.clamp(min=0)) * (score_ids >= 0) * batch.mask[..., None]
    per_token = [
        every.gather(-1, own)[..., 0],
        -(spread.exp() * spread).sum(-1),
        (2 * whole).logsumexp(-1),
        logits.mean(-1),
        logits.argmax(-1) == batch.token_ids,
    ]
    return TokenStats(*(each * batch.mask for each in per_token), scores)


def widen(leaves):
    return [leaf.detach().double().requires_grad_() for leaf in leaves]


def assert_same_stats(got, want, leaves, wide, tolerance=None):
    for ours, exact in zip(got, want, strict=True):
        if ours is not None:
            assert_near(ours, exact)
    want = [None if ours is None else exact for ours, exact in zip(got, want, strict=True)]
    gradients = torch.autograd.grad(mix(got), leaves), torch.autograd.grad(mix(want), wide)
    for ours, exact in zip(*gradients, strict=True):
        assert_near(ours, exact, tolerance or tolerance_of(ours.dtype))


def stats_of(batch, operation, outputs=ALL, **keywords):
    function = getattr(grpojit, operation)
    leaves = batch.leaves(operation)
    return function(*leaves, batch.token_ids, mask=batch.mask, outputs=outputs, **keywords)


def check(batch, operation, outputs=ALL, route=None, **keywords):
    leaves = batch.leaves(operation)
    got, wide = stats_of(batch, operation, outputs, route=route, **keywords), widen(leaves)
    assert_same_stats(got, exact_stats(batch, wide, **keywords), leaves, wide)
    return got


@on_each_device
@each_stats_operation
@with_and_without_support
@pytest.mark.parametrize("temperatures", [None, (4,), (4, 1), (4, 24)])
def test_every_output_and_gradient(device, operation, with_support, temperatures):
    batch = make_batch(device)
    support_ids, score_ids = make_ids(batch)
    temperature = 0.8 if temperatures is None else 0.5 + torch.rand(temperatures, device=device)
    keywords = {"support_ids": support_ids if with_support else None, "temperature": temperature}
    got = check(batch, operation, score_ids=score_ids, **keywords)
    assert [each.requires_grad for each in got] == [True, True, False, False, False, True]
    assert got.is_top1.dtype == torch.bool


@on_each_device
@each_stats_operation
def test_the_entropy_over_the_support(device, operation):
    batch = make_batch(device)
    support_ids, _ = make_ids(batch)
    check(
        batch, operation, ("logprobs", "entropy"), support_ids=support_ids, entropy_over="support"
    )


@on_each_device
@each_stats_operation
def test_only_what_is_asked_for_comes_back(device, operation):
    def names(stats):
        return [name for name in ALL if getattr(stats, name) is not None]

    batch = make_batch(device)
    _, score_ids = make_ids(batch)
    assert names(check(batch, operation, None)) == ["logprobs", "entropy"]
    assert names(check(batch, operation, ["is_top1", "entropy"])) == ["entropy", "is_top1"]
    assert names(check(batch, operation, (), score_ids=score_ids)) == ["score_logprobs"]
    alone = stats_of(batch, operation, "mean_logits")
    assert names(alone) == ["mean_logits"]
    assert not alone.mean_logits.requires_grad


@on_each_device
@each_stats_operation
def test_flat_ids_and_packed_tokens_give_the_same_bits(device, operation):
    def flat(ids):
        counts = (ids >= 0).sum(-1).flatten()
        return ids[ids >= 0], torch.nn.functional.pad(counts.cumsum(0), (1, 0))

    batch = make_batch(device)
    support_ids, score_ids = make_ids(batch)
    want = stats_of(batch, operation, support_ids=support_ids, score_ids=score_ids)
    rows, *rest = leaves = batch.leaves(operation)
    got = getattr(grpojit, operation)(
        rows.flatten(0, 1),
        *rest,
        batch.token_ids.flatten(),
        mask=batch.mask.flatten(),
        **dict(zip(["support_ids", "support_offsets"], flat(support_ids.flip(-1)), strict=True)),
        **dict(zip(["score_ids", "score_offsets"], flat(score_ids), strict=True)),
    )
    assert torch.equal(got.logprobs, want.logprobs.flatten())
    assert torch.equal(got.score_logprobs, want.score_logprobs[score_ids >= 0])
    # A sum sends back a gradient whose strides are 0.
    gradients = (torch.autograd.grad(each.score_logprobs.sum(), leaves) for each in (got, want))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair, tolerance_of(rows.dtype))


@on_each_device
@each_operation
def test_each_operation_takes_a_support_and_temperatures(device, operation):
    batch = make_batch(device)
    keywords = {
        "support_ids": make_ids(batch)[0],
        "temperature": 0.5 + torch.rand(4, device=device),
    }
    leaves = batch.leaves(operation)
    wide = widen(leaves)
    exact = exact_stats(batch, wide, **keywords)
    # As far from the clip bounds as before.
    drift = batch.old_logprobs - batch.statistics(*wide)[0]
    batch.old_logprobs = (exact.logprobs + drift).detach().float()
    loss, want = batch.loss(operation, **keywords), batch.formula(*exact[:2])
    assert_near(loss, want, 2e-4)
    for factor in [3.0, -0.5]:
        got = torch.autograd.grad(loss * factor, leaves, retain_graph=True)
        wanted = torch.autograd.grad(want * factor, wide, retain_graph=True)
        for pair in zip(got, wanted, strict=True):
            assert_near(*pair, tolerance_of(leaves[0].dtype))


@on_each_device
def test_a_support_takes_the_sparse_route_unless_another_is_named(device):
    batch = make_batch(device)
    for route, taken in [(None, "sparse"), ("portable", "portable")]:
        before = grpojit.counters()["calls_by_route"][taken]
        check(batch, "linear_token_stats", ["logprobs"], route, support_ids=make_ids(batch)[0])
        assert grpojit.counters()["calls_by_route"][taken] == before + 2


@on_each_device
@with_and_without_support
def test_autocast_and_a_gradient_buffer(device, with_support):
    batch = make_batch(device, torch.float32)
    support_ids, score_ids = make_ids(batch)
    keywords = {"support_ids": support_ids if with_support else None, "score_ids": score_ids}
    buffer = torch.ones_like(batch.weight)
    with torch.autocast(device, torch.bfloat16):
        got = stats_of(batch, "linear_token_stats", **keywords)
        mix(stats_of(batch, "linear_token_stats", grad_weight_buffer=buffer, **keywords)).backward()
    leaves = [batch.hidden, batch.weight]
    wide = widen(leaf.bfloat16() for leaf in leaves)
    assert_same_stats(got, exact_stats(batch, wide, **keywords), leaves, wide, 5e-3)
    (want,) = torch.autograd.grad(mix(exact_stats(batch, wide, **keywords)), wide[1])
    assert_near(buffer - 1, want, 5e-3)


@on_each_device
@with_and_without_support
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_trls_own_head(device, with_support, softcap):
    head = pytest.importorskip("trl.kernels.chunked_logprob").ChunkedLogProbFunction
    batch = make_batch(device, torch.float32)
    bias = torch.linspace(-1, 1, 203, device=device).requires_grad_()
    support_ids, score_ids = (each.flatten(0, 1) for each in make_ids(batch))
    hidden, token_ids = batch.hidden.flatten(0, 1), batch.token_ids.flatten()
    # TRL needs the token's own id in its support.
    support_ids = torch.cat([support_ids, token_ids[:, None]], 1) if with_support else None
    want = head.apply(
        *(hidden, batch.weight, bias, token_ids, 0.7, 64, softcap, 1.5),
        *(ALL[1:5], support_ids, score_ids),
    )
    got = grpojit.linear_token_stats(
        hidden,
        batch.weight,
        token_ids,
        bias=bias,
        temperature=0.7,
        logit_softcap=softcap,
        logit_scale=1.5,
        outputs=ALL,
        support_ids=support_ids,
        score_ids=score_ids,
    )
    leaves = [hidden, batch.weight, bias]
    assert_same_stats(got, want, leaves, leaves)


@on_each_device
@each_stats_operation
@with_and_without_support
def test_one_full_graph_serves_many_lengths_and_supports(device, operation, with_support):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    step = torch.compile(stats_of, fullgraph=True, backend=backend, dynamic=True)
    for seed, (length, width) in enumerate([(24, 12), (25, 40)]):
        batch = make_batch(device, shape=(4, length), seed=seed)
        support_ids, score_ids = make_ids(batch, width, 3 + 4 * seed)
        keywords = {
            "support_ids": support_ids if with_support else None,
            "score_ids": score_ids,
            "temperature": 0.5 + torch.rand(4, length, device=device),
        }
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            got = step(batch, operation, **keywords)
        leaves = batch.leaves(operation)
        wide = widen(leaves)
        assert_same_stats(got, exact_stats(batch, wide, **keywords), leaves, wide)


@needs_gpu
@each_stats_operation
@with_and_without_support
def test_a_cuda_graph_replays_on_new_ids_and_temperatures(operation, with_support):
    def make(seed):
        batch = make_batch("cuda", seed=seed)
        support_ids, score_ids = make_ids(batch, seed=seed)
        keywords = {"score_ids": score_ids, "temperature": torch.full((1,), 1.0 + seed).cuda()}
        return batch, keywords | ({"support_ids": support_ids} if with_support else {})

    (batch, keywords), (other, its_keywords) = make(0), make(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = stats_of(batch, operation, **keywords)
        gradients = torch.autograd.grad(mix(got), batch.leaves(operation))
    for name, tensor in (vars(batch) | keywords).items():
        tensor.detach().copy_((vars(other) | its_keywords)[name])
    graph.replay()
    wide = widen(other.leaves(operation))
    want = exact_stats(other, wide, **its_keywords)
    for pair in zip(got, want, strict=True):
        assert_near(*pair)
    for pair in zip(gradients, torch.autograd.grad(mix(want), wide), strict=True):
        assert_near(*pair, 5e-3)


@on_each_device
@pytest.mark.parametrize("name", ["support_ids", "score_ids"])
def test_an_id_past_the_vocabulary_is_reported(device, name):
    batch = make_batch(device)
    ids = make_ids(batch)[0]
    ids[1, 2, 3], batch.mask[1, 2] = 203, True
    with pytest.raises(ValueError, match="26"):
        stats_of(batch, "linear_token_stats", None, validate=True, **{name: ids})


@pytest.mark.parametrize(
    ("operation", "keywords", "error", "cause"),
    [
        ("token_stats", {"outputs": ["entropies"]}, ValueError, "'entropies'; wanted some of"),
        ("token_stats", {"outputs": ["score_logprobs"]}, ValueError, "score_ids is needed"),
        ("token_stats", {"outputs": ()}, ValueError, "outputs is empty"),
        ("token_stats", {"temperature": torch.ones(5)}, ValueError, r"temperature has shape \[5\]"),
        ("token_stats", {"support_ids": torch.ones(4, 24, 2)}, ValueError, "support_ids has dtype"),
        ("logprobs", {"score_ids": torch.ones(4, 24, 2).long()}, TypeError, "no tensor score_ids"),
        ("logprobs", {"outputs": ["entropy"]}, TypeError, "does not take outputs"),
    ],
)
def test_a_mistake_is_named(operation, keywords, error, cause):
    batch = make_batch()
    with pytest.raises(error, match=cause):
        getattr(grpojit, operation)(batch.logits, batch.token_ids, **keywords)
