"""Races `tree_attention` on a Hopper GPU, forward plus backward: against gathering keys for
FlashAttention-2 on trees, and against cuDNN on plain causal sequences.
"""

import argparse
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from step_workloads import WORKLOADS
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import grpojit
from grpojit._attention import routes
from grpojit.tolerance.timing import interleaved, seconds_of


class Case(NamedTuple):
    workload: str
    heads: tuple[int, int] = (32, 8)
    sizes: tuple[int, int] = (128, 128)
    window: int | None = None
    target: float | None = None  # Our time, as a share of the rival's.


# How many of a workload's groups make about 20,000 tokens, and for `long` over 128,000.
GROUPS = {"short": 8, "reasoning": 1, "context": 3, "agent": 1, "long": 4}
SEQUENCES, LENGTH = 4, 4096
SUITES = {
    "targets": [
        Case("short", target=0.60),
        *(Case(name, target=0.58) for name in ("reasoning", "context", "agent")),
        Case("causal", target=1.08),
    ],
    "others": [
        Case("long"),
        *(Case(name, (12, 2)) for name in ("short", "agent")),
        Case("agent", (14, 2), (64, 64)),
        Case("agent", (64, 8), (64, 64), window=128),
        Case("agent", (16, 16), (192, 128)),
        Case("agent", (16, 4), (256, 256)),
    ],
}


@functools.cache
def tree_of(workload: str) -> grpojit.PrefixTree:
    if workload == "causal":
        ids = torch.arange(SEQUENCES * LENGTH, device="cuda").view(SEQUENCES, LENGTH)
        return grpojit.prefix_tree(ids)
    whole = WORKLOADS["reasoning" if workload == "long" else workload]
    rollout = dataclasses.replace(whole, groups=GROUPS[workload]).draw()
    sequences = [a + b for a, b in zip(rollout.prompts, rollout.completions, strict=True)]
    ids = torch.tensor([token for sequence in sequences for token in sequence], device="cuda")
    offsets = torch.tensor([0, *map(len, sequences)], device="cuda").cumsum(0)
    return grpojit.prefix_tree(ids, cu_seqlens=offsets)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def gathered() -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(routes, "_is_native", lambda *_: False)


def with_cudnn(*inputs: Tensor) -> Tensor:
    q, k, v = (each.unflatten(0, (SEQUENCES, LENGTH)).transpose(1, 2) for each in inputs)
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    return output.transpose(1, 2).flatten(0, 1)


def race(case: Case, rounds: int) -> str:
    tree = tree_of(case.workload)
    (heads, kv_heads), (size, value_size) = case.heads, case.sizes
    *inputs, upstream = (
        torch.randn(len(tree.tokens), *shape, device="cuda", dtype=torch.bfloat16).requires_grad_()
        for shape in [(heads, size), (kv_heads, size), (kv_heads, value_size), (heads, value_size)]
    )

    def step(attend: Callable[..., Tensor], mode: Callable[[], object]) -> tuple[Tensor, ...]:
        with mode():  # type: ignore[attr-defined]
            output = attend(*inputs)
            return output, *torch.autograd.grad(output, inputs, upstream)

    ours = functools.partial(
        grpojit.tree_attention, subtree_ends=tree.subtree_ends, window=case.window
    )
    rival = "cuDNN" if case.workload == "causal" else "gathered"
    steps = {
        "ours": functools.partial(step, ours, contextlib.nullcontext),
        "deterministic": functools.partial(step, ours, deterministic),
        rival: functools.partial(step, with_cudnn, lambda: sdpa_kernel(SDPBackend.CUDNN_ATTENTION))
        if rival == "cuDNN"
        else functools.partial(step, ours, gathered),
    }
    mebibytes, wanted = {}, steps[rival]()
    for name, work in steps.items():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = work()
        mebibytes[name] = (torch.cuda.max_memory_allocated() - before) >> 20
        if not all((a - b).norm() < 1e-2 * b.norm() for a, b in zip(results, wanted, strict=True)):
            raise SystemExit(f"{case}: {name} disagrees with {rival}")
        del results
    timers = {name: functools.partial(seconds_of, work) for name, work in steps.items()}
    seconds = interleaved(timers, rounds)
    pairs = int((tree.positions + 1).clamp(max=case.window or 2**31).sum())
    flops = pairs * heads * (8 * size + 6 * value_size)
    return (
        f"{case.workload}, {len(tree.tokens)} tokens, {heads} and {kv_heads} heads of {size}"
        + (f", window {case.window}" if case.window else "")
        + f": {seconds['ours'] / seconds[rival]:.3f} of {rival}"
        + (f" (target {case.target})" if case.target else "")
        + "".join(
            f"\n  {name:14}{each * 1e3:8.2f} ms{flops / each / 1e12:5.0f} TFLOP/s"
            f"{mebibytes[name]:7} MiB"
            for name, each in seconds.items()
        )
    )


def in_float64(q: Tensor, k: Tensor, v: Tensor, subtree_ends: Tensor) -> Tensor:
    tokens = torch.arange(len(q), device=q.device)
    sees = (tokens <= tokens[:, None]) & (tokens[:, None] < subtree_ends)
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    scores = (q @ k.mT * q.shape[2] ** -0.5).masked_fill(~sees, -torch.inf)
    return (scores.softmax(2) @ v).transpose(0, 1)


def errors(workload: str, dtype: torch.dtype) -> str:
    """Relative in norm, for two heads of queries and one of keys."""
    ends = tree_of(workload).subtree_ends
    *inputs, upstream = (
        torch.randn(len(ends), heads, 128, device="cuda").to(dtype) for heads in (2, 1, 1, 2)
    )

    def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = attend(*leaves, ends)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    exact = results(in_float64, torch.float64)
    line = f"{workload} in {dtype}: the output, and the gradients of q, k and v"
    for name, mode in ("ours", contextlib.nullcontext), ("gathered", gathered):
        with mode():
            got = results(grpojit.tree_attention, dtype)
        distances = [(a - b).norm() / b.norm() for a, b in zip(got, exact, strict=True)]
        line += f"\n  {name:14}" + "".join(f"{each:11.3e}" for each in distances)
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = [*SUITES, "errors"]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    # PyTorch would otherwise fill each new tensor in its deterministic mode.
    torch.utils.deterministic.fill_uninitialized_memory = False
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for suite in options.suites:
        for case in SUITES.get(suite, ()):
            print(race(case, options.rounds), flush=True)
    if "errors" in options.suites:
        for workload in "short", "agent":
            for dtype in torch.bfloat16, torch.float16:
                print(errors(workload, dtype), flush=True)


if __name__ == "__main__":
    main()
