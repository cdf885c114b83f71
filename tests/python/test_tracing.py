"""The operations as `torch.library` operators."""

import pytest
import torch
from support import assert_near, each_operation, make_batch, needs_gpu, on_each_device, tolerance_of

import grpojit


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@on_each_device
@each_operation
def test_opcheck(device, operation):
    batch = make_batch(device, torch.float32)
    extra = [] if operation.endswith("logprobs") else [batch.advantages]
    torch.library.opcheck(
        getattr(torch.ops.grpojit, operation).default,
        (*batch.leaves(operation), batch.token_ids, *extra),
        {"mask": batch.mask, "names": ["temperature"], "numbers": [0.7]},
    )


@on_each_device
def test_opcheck_of_the_advantages(device):
    rewards = torch.rand(8, device=device)
    settings = {"names": ["group_size"], "integers": [4]}
    torch.library.opcheck(torch.ops.grpojit.group_advantages.default, (rewards,), settings)


@on_each_device
@each_operation
def test_one_full_graph_serves_many_lengths_and_two_backwards(device, operation):
    backend = "inductor" if device == "cuda" else "aot_eager"
    step = torch.compile(
        lambda batch: batch.loss(operation), fullgraph=True, backend=backend, dynamic=True
    )
    for seed, length in enumerate([24, 25, 40]):
        batch = make_batch(device, shape=(4, length), seed=seed)
        with (
            torch._functorch.config.patch(donated_buffer=False),
            torch.compiler.set_stance("fail_on_recompile" if seed else "default"),
        ):
            loss = step(batch)
            batch.check(operation, loss, 3.0, retain_graph=True)
            batch.check(operation, loss, -0.5)


def test_inductor_with_autocast_settings_and_metrics():
    batch = make_batch()

    def step(hidden, weight, rewards, beta):
        with torch.autocast("cpu", torch.bfloat16):
            return grpojit.linear_grpo_loss(
                hidden.tanh(),
                weight,
                batch.token_ids,
                grpojit.group_advantages(rewards, 2),
                ref_logprobs=batch.old_logprobs,
                beta=beta,
                loss_type="grpo",
                surrogate="return -gain * ratio * advantage;",
                surrogate_parameters={"gain": 2},
            )

    compiled = torch.compile(step, fullgraph=True)
    for beta in [0.1, 0.2]:
        arguments = batch.hidden, batch.weight, batch.advantages, beta
        (loss, metrics), (want, wanted) = compiled(*arguments), step(*arguments)
        assert_near(loss, want)
        assert_near(metrics["kl"], wanted["kl"])
        assert_near(*(torch.autograd.grad(each, batch.weight)[0] for each in (loss, want)))
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(compiled(*arguments)[0], batch.weight, create_graph=True)


@pytest.mark.parametrize("operation", ["linear_logprobs", "grpo_loss"])
@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"backend": "aot_eager"}),
        pytest.param("cuda", {"backend": "inductor"}, marks=needs_gpu),
        pytest.param("cuda", {"backend": "inductor", "mode": "reduce-overhead"}, marks=needs_gpu),
    ],
)
def test_numbers_that_change_at_each_step_stay_symbolic(operation, device, options):
    def step(count, fraction, scale):
        keywords = {"temperature": fraction, "logit_scale": scale, "max_seqlen": count}
        if operation == "grpo_loss":
            keywords.update(num_items_in_batch=count, num_sequences=count / 8)
            keywords.update(beta=fraction, ref_logprobs=batch.old_logprobs)
            keywords.update(loss_scale=fraction, top_entropy_quantile=1 - fraction)
        return batch.loss(operation, **keywords) * fraction

    batch = make_batch(device)
    leaves = batch.leaves(operation)
    compiled = torch.compile(step, fullgraph=True, **options)
    for i in range(1, 51):
        arguments = 100 + i, 0.4 + i / 100, torch.tensor([1 - i / 100], device=device)
        with torch.compiler.set_stance("fail_on_recompile" if i > 2 else "default"):
            loss = compiled(*arguments)
        want = step(*arguments)
        assert_near(loss, want, 1e-5)
        for pair in zip(*(torch.autograd.grad(each, leaves) for each in (loss, want)), strict=True):
            assert_near(*pair, tolerance_of(leaves[0].dtype))


@on_each_device
def test_the_samplers_correction_and_its_metrics_eager_and_compiled(device):
    def step(most):
        return grpojit.linear_grpo_loss(
            batch.hidden,
            batch.weight,
            batch.token_ids,
            batch.advantages,
            sampling_logprobs=batch.old_logprobs,
            sampler_correction="truncate",
            sampler_ratio_max=most,
            surrogate="return -ratio * advantage * surrogate_input;",
            surrogate_input=batch.mask.float(),
        )

    batch = make_batch(device)
    logprobs, _ = batch.statistics(batch.hidden.double(), batch.weight.double())
    ratio = (logprobs - batch.old_logprobs).exp()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for most in [1.2, 1.4]:
        want = -(ratio.clamp(max=most) * batch.advantages[:, None] * batch.mask).mean()
        for loss, metrics in [step(most), compiled(most)]:
            assert_near(loss, want, 2e-4)
            assert_near(metrics["mean_sampler_ratio"], ratio.clamp(max=most).mean(), 2e-4)
            assert_near(metrics["sampler_cut_ratio"], (ratio > most).double().mean())
            assert not metrics.keys() & {"kl", "approx_kl"}


def test_an_exported_call_is_saved_and_loaded(tmp_path):
    class Scorer(torch.nn.Module):
        def forward(self, logits, token_ids):
            return grpojit.logprobs(logits, token_ids, temperature=0.7, logit_scale=2)

    batch, path = make_batch(), tmp_path / "scorer.pt2"
    arguments = batch.logits.detach(), batch.token_ids
    torch.export.save(torch.export.export(Scorer(), arguments), path)
    assert all(map(torch.equal, torch.export.load(path).module()(*arguments), Scorer()(*arguments)))


def test_a_compiled_loss_reads_a_path(tmp_path):
    def step():
        return batch.loss("grpo_loss", surrogate=path)

    batch, path = make_batch(), tmp_path / "clip.surrogate"
    path.write_text("return -min(ratio * advantage, clamp(ratio, 0.8f, 1.2f) * advantage);")
    # PyTorch 2.6 breaks the graph to turn a Path into text.
    compiled = torch.compile(step, fullgraph=torch.__version__ >= "2.7", backend="aot_eager")
    batch.check("grpo_loss", compiled())


def test_a_compiled_saved_state_follows_the_planner_across_the_limit():
    step = torch.compile(
        lambda batch: batch.loss("linear_logprobs", workspace_limit=4 << 20),
        fullgraph=True,
        backend="aot_eager",
        dynamic=True,
    )
    for length, route in [(8, "portable"), (10, "portable"), (100, "portable_lean")]:
        batch = make_batch(shape=(4, length), vocab=5000)
        before = grpojit.counters()["calls_by_route"][route]
        batch.check("linear_logprobs", step(batch))
        assert grpojit.counters()["calls_by_route"][route] == before + 2


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_head_saves_its_hidden_gradient_where_the_scores_do_not_fit(compiled):
    batch = make_batch(shape=(4, 150), vocab=5000)
    weight, upstream = batch.weight.detach(), torch.randn(4, 150)

    def step(hidden):
        logprobs, _ = grpojit.linear_logprobs(
            hidden, weight, batch.token_ids, workspace_limit=8 << 20
        )
        return (logprobs * upstream).sum()

    before = grpojit.counters()["calls_by_route"]
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    (got,) = torch.autograd.grad(run(batch.hidden), batch.hidden)
    after = grpojit.counters()["calls_by_route"]
    assert [after[route] - before[route] for route in ("portable", "direct")] == [1, 1]
    plain = (batch.statistics(batch.hidden.double(), weight.double())[0] * upstream).sum()
    assert_near(got, torch.autograd.grad(plain, batch.hidden)[0])


@needs_gpu
@pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
def test_inductors_cuda_graphs(operation):
    step = torch.compile(
        lambda batch: batch.loss(operation), fullgraph=True, mode="reduce-overhead"
    )
    for seed in range(4):
        batch = make_batch("cuda", seed=seed)
        batch.check(operation, step(batch))


@each_operation
@pytest.mark.parametrize("reads_an_input", [True, False])
def test_a_compiled_second_derivative_raises(operation, reads_an_input):
    batch = make_batch()
    rows, *rest = batch.leaves(operation)
    rest = [each.detach() for each in rest]
    step = torch.compile(
        lambda rows: batch.loss(operation, rows if reads_an_input else rows * 2, *rest),
        fullgraph=True,
        backend="aot_eager",
    )
    loss = step(rows)
    with pytest.raises(RuntimeError, match=r"no second derivative|double backward|create_graph"):
        (gradient,) = torch.autograd.grad(loss, rows, create_graph=True)
        (loss + gradient.square().sum()).backward()
