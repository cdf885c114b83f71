"""`grad_weight_buffer` and `grad_bias_buffer`, as Megatron's `main_grad` would be passed."""

import pytest
import torch
from support import assert_near, make_batch, needs_gpu, on_each_device, tolerance_of
from torch.utils.checkpoint import checkpoint

each_linear_operation = pytest.mark.parametrize(
    "operation", ["linear_logprobs", "linear_grpo_loss"]
)


def expected(batch, bias):
    wide = [leaf.detach().double().requires_grad_() for leaf in (batch.hidden, batch.weight, bias)]
    loss = batch.formula(*batch.statistics(wide[0] @ wide[1].T + wide[2]))
    return torch.autograd.grad(loss, wide)


@on_each_device
@each_linear_operation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("buffered", [["weight"], ["bias"], ["weight", "bias"]])
def test_each_backward_adds_with_its_own_factor(device, operation, dtype, buffered):
    batch = make_batch(device, dtype)
    bias = torch.linspace(-0.01, 0.01, 203, device=device, dtype=dtype).requires_grad_()
    head = {"weight": batch.weight, "bias": bias}
    buffers = {name: torch.full_like(head[name], 0.01, dtype=torch.float32) for name in buffered}
    keywords = {f"grad_{name}_buffer": buffer for name, buffer in buffers.items()}
    loss = batch.loss(operation, bias=bias, **keywords)
    assert all((buffer == 0.01).all() for buffer in buffers.values())
    (loss * 3).backward(retain_graph=True)
    (loss * 2).backward()
    hidden, *wanted = expected(batch, bias)
    assert_near(batch.hidden.grad, 5 * hidden, tolerance_of(dtype))
    for (name, leaf), want in zip(head.items(), wanted, strict=True):
        assert (leaf.grad is None) == (name in buffers)
        got = buffers[name] - 0.01 if name in buffers else leaf.grad
        assert_near(got, 5 * want, tolerance_of(dtype))


@on_each_device
@each_linear_operation
def test_a_checkpointed_or_compiled_step_adds_once(device, operation):
    batch = make_batch(device)
    buffer = torch.zeros_like(batch.weight, dtype=torch.float32)

    def step(hidden):
        return batch.loss(operation, hidden, batch.weight, grad_weight_buffer=buffer).square()

    torch.compiler.reset()
    checkpoint(step, batch.hidden, use_reentrant=False).backward()
    checkpoint(step, batch.hidden, use_reentrant=True).backward()
    torch.compile(step, backend="aot_eager")(batch.hidden).backward()
    with torch.no_grad():
        step(batch.hidden)
    loss, (_, want) = batch.expected(operation)
    assert_near(buffer, 3 * 2 * loss * want, tolerance_of(batch.weight.dtype))


@on_each_device
def test_accumulating_in_the_forward(device):
    def step():
        return batch.loss(
            "linear_grpo_loss",
            grad_weight_buffer=buffer,
            accumulate_in_forward=True,
            loss_scale=0.5,
        )

    batch = make_batch(device)
    buffer = torch.zeros_like(batch.weight, dtype=torch.float32)
    hidden, weight = batch.expected("linear_grpo_loss")[1]
    for count in [1, 2]:
        loss = step()
        assert_near(buffer, count * weight / 2, tolerance_of(batch.weight.dtype))
        loss.backward()
        assert_near(buffer, count * weight / 2, tolerance_of(batch.weight.dtype))
    assert_near(batch.hidden.grad, hidden, tolerance_of(batch.weight.dtype))
    assert batch.weight.grad is None
    with pytest.raises(RuntimeError, match="pass the factor as loss_scale"):
        (step() / 2).backward()
    with pytest.raises(RuntimeError, match="this backward is not one that adds"):
        torch.autograd.grad(step(), batch.hidden)
    with pytest.raises(RuntimeError, match="checkpointing"):
        checkpoint(lambda: step().square(), use_reentrant=False).backward()


@needs_gpu
@pytest.mark.parametrize("in_forward", [False, True])
def test_each_replay_of_a_cuda_graph_adds(in_forward):
    batch = make_batch("cuda")
    buffer = torch.zeros_like(batch.weight, dtype=torch.float32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch.loss(
            "linear_grpo_loss", grad_weight_buffer=buffer, accumulate_in_forward=in_forward
        ).backward()
    graph.replay()
    graph.replay()
    assert_near(buffer, 2 * batch.expected("linear_grpo_loss")[1][1], 5e-3)


@pytest.mark.parametrize(
    ("keywords", "frozen", "cause"),
    [
        ({"grad_weight_buffer": torch.zeros(203, 32).bfloat16()}, False, "bfloat16.*wanted"),
        ({"grad_weight_buffer": torch.zeros(1, 32)}, False, r"\[1, 32\].*\[203, 32\]"),
        ({"grad_weight_buffer": torch.zeros(203, 32)}, True, "does not require a gradient"),
        ({"grad_weight_buffer": torch._neg_view(torch.zeros(203, 32))}, False, "negated view"),
        ({"grad_bias_buffer": torch.zeros(203)}, False, "there is no bias"),
    ],
)
def test_a_wrong_buffer_is_named(keywords, frozen, cause):
    batch = make_batch()
    batch.weight.requires_grad_(not frozen)
    with pytest.raises(ValueError, match=cause):
        batch.loss("linear_grpo_loss", **keywords)


@each_linear_operation
@pytest.mark.parametrize("leaf", [True, False])
def test_a_buffer_gets_only_what_the_weights_grad_would(operation, leaf):
    batch = make_batch()
    weight, buffer = batch.weight if leaf else batch.weight * 1, torch.zeros(203, 32)
    hidden, want = batch.expected(operation)[1]
    for second_backward in False, True:
        loss = batch.loss(operation, batch.hidden, weight, grad_weight_buffer=buffer)
        if second_backward:
            loss.backward(inputs=[batch.hidden], retain_graph=True)
        assert_near(torch.autograd.grad(loss, batch.hidden, retain_graph=True)[0], hidden)
        if leaf:
            assert_near(torch.autograd.grad(loss, weight, retain_graph=True)[0], want)
        assert not buffer.any()
    loss.backward(inputs=[batch.weight])
    assert_near(buffer, want)
