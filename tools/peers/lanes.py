"""Each library runs in a process of its own, so that all compile at once and a crash stays there.

The workloads stay in the first process's GPU memory, which the others map.
"""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch
from answers import Outcome, errors, of_live_rows
from contenders import Work
from crowding import crowded
from groups import GROUPS
from workloads import Decoding, Workload

from grpojit._torch import calls
from grpojit.tolerance.timing import seconds_of

# After an entrant's name: it gets only the unmasked tokens, packed.
LIVE_ROWS = ", live rows"
# These compile little, so all their entrants share a process. Each process holds a CUDA context.
_SHARING = ("grpojit", "TRL", "eager")
# Wide enough for logits in bf16, and far below what a wrong formula gives.
_WORST_ERRORS = {"logprob_error": 0.5, "grad_hidden_error": 0.1, "grad_weight_error": 0.1}


class Lanes:
    def __init__(self) -> None:
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def ask(self, task: Callable[..., Any], name: str, *arguments: Any) -> Future[Any]:
        """Runs one of the functions below in the process of the entrant `name`."""
        lane = name.removesuffix(LIVE_ROWS)
        lane = lane.split()[0] if lane.startswith(_SHARING) else lane
        if lane not in self._processes:
            spawn = torch.multiprocessing.get_context("spawn")
            self._processes[lane] = ProcessPoolExecutor(1, spawn)
        return self._processes[lane].submit(task, name, *arguments)

    def close(self) -> None:
        for process in self._processes.values():
            process.shutdown(wait=False, cancel_futures=True)


# The work of each entrant of this process that has passed `examine`.
_works: dict[str, Work] = {}


def _prepare(name: str, group: str, workload: Workload | Decoding) -> Work:
    if name.endswith(LIVE_ROWS) and isinstance(workload, Workload):
        workload = workload.live_rows()
    return GROUPS[group].entrants[name.removesuffix(LIVE_ROWS)](workload)


def start(_name: str) -> None:
    torch.cuda.init()


def compile_for(name: str, group: str, workload: Workload | Decoding) -> float:
    """Runs it once, while the other lanes do, and returns the seconds. `examine` reports errors."""
    begin = time.perf_counter()
    with contextlib.suppress(Exception):
        _prepare(name, group, workload)()
    torch.cuda.empty_cache()
    # Had the others left it short of memory, grpojit would keep to a lower limit from now on.
    calls._layouts.clear()
    return time.perf_counter() - begin


def examine(name: str, group: str, workload: Workload | Decoding, want: Outcome) -> dict[str, Any]:
    """Its peak memory above the inputs, and its errors. Raises if it is not fit to be timed."""
    _works.pop(name, None)
    if name.endswith(LIVE_ROWS) and isinstance(workload, Workload):
        want = of_live_rows(want, workload.mask)
    try:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work = _prepare(name, group, workload)
        if isinstance(workload, Workload) and workload.held:
            work = crowded(work, workload.held)
        got = work()
        peak = torch.cuda.max_memory_allocated() - before
        found = errors(got, want)
        del got
    finally:
        torch.cuda.empty_cache()
    for kind, worst in _WORST_ERRORS.items():
        if not found.get(kind, 0) < worst:
            raise ValueError(f"its {kind} is {found[kind]:.2g}")
    _works[name] = work
    return {"peak_bytes": peak, **found}


def measure(name: str, lead_in: int, repeats: int) -> float:
    seconds = seconds_of(_works[name], lead_in, repeats)
    # The lanes' peaks together would not fit.
    torch.cuda.empty_cache()
    return seconds


def leave(name: str) -> None:
    _works.pop(name, None)
    torch.cuda.empty_cache()
