"""PyTorch's streams and allocator, by its own compiler's shortcuts where they exist."""

import functools
from collections.abc import Callable

import torch

from grpojit._abi import BUFFER_ALIGNMENT

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

_SHORTCUTS = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
_EMPTY_ON_CURRENT_GPU = getattr(_SHORTCUTS, "_empty_strided_cuda", None)
_current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


def _empty_on(
    device: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


empty_on_cpu: Allocator = getattr(
    _SHORTCUTS, "_empty_strided_cpu", functools.partial(_empty_on, "cpu")
)


def allocator_for(is_cuda: bool, index: int) -> Allocator:
    if not is_cuda:
        return empty_on_cpu
    shortcut = _EMPTY_ON_CURRENT_GPU if index == _current_gpu() else None
    return shortcut or functools.partial(_empty_on, f"cuda:{index}")


def buffer(size: int, empty: Allocator) -> torch.Tensor:
    """With room to align it, which a CPU's allocator does not do."""
    return empty((size + BUFFER_ALIGNMENT,), (1,), torch.uint8)


def span_of(memory: torch.Tensor) -> tuple[int, int]:
    """The aligned address of a `buffer`, and its size."""
    aligned = (memory.data_ptr() + BUFFER_ALIGNMENT - 1) & -BUFFER_ALIGNMENT
    return aligned, memory.numel() - BUFFER_ALIGNMENT


def require(condition: torch.Tensor, error: type[Exception], message: str) -> None:
    """Waits for the device and raises. A graph cannot wait, so there the device asserts."""
    if torch.compiler.is_compiling() or (
        condition.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)
