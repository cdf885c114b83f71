"""What PyTorch adds to a call: on the device for large ones, and on the host for small ones."""

import ctypes
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from contenders import eager, grpojit_loss
from workloads import Workload, make_workload

import grpojit
from grpojit._native import abi
from grpojit._torch.layout import Layout
from grpojit.tolerance.timing import interleaved, seconds_of


def library_alone(w: Workload) -> Callable[[], object]:
    """The same call as C++ makes it, into buffers that are already there."""
    inputs = {
        "hidden": w.hidden,
        "weight": w.weight,
        "token_ids": w.token_ids,
        "advantages": w.advantages,
        "mask": w.mask,
        "old_logprobs": w.old_logprobs,
        "grad_hidden": torch.empty_like(w.hidden),
        "grad_weight": torch.empty_like(w.weight),
        "loss": w.advantages.new_empty(()),
    }
    layout = Layout("linear_grpo_loss", inputs, (), {})
    for name, tensor in inputs.items():
        getattr(layout.args, name).data = tensor.data_ptr()
    structs = ctypes.byref(layout.args), ctypes.byref(layout.options)
    layout.plan(structs[0], 0)
    inputs["workspace"] = torch.empty(layout.workspace_bytes, dtype=torch.uint8, device="cuda")
    layout.options.workspace_bytes = layout.workspace_bytes

    def call() -> None:
        layout.options.workspace = inputs["workspace"].data_ptr()
        abi.check(abi.run(layout.runtime, layout.operation, *structs))

    return call


def step(w: Workload) -> object:
    return torch.autograd.grad(grpojit_loss(w)[0], [w.hidden, w.weight])


class Bare(torch.autograd.Function):
    """The least that a differentiable operation in Python can cost: one output and one launch."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(values)
        return values.neg()


def host_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Medians, of interleaved batches that are too short to fill the launch queue."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(101):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(20):
                call()
            samples[name].append((time.perf_counter() - start) / 20)
    return {name: statistics.median(values) for name, values in samples.items()}


def main() -> None:
    print(torch.cuda.get_device_name())
    for name in ["dense", "rollout"]:
        w = make_workload(8192, 4096, 128256, rollout=name == "rollout")
        step(w)
        works: dict[str, Callable[[], object]] = {
            "torch": functools.partial(step, w),
            "library": library_alone(w),
        }
        timers = {key: functools.partial(seconds_of, work) for key, work in works.items()}
        times = interleaved(timers, rounds=9)
        ratio = times["torch"] / times["library"]
        print(f"{name}: {times['torch'] * 1e3:.2f} ms through PyTorch, {ratio:.3f} of C's")

    w = make_workload(16, 64, 1024)
    logits = (w.hidden @ w.weight.T).detach().requires_grad_()
    rollout = {"mask": w.mask, "old_logprobs": w.old_logprobs}
    counts = itertools.count(1)
    calls: dict[str, Callable[[], object]] = {
        "logprobs": lambda: grpojit.logprobs(logits, w.token_ids, mask=w.mask),
        "linear_logprobs": lambda: grpojit.linear_logprobs(
            w.hidden, w.weight, w.token_ids, mask=w.mask
        ),
        "grpo_loss": lambda: grpojit.grpo_loss(logits, w.token_ids, w.advantages, **rollout),
        "linear_grpo_loss": lambda: grpojit.linear_grpo_loss(
            w.hidden, w.weight, w.token_ids, w.advantages, **rollout
        ),
        "linear_grpo_loss, with a new number at each call": lambda: grpojit.linear_grpo_loss(
            w.hidden,
            w.weight,
            w.token_ids,
            w.advantages,
            num_items_in_batch=next(counts),
            **rollout,
        ),
        "a bare autograd function": lambda: Bare.apply(logits),
        "the same loss in eager PyTorch": lambda: w.loss_of(eager(w)),
    }
    with torch.no_grad():
        without = host_seconds(calls)
    with_graph = host_seconds(calls | {"library": library_alone(w)})
    for name in calls:
        print(
            f"{name}: {without[name] * 1e6:.1f} us, or {with_graph[name] * 1e6:.1f} with gradients"
        )
    print(
        f"linear_grpo_loss with gradients, the library alone: {with_graph['library'] * 1e6:.1f} us"
    )


if __name__ == "__main__":
    main()
