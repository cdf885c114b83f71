"""The operations as `torch.library` operators."""

import pytest
import torch
from support import assert_near, each_operation, make_batch, needs_gpu, on_each_device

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
        {"mask": batch.mask, "settings": "temperature", "numbers": [0.7]},
    )


@on_each_device
def test_opcheck_of_the_advantages(device):
    rewards = torch.rand(8, device=device)
    settings = {"settings": "group_size", "numbers": [4.0]}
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


@needs_gpu
@pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
def test_inductors_cuda_graphs(operation):
    step = torch.compile(
        lambda batch: batch.loss(operation), fullgraph=True, mode="reduce-overhead"
    )
    for seed in range(4):
        batch = make_batch("cuda", seed=seed)
        batch.check(operation, step(batch))
