"""The operations in eager PyTorch."""

import gc
import threading
import weakref

import pytest
import torch
from conftest import CASES
from safetensors import safe_open
from support import assert_near, each_operation, make_batch, needs_gpu, on_each_device, tolerance_of
from torch.utils.checkpoint import checkpoint

import grpojit
from grpojit._torch import calls, memory


def calls_on(*routes):
    return sum(grpojit.counters()["calls_by_route"][route] for route in routes)


@on_each_device
def test_the_worked_cases(device):
    for path in sorted(CASES.iterdir()):
        with safe_open(path, "pt", device) as file:
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            settings = {k: v for k, v in file.metadata().items() if k not in ("source", "format")}
        expected = {name[9:]: tensors.pop(name) for name in list(tensors) if "expected" in name}
        leaves = {n: tensors[n].requires_grad_() for n in tensors if f"grad_{n}" in expected}
        function = grpojit.grpo_loss if "logits" in tensors else grpojit.linear_grpo_loss
        loss, results = function(**tensors, **settings, return_logprobs=True)
        loss.backward()
        dtype = tensors["logits" if "logits" in tensors else "hidden"].dtype
        for name, want in expected.items():
            if name.startswith("grad_"):
                assert_near(leaves[name[5:]].grad, want, tolerance_of(dtype))
            else:
                got = (results | {"loss": loss})[name].double()
                torch.testing.assert_close(got, want.double().view_as(got), atol=2e-4, rtol=2e-4)


@on_each_device
@each_operation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_two_backwards_with_their_own_upstream_gradients(device, operation, dtype):
    batch = make_batch(device, dtype)
    loss = batch.loss(operation)
    first = batch.check(operation, loss, 370.0, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    batch.check(operation, loss, -41.0)
    assert all(map(torch.equal, first, kept))


@on_each_device
@each_operation
def test_several_forwards_before_their_backwards(device, operation):
    batches = [make_batch(device, seed=seed) for seed in range(3)]
    losses = [batch.loss(operation) for batch in batches]
    for i in [1, 0, 2]:
        batches[i].check(operation, losses[i])


@on_each_device
@each_operation
def test_fp16_takes_the_loss_scale_before_it_rounds(device, operation):
    batch = make_batch(device, torch.float16)
    if operation.endswith("logprobs"):
        loss = batch.loss(operation) * batch.mask.sum() / 1e6
    else:
        loss = batch.loss(operation, num_items_in_batch=1e6)
    got = torch.autograd.grad(loss * 65536, batch.leaves(operation))
    for gradient, want in zip(got, batch.expected(operation)[1], strict=True):
        assert_near(gradient, want * batch.mask.sum() * 65536 / 1e6, 5e-3)


@needs_gpu
@pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
def test_a_gpu_takes_a_wave_of_whole_tiles_and_then_split_ones(operation):
    batch = make_batch("cuda", shape=(4, 1100), width=1528, vocab=9001)
    first, second = (batch.check(operation, batch.loss(operation)) for _ in range(2))
    assert all(map(torch.equal, first, second))


@on_each_device
@each_operation
def test_the_gradient_of_a_slice_reaches_its_parent(device, operation):
    batch = make_batch(device)
    rows, *rest = batch.leaves(operation)
    parent = torch.nn.functional.pad(rows.detach(), (1, 2, 3, 1), value=torch.nan).requires_grad_()
    batch.loss(operation, parent[:, 3:-1, 1:-2], *rest).backward()
    want = torch.nn.functional.pad(batch.expected(operation)[1][0], (1, 2, 3, 1))
    assert_near(parent.grad, want, tolerance_of(rows.dtype))


@on_each_device
def test_a_backward_through_the_entropy_alone_with_a_frozen_head(device):
    batch = make_batch(device)
    batch.weight.requires_grad_(False)
    grpojit.linear_logprobs(batch.hidden, batch.weight, batch.token_ids)[1].sum().backward()
    wide = batch.hidden.detach().double().requires_grad_()
    batch.statistics(wide, batch.weight.double())[1].sum().backward()
    assert_near(batch.hidden.grad, wide.grad, tolerance_of(batch.hidden.dtype))
    assert batch.weight.grad is None


@on_each_device
@pytest.mark.parametrize("operation", ["logprobs", "grpo_loss"])
@pytest.mark.parametrize("inplace", [False, True, "backward"])
def test_logits_are_overwritten_only_when_asked_and_then_autograd_knows(device, operation, inplace):
    batch = make_batch(device)
    logits = batch.logits * 1
    also_saved = logits.square().sum()
    loss = batch.loss(operation, logits, inplace=inplace)
    assert torch.equal(logits, batch.logits) == (inplace is not True or operation == "logprobs")
    batch.check(operation, loss, 3.0, retain_graph=True)
    assert torch.equal(logits, batch.logits) == (not inplace)
    for again in [also_saved, loss] if inplace else []:
        with pytest.raises(RuntimeError, match="inplace"):
            again.backward()


@on_each_device
@pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
def test_autocast_gives_fp32_weights_their_gradient_in_fp32(device, operation):
    batch = make_batch(device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        loss = batch.loss(operation)
    loss.backward()
    want, gradients = batch.expected(operation, batch.hidden.bfloat16(), batch.weight.bfloat16())
    assert_near(loss, want, 2e-4)
    assert_near(batch.hidden.grad, gradients[0], 5e-3)
    assert_near(batch.weight.grad, gradients[1], 5e-3)
    assert not torch.equal(batch.weight.grad, batch.weight.grad.bfloat16().float())


@on_each_device
@each_operation
def test_without_gradients_and_under_saved_tensor_hooks(device, operation):
    batch = make_batch(device)
    for mode in [torch.no_grad, torch.inference_mode]:
        with mode():
            loss = batch.loss(operation, inplace=None if "linear" in operation else True)
        assert not loss.requires_grad
        assert_near(loss, batch.expected(operation)[0], 2e-4)
    batch.check(operation, checkpoint(batch.loss, operation, use_reentrant=False))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        losses = [batch.loss(operation), make_batch(device, seed=1).loss(operation)]
    batch.check(operation, losses[0])


@pytest.mark.parametrize("copied", [False, True])
def test_a_saved_state_is_used_only_from_the_storage_that_the_forward_wrote(monkeypatch, copied):
    def unpack(tensor):
        # Another storage at the same address, as an allocator may give to a hook's copy.
        is_state = tensor.dtype == torch.uint8
        return torch.from_numpy(tensor.numpy()) if copied and is_state else tensor

    def take_record(*arguments, real=calls._take_record):
        records.append(real(*arguments))
        return records[-1]

    records = []
    monkeypatch.setattr(calls, "_take_record", take_record)
    batch = make_batch()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
        loss = batch.loss("linear_logprobs")
    batch.check("linear_logprobs", loss)
    assert [record is None for record in records] == [copied]


@each_operation
def test_nothing_outlives_the_graph(operation):
    batch = make_batch()
    rows, *rest = batch.leaves(operation)
    gc.disable()
    try:
        rows = rows * 1
        alive = weakref.ref(rows)
        loss = batch.loss(operation, rows, *rest)
        del rows
        loss.backward()
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
def test_a_leaner_route_runs_when_the_allocator_refuses(monkeypatch, operation):
    def allocate(size, empty, real=memory.buffer):
        if size > 6 << 20:
            raise torch.cuda.OutOfMemoryError("too much")
        return real(size, empty)

    monkeypatch.setattr(memory, "buffer", allocate)
    batch = make_batch(shape=(4, 128), vocab=5000)
    batch.check(operation, batch.loss(operation))
    monkeypatch.setattr(memory, "buffer", lambda size, empty: allocate(size << 20, empty))
    with pytest.raises(torch.cuda.OutOfMemoryError):
        batch.loss(operation)


@needs_gpu
def test_a_leaner_route_runs_when_the_gpu_is_full():
    batch = make_batch("cuda", shape=(4, 1024), vocab=32000)
    before = calls_on("lean", "portable_lean")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (150 << 20)
    torch.cuda.set_per_process_memory_fraction(
        room / torch.cuda.get_device_properties(0).total_memory
    )
    try:
        loss = batch.loss("linear_logprobs")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert calls_on("lean", "portable_lean") == before + 1
    batch.check("linear_logprobs", loss)


@needs_gpu
@each_operation
def test_a_cuda_graph_replays_forward_and_backward_on_new_data(operation):
    batch, other = make_batch("cuda", vocab=211), make_batch("cuda", vocab=211, seed=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = batch.loss(operation, autotune="on")
        gradients = torch.autograd.grad(loss * 2, batch.leaves(operation))
    for name, tensor in vars(batch).items():
        tensor.detach().copy_(getattr(other, name))
    graph.replay()
    want, wanted = other.expected(operation)
    assert_near(loss, want, 2e-4)
    for gradient, expected in zip(gradients, wanted, strict=True):
        assert_near(gradient, 2 * expected, 5e-3)


@needs_gpu
def test_a_call_follows_the_current_stream():
    batch = make_batch("cuda")
    want = grpojit.logprobs(batch.logits.detach(), batch.token_ids)[0]
    logits = torch.zeros_like(batch.logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        logits.copy_(batch.logits.detach())
        assert torch.equal(grpojit.logprobs(logits, batch.token_ids)[0], want)


def test_threads_share_nothing_that_they_write():
    batches = [make_batch(seed=seed) for seed in range(4)]
    losses = [[] for _ in batches]

    def repeat(batch, results):
        results += [batch.loss("linear_grpo_loss").item() for _ in range(50)]

    threads = [
        threading.Thread(target=repeat, args=pair) for pair in zip(batches, losses, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert losses == [[batch.loss("linear_grpo_loss").item()] * 50 for batch in batches]


@on_each_device
def test_new_lengths_and_settings_compile_nothing(device):
    make_batch(device).loss("linear_grpo_loss").backward()
    before = grpojit.counters()["compiles"]
    for length in range(1, 30):
        batch = make_batch(device, shape=(2, length))
        batch.loss("linear_grpo_loss", epsilon_high=0.2 + length / 100).backward()
    assert grpojit.counters()["compiles"] == before


@on_each_device
def test_a_users_surrogate_and_device_scalars(device):
    batch = make_batch(device)
    source = "return -min(ratio * advantage, clamp(ratio, 1 - room, 1 + room) * advantage);"
    loss = batch.loss(
        "grpo_loss",
        surrogate=source,
        surrogate_parameters={"room": 0.2},
        num_items_in_batch=batch.mask.sum() * 2,
        loss_scale=torch.tensor(2.0),
    )
    batch.check("grpo_loss", loss)
    with pytest.raises(ValueError, match=r"surrogate.*2"):
        batch.loss("grpo_loss", surrogate="\nreturn nonsense;")


@on_each_device
def test_group_advantages(device):
    rewards = torch.tensor([0.7] * 8 + [1.0, 3.0], device=device)
    offsets = torch.tensor([0, 8, 10], device=device)
    got = grpojit.group_advantages(rewards, group_offsets=offsets, estimator="leave-one-out")
    assert got.tolist() == [0] * 8 + [-2, 2]
    assert_near(grpojit.group_advantages(rewards[8:], 2, epsilon=0), torch.tensor([-1, 1]) / 2**0.5)


@on_each_device
@each_operation
def test_no_tokens_give_zeros(device, operation):
    batch = make_batch(device)
    rows, *rest = batch.leaves(operation)
    extra = [] if operation.endswith("logprobs") else [batch.advantages]
    first, _ = getattr(grpojit, operation)(rows[:, :0], *rest, batch.token_ids[:, :0], *extra)
    assert first.sum() == 0
    assert not any(each.any() for each in torch.autograd.grad(first.sum(), [rows, *rest]))


@on_each_device
def test_a_bad_id_gives_nan_or_on_request_an_error(device):
    batch = make_batch(device)
    batch.token_ids[1, 2], batch.mask[1, 2] = 203, True
    assert batch.loss("grpo_loss").isnan()
    with pytest.raises(ValueError, match="26"):
        batch.loss("grpo_loss", validate=True)


@pytest.mark.parametrize(
    ("operation", "keywords", "error", "cause"),
    [
        ("grpo_loss", {"epsilon": 0.2}, ValueError, "did you mean 'epsilon_low'"),
        ("grpo_loss", {"beta": 0.1}, ValueError, "ref_logprobs"),
        ("grpo_loss", {"temperature": 0}, ValueError, "temperature"),
        ("grpo_loss", {"ref_logps": torch.zeros(4, 24)}, TypeError, "no tensor ref_logps"),
        ("grpo_loss", {"ref_logprobs": [0.0]}, TypeError, "ref_logprobs is a list"),
        (
            "grpo_loss",
            {"ref_logprobs": torch.zeros(4, 23)},
            ValueError,
            r"\[4, 23\]; wanted \[4, 24\]",
        ),
        (
            "grpo_loss",
            {"ref_logprobs": torch.zeros(4, 24).cfloat()},
            ValueError,
            "dtype of ref_logprobs",
        ),
        ("grpo_loss", {"vocab_size": 9}, TypeError, "needs a process_group"),
        ("logprobs", {"beta": 0.1}, TypeError, "beta is a setting of the loss"),
        (
            "linear_logprobs",
            {"bias": torch.zeros(203, device="meta")},
            ValueError,
            "bias is on meta",
        ),
        ("linear_logprobs", {"workspace_limit": 10}, RuntimeError, "needs at least"),
        ("linear_logprobs", {"route": "quick"}, ValueError, "route is quick"),
        ("linear_logprobs", {"inplace": True}, TypeError, "inplace"),
    ],
)
def test_a_mistake_is_named(operation, keywords, error, cause):
    with pytest.raises(error, match=cause):
        make_batch().loss(operation, **keywords)


def test_the_default_limit_refuses_nothing(monkeypatch):
    """It is only planned: a call with supports this wide would take over 1 GiB."""
    monkeypatch.setattr(memory, "buffer", lambda size, _: 1 / 0 if size > 1 << 30 else None)
    batch = make_batch()
    support_ids = batch.token_ids[..., None].expand(4, 24, 1 << 21)
    with pytest.raises(ZeroDivisionError):
        batch.loss("linear_grpo_loss", support_ids=support_ids)
    with pytest.raises(RuntimeError, match="needs at least"):
        batch.loss("linear_grpo_loss", support_ids=support_ids, workspace_limit=1 << 30)
