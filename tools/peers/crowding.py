"""Holds some multiprocessors from another stream, as an overlapped collective does."""

import functools
from typing import Any

import torch
from answers import Outcome
from contenders import Work

# A block of NCCL's size. No block of a GEMM fits on a multiprocessor beside it.
_HOLDER_THREADS, _HOLDER_SHARED_BYTES = 544, 40 << 10

# It gives up after 5 s, so that a mistake cannot hang the card.
_SOURCE = """
__device__ unsigned long long now() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}
extern "C" __global__ void arrive_and_wait(int* arrivals, int wanted) {
  if (threadIdx.x == 0) {
    atomicAdd(arrivals, 1);
    const unsigned long long deadline = now() + 5000000000;
    while (*(volatile int*)arrivals < wanted && now() < deadline)
      asm volatile("nanosleep.u32 2000;");
  }
  __syncthreads();
}
"""


@functools.cache
def _arrive_and_wait() -> Any:
    return torch.cuda._compile_kernel(_SOURCE, "arrive_and_wait")


def crowded(work: Work, held: int) -> Work:
    """The holders start before `work`, and end after it. All meet through one counter."""
    kernel, side = _arrive_and_wait(), torch.cuda.Stream()
    arrivals = torch.zeros(1, dtype=torch.int32, device="cuda")
    # Loading a kernel may wait for the other stream, so all are loaded first.
    work()

    def held_work() -> Outcome:
        main = torch.cuda.current_stream()
        arrivals.zero_()
        side.wait_stream(main)
        holders = (held, 1, 1), (_HOLDER_THREADS, 1, 1), [arrivals, held + 2]
        kernel(*holders, shared_mem=_HOLDER_SHARED_BYTES, stream=side)
        kernel(args=[arrivals, held + 1])
        outcome = work()
        kernel(args=[arrivals, held + 2])
        main.wait_stream(side)
        return outcome

    return held_work
