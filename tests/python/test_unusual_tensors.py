"""What plain PyTorch takes is taken, and what cannot be done raises."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import assert_near, each_operation, make_batch, on_each_device, tolerance_of
from torch.autograd import forward_ad

import grpojit

each_linear_operation = pytest.mark.parametrize(
    "operation", ["linear_logprobs", "linear_grpo_loss"]
)


def freed(tensor, offset=0):
    """As FSDP leaves a parameter: a view of a flat buffer that has no bytes."""
    flat = tensor.new_empty(offset + tensor.numel())
    view = flat[offset:].view(tensor.shape).requires_grad_(tensor.requires_grad)
    flat.untyped_storage().resize_(0)
    return view


@on_each_device
@pytest.mark.parametrize("offset", [0, 4096])
@pytest.mark.parametrize("name", ["hidden", "weight", "token_ids", "mask", "old_logprobs"])
def test_a_freed_tensor_is_named(device, name, offset):
    batch = make_batch(device, torch.float32)
    batch.loss("linear_grpo_loss")
    setattr(batch, name, freed(getattr(batch, name), offset))
    for autocasts in [False, True]:
        with (
            torch.autocast(device, torch.bfloat16, enabled=autocasts),
            pytest.raises(RuntimeError, match=f"^{name} has shape .* storage was freed"),
        ):
            batch.loss("linear_grpo_loss")


def test_a_freed_tensor_is_named_before_pytorch_would_copy_or_read_it():
    batch = make_batch()
    transposed = torch.randn(32, 203).T
    transposed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"^weight .* freed"):
        batch.loss("linear_logprobs", batch.hidden, transposed)
    with pytest.raises(RuntimeError, match=r"^epsilon_low .* freed"):
        batch.loss("grpo_loss", epsilon_low=freed(torch.ones(1)))


@each_linear_operation
def test_a_weight_that_is_freed_before_the_backward_reads_it_is_named(operation):
    batch = make_batch()
    loss = batch.loss(operation)
    batch.weight.untyped_storage().resize_(0)
    if operation == "linear_grpo_loss":
        # Its first backward reads nothing.
        torch.autograd.grad(loss, batch.hidden, retain_graph=True)
    with pytest.raises(RuntimeError, match=r"^weight .* freed"):
        torch.autograd.grad(loss, batch.hidden)


@on_each_device
@each_linear_operation
def test_gather_head_makes_the_weight_whole_for_each_pass(device, operation):
    @contextlib.contextmanager
    def gather():
        # As ZeRO-3 does it.
        weight.data = batch.weight.detach().clone()
        yield
        weight.data = weight.new_empty(0)

    batch = make_batch(device)
    weight = torch.nn.Parameter(batch.weight.new_empty(0))
    loss = batch.loss(operation, batch.hidden, weight, gather_head=gather)
    for _ in range(2):
        got = torch.autograd.grad(loss, [batch.hidden, weight], retain_graph=True)
        assert weight.numel() == 0
        for gradient, want in zip(got, batch.expected(operation)[1], strict=True):
            assert_near(gradient, want, tolerance_of(weight.dtype))


@each_operation
@pytest.mark.parametrize("form", ["plain", "half", "autocast", "inplace"])
def test_a_second_derivative_raises(operation, form):
    batch = make_batch(dtype=torch.float16 if form == "half" else None)
    keywords = {"inplace": True} if form == "inplace" and "linear" not in operation else {}

    def loss_of(*leaves):
        with torch.autocast("cpu", torch.bfloat16, enabled=form == "autocast"):
            return batch.loss(operation, *(leaf * 1 for leaf in leaves), **keywords)

    leaves = tuple(batch.leaves(operation))
    gradients = torch.autograd.grad(loss_of(*leaves), leaves, create_graph=True)
    assert all(map(torch.equal, gradients, torch.autograd.grad(loss_of(*leaves), leaves)))
    for gradient in gradients:
        with pytest.raises(RuntimeError, match="no second derivative"):
            gradient.square().sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hvp(loss_of, leaves, leaves)


@each_operation
def test_a_forward_mode_derivative_raises(operation):
    batch = make_batch()
    rows, *rest = (leaf.detach() for leaf in batch.leaves(operation))
    with forward_ad.dual_level():
        batch.loss(operation, rows, *rest)
        with pytest.raises(RuntimeError, match="no forward-mode"):
            batch.loss(operation, forward_ad.make_dual(rows, rows.clone()), *rest)


@on_each_device
@each_operation
def test_a_rollout_from_inference_mode_may_be_reused_before_the_backward(device, operation):
    batch = make_batch(device)
    with torch.inference_mode():
        rollout = {name: getattr(batch, name).clone() for name in ["mask", "old_logprobs"]}
        token_ids, advantages = batch.token_ids.clone(), batch.advantages.clone()
    function, leaves = getattr(grpojit, operation), batch.leaves(operation)
    if operation.endswith("logprobs"):
        loss = batch.formula(*function(*leaves, token_ids, mask=rollout["mask"]))
    else:
        loss, _ = function(*leaves, token_ids, advantages, entropy_coef=0.01, **rollout)
    with torch.inference_mode():
        token_ids.zero_()
    batch.check(operation, loss, retain_graph=True)
    batch.check(operation, loss)


@on_each_device
@each_linear_operation
@pytest.mark.parametrize("compiled", [False, True])
def test_a_head_with_any_strides(device, operation, compiled):
    def step(hidden, weight, biases):
        return batch.loss(operation, hidden.permute(1, 2, 0), weight.T, bias=biases[:, 0])

    batch = make_batch(device)
    leaves = [batch.hidden.permute(2, 0, 1), batch.weight.T, torch.randn(203, 2, device=device)]
    leaves = [leaf.detach().contiguous().requires_grad_() for leaf in leaves]
    want = batch.loss(operation, bias=leaves[2][:, 0].contiguous())
    wanted = torch.autograd.grad(want, [batch.hidden, batch.weight, leaves[2]])
    torch.compiler.reset()
    loss = (torch.compile(step, fullgraph=True) if compiled else step)(*leaves)
    hidden, weight, biases = torch.autograd.grad(loss, leaves)
    assert_near(loss, want)
    for got, gradient in zip([hidden.permute(1, 2, 0), weight.T, biases], wanted, strict=True):
        assert_near(got, gradient, tolerance_of(hidden.dtype))


def test_a_weight_whose_rows_are_one():
    batch = make_batch()
    weight = batch.weight[:1].expand(203, 32)
    logprobs, _ = grpojit.linear_logprobs(batch.hidden, weight, batch.token_ids)
    assert_near(logprobs, torch.full((4, 24), 1 / 203).log())


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_rewards_of_zero_and_one(device, dtype):
    rewards = torch.tensor([1, 0, 0, 1, 1, 1], dtype=dtype, device=device)
    assert grpojit.group_advantages(rewards, 3, estimator="rloo").tolist() == [
        1,
        -0.5,
        -0.5,
        0,
        0,
        0,
    ]


def test_a_process_group_that_is_made_again_is_the_one_that_is_used(monkeypatch):
    def all_reduce(tensor, group, real=dist.all_reduce):
        used.append(group)
        real(tensor, group=group)

    batch, groups = make_batch(), []
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    for _ in range(2):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            groups.append(dist.group.WORLD)
            used = []
            batch.check("linear_logprobs", batch.loss("linear_logprobs", process_group=groups[-1]))
            assert used and all(group is groups[-1] for group in used)
            for destroyed in groups[:-1]:
                with pytest.raises(ValueError, match="process_group was destroyed"):
                    batch.loss("linear_logprobs", process_group=destroyed)
        finally:
            dist.destroy_process_group()


@on_each_device
def test_an_fp32_weight_may_stand_beside_bf16_hidden_states(device):
    hidden = torch.randn(5, 16, device=device).bfloat16().requires_grad_()
    weight = torch.randn(53, 16, device=device, requires_grad=True)
    ids = torch.randint(53, (5,), device=device)
    got = grpojit.linear_logprobs(hidden, weight, ids)[0]
    want = (hidden.double() @ weight.double().T).log_softmax(-1).gather(1, ids[:, None])[:, 0]
    assert_near(got, want, 1e-5)
    gradients = (torch.autograd.grad(each.sum(), (hidden, weight)) for each in (got, want))
    for ours, true, tolerance in zip(*gradients, (5e-3, 1e-4), strict=True):
        assert ours.dtype == true.dtype
        assert_near(ours, true.double(), tolerance)


@each_operation
@pytest.mark.parametrize("form", [lambda x: torch._neg_view(-x), torch.Tensor.to_sparse])
def test_inputs_whose_values_are_not_in_their_memory(operation, form):
    batch = make_batch()
    lazy = make_batch()
    lazy.old_logprobs, lazy.advantages = form(batch.old_logprobs), form(batch.advantages)
    source = batch if operation.endswith("logprobs") else lazy
    batch.check(operation, source.loss(operation, *map(form, batch.leaves(operation))))


@each_operation
def test_upstream_gradients_whose_values_are_not_in_their_memory(operation):
    def gradient(upstream):
        extra = [] if operation.endswith("logprobs") else [batch.advantages]
        output = getattr(grpojit, operation)(*leaves, batch.token_ids, *extra)[0]
        return torch.autograd.grad(output, leaves[0], upstream(output))[0]

    batch = make_batch()
    leaves = batch.leaves(operation)
    want = gradient(torch.ones_like)
    assert torch.equal(gradient(lambda x: torch._neg_view(-torch.ones_like(x))), want)
    assert torch.equal(gradient(lambda x: torch.ones_like(x).to_sparse()), want)
    assert not gradient(lambda x: torch._efficientzerotensor(x.shape)).any()


@contextlib.contextmanager
def autocast_to_fp32(device):
    """The CPU's context manager turns this dtype down, and the GPU's takes it."""
    with torch.autocast(device, torch.bfloat16):
        torch.set_autocast_dtype(device, torch.float32)
        yield


@on_each_device
@each_linear_operation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_fp32_autocast_computes_in_fp32(device, operation, dtype):
    batch = make_batch(device, dtype)
    want = batch.loss(operation, batch.hidden.float(), batch.weight.float())
    with autocast_to_fp32(device):
        loss = batch.loss(operation)
    assert loss == want
    batch.check(operation, loss)


def test_autocast_does_not_round_float64():
    batch = make_batch()
    with torch.autocast("cpu"), pytest.raises(ValueError, match="hidden has dtype fp64"):
        batch.loss("linear_logprobs", batch.hidden.double(), batch.weight.double())
