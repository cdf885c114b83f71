"""Times work on the current CUDA stream."""

import statistics
from collections.abc import Callable, Mapping

import torch

_SAMPLE_SECONDS = 0.01


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def interleaved(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Medians. Each round starts one further on, since the card's clock depends on what ran last."""
    repeats = {
        name: max(int(_SAMPLE_SECONDS / seconds_of(work)), 1) for name, work in works.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in works}
    names = list(works)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(seconds_of(works[name], repeats[name]))
    return {name: statistics.median(values) for name, values in samples.items()}
