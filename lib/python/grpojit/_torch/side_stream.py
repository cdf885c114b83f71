"""Runs small work that waits for its results beside the long work queued on a GPU."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch


@functools.cache
def _stream_of(device: torch.device) -> Any:
    # With priority, its kernels need not wait for every block of a long one.
    return torch.cuda.Stream(device, priority=-1)


class SideStream:
    """On any other device, the work just runs."""

    def __init__(self, device: torch.device) -> None:
        self._side = _stream_of(device) if device.type == "cuda" else None

    def fork(self) -> None:
        """The side's work may read what is queued so far, and nothing that comes later."""
        if self._side is not None:
            self._side.wait_stream(torch.cuda.current_stream(self._side.device))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Whatever is queued after this block waits for it."""
        # torch.cuda.stream(None) would start CUDA, even in a run on the CPU.
        if self._side is None:
            yield
            return
        try:
            with torch.cuda.stream(self._side):
                yield
        finally:
            torch.cuda.current_stream(self._side.device).wait_stream(self._side)
