"""Times several pieces of work against each other, on a GPU or the CPU."""

import random
import statistics
import timeit
from collections.abc import Callable, Container, Mapping

import torch

# A card at its power limit takes about this long to settle at the clock that some work allows.
_SETTLE_SECONDS = 0.1
# Further behind than this, more rounds would change no ranking at the front.
_CLOSE = 1.25

# From how many untimed and timed calls to make, to the seconds of one.
Timer = Callable[[int, int], float]


def seconds_of(work: Callable[[], object], lead_in: int, repeats: int) -> float:
    """By the clock of the current CUDA stream."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(lead_in):
        work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def seconds_on_cpu(work: Callable[[], object], _lead_in: int, repeats: int) -> float:
    return timeit.timeit(work, number=repeats) / repeats


def interleaved(
    timers: Mapping[str, Timer], rounds: int, always: Container[str] | None = None
) -> dict[str, float]:
    """Medians. Each timing follows a lead-in of the same work, so none profits from a cool card.

    With `always`, the others drop out once they are far behind the best of them.
    """
    first = {name: timer(1, 1) for name, timer in timers.items()}
    repeats = {name: max(round(_SETTLE_SECONDS / first[name]), 1) for name in timers}
    # One call of a slow work is lead-in enough, so its first timing counts.
    samples = {name: [first[name]] if first[name] > _SETTLE_SECONDS else [] for name in timers}
    # The work before still tells on a timing, so each round has an order of its own.
    orders, running = random.Random(0), list(timers)
    for turn in range(rounds):
        for name in orders.sample(running, len(running)):
            if len(samples[name]) == turn:
                samples[name].append(timers[name](repeats[name], repeats[name]))
        if always is not None:
            best = min((min(samples[name]) for name in running if name not in always), default=0)
            running = [
                name for name in running if name in always or min(samples[name]) < _CLOSE * best
            ]
    return {name: statistics.median(values) for name, values in samples.items()}
