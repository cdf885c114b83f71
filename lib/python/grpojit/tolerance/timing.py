"""Times several pieces of work against each other, on a GPU or the CPU."""

import random
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]

# A GPU at its power limit takes about this long to settle at the clock that some work allows.
_SETTLE_SECONDS = 0.1


def _seconds_each(work: Work, repeats: int, device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        work()
    return (now() - start) / repeats


def median_seconds(works: Sequence[Work], rounds: int, device: torch.device) -> list[float]:
    """The works take turns in a shuffled order. Each must have run once, so that it is compiled."""
    settle = _SETTLE_SECONDS if device.type == "cuda" else 0
    repeats = [round(settle / _seconds_each(work, 1, device)) for work in works]
    samples: list[list[float]] = [[] for _ in works]
    orders = random.Random(0)
    for _ in range(rounds):
        for i in orders.sample(range(len(works)), len(works)):
            for _ in range(repeats[i]):
                works[i]()
            samples[i].append(_seconds_each(works[i], max(repeats[i], 1), device))
    return [statistics.median(each) for each in samples]
