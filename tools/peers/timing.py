"""Times work on the current CUDA stream."""

import random
import statistics
from collections.abc import Callable, Mapping

import torch

# A card at its power limit takes about this long to settle at the clock that some work allows.
_SETTLE_SECONDS = 0.1


def seconds_of(work: Callable[[], object], lead_in: int = 0, repeats: int = 1) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(lead_in):
        work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def interleaved(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Medians. Each timing follows a lead-in of the same work, so none profits from a cool card."""
    repeats = {name: round(_SETTLE_SECONDS / seconds_of(work)) for name, work in works.items()}
    samples: dict[str, list[float]] = {name: [] for name in works}
    # The work before still tells on a timing, so each round has an order of its own.
    orders = random.Random(0)
    for _ in range(rounds):
        for name in orders.sample(list(works), len(works)):
            samples[name].append(seconds_of(works[name], repeats[name], max(repeats[name], 1)))
    return {name: statistics.median(values) for name, values in samples.items()}
