"""Races grpojit against its peers on a GPU: the DAPO loss from hidden states, and both gradients.

A peer that is not installed, runs out of memory or gives a wrong result is reported and not timed.
"""

import argparse
import functools
import importlib.metadata
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from contenders import CONTENDERS, Contender
from timing import interleaved
from torch import Tensor
from workloads import Workload, answers, make_workload

# Tokens, H and V.
Shape = tuple[int, int, int]

DENSE: Shape = (8192, 4096, 128256)
GROUPS: dict[str, list[Shape]] = {
    "dense": [DENSE],
    "small-head": [(16384, 1536, 151936)],
    "rollout": [DENSE],
    "tokens": [(tokens, 4096, 128256) for tokens in (256, 1024, 4096, 16384, 65536)],
    "heads": [
        (4096, width, vocab)
        for vocab in (32000, 50257, 151936, 262144)
        for width in (896, 1536, 4096, 7168)
    ],
}
PACKAGES = [
    "grpojit",
    "torch",
    "triton",
    "liger-kernel",
    "verl",
    "cut-cross-entropy",
    "trl",
    "quack-kernels",
    "nvidia-cutlass-dsl",
]
# Wide enough for logits in bf16, and far below what a wrong formula gives.
WORST_GRADIENT_ERROR = 0.1
# Further behind than this, more rounds would change no ranking at the front.
CLOSE = 1.25


def step(contender: Contender, workload: Workload) -> tuple[Tensor | None, Tensor]:
    loss, logprobs = contender(workload)
    return logprobs, torch.autograd.grad(loss, [workload.hidden, workload.weight])[0]


def three_products(workload: Workload) -> Callable[[], object]:
    hidden, weight = workload.hidden.detach().flatten(0, 1), workload.weight.detach()

    def products() -> object:
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    return products


def examine(
    contender: Contender, workload: Workload, truth: tuple[Tensor, Tensor]
) -> dict[str, Any]:
    """Its first call's time, its peak memory above the inputs, and its errors."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    try:
        logprobs, gradient = step(contender, workload)
        torch.cuda.synchronize()
    except Exception as error:
        return {"not_timed": f"{type(error).__name__}: {error}".splitlines()[0][:120]}
    found: dict[str, Any] = {
        "first_call_seconds": time.perf_counter() - start,
        "peak_bytes": torch.cuda.max_memory_allocated() - before,
    }
    count = len(truth[0])
    gradient_error = float((gradient.flatten(0, 1)[:count] - truth[1]).norm() / truth[1].norm())
    if not gradient_error < WORST_GRADIENT_ERROR:
        return {"not_timed": f"its gradient is wrong by {gradient_error:.2g}"}
    found["gradient_error"] = gradient_error
    if logprobs is not None:
        live = workload.mask.flatten()[:count]
        found["logprob_error"] = float(
            (logprobs.detach().flatten()[:count] - truth[0])[live].abs().max()
        )
    return found


def time_entrants(works: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """All run one heat, and those near the front then run the rounds."""
    heat = interleaved(works, 1)
    entrants = [seconds for name, seconds in heat.items() if name != "floor"]
    front = max(heat["floor"], min(entrants, default=0))
    close = {name: work for name, work in works.items() if heat[name] < CLOSE * front}
    return heat | interleaved(close, rounds)


def race(group: str, shape: Shape, names: list[str], rounds: int) -> dict[str, Any]:
    workload = make_workload(*shape, rollout=group == "rollout")
    truth = answers(workload)
    entries = {name: (CONTENDERS[name], workload, truth) for name in names}
    if group == "rollout":
        live = workload.mask[0]
        rows = workload.live_rows(), (truth[0][live], truth[1][live])
        # Liger's losses take no advantage for each token, which packed rows need.
        entries |= {
            f"{name}, live rows": (CONTENDERS[name], *rows)
            for name in names
            if not name.startswith(("grpojit", "Liger"))
        }
    results = {name: examine(*entry) for name, entry in entries.items()}
    works: dict[str, Callable[[], object]] = {"floor": three_products(workload)}
    for name, (contender, own, _) in entries.items():
        if "not_timed" not in results[name]:
            works[name] = functools.partial(step, contender, own)
    for name, seconds in time_entrants(works, rounds).items():
        results.setdefault(name, {})["seconds"] = seconds
    torch.cuda.empty_cache()
    return {
        "group": group,
        "tokens": shape[0],
        "hidden": shape[1],
        "vocab": shape[2],
        "results": results,
    }


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="rewritten after each shape")
    options = parser.parse_args()
    report: dict[str, Any] = {
        "race_version": 1,
        "device": torch.cuda.get_device_name(),
        "versions": {package: version_of(package) for package in PACKAGES},
        "rounds": options.rounds,
        "races": [],
    }
    for group in options.groups:
        for shape in GROUPS[group]:
            report["races"].append(race(group, shape, options.only, options.rounds))
            print(group, "tokens={} H={} V={}".format(*shape), flush=True)
            for name, result in report["races"][-1]["results"].items():
                print(
                    f"  {name:28}", result.get("not_timed") or f"{result['seconds'] * 1e3:9.2f} ms"
                )
            if options.json:
                options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
