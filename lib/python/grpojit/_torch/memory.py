"""PyTorch's memory: what the library can read where it lies, and what is allocated for it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from grpojit._native.abi import BUFFER_ALIGNMENT

Tensors = dict[str, Tensor]
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

# A tensor whose storage was freed has a null base, so its address is its offset: below this.
FREED_ADDRESSES = 1 << 40

_BY_ROWS = {"logits", "hidden", "weight", "bias"}
_BY_ROWS |= {f"teacher_{name}" for name in _BY_ROWS}
_STRIDED = torch.strided
# The allocators that PyTorch's own compiler uses, which skip the dispatcher.
_SHORTCUTS: Any = torch._C._dynamo.guards
empty_on_cpu: Allocator = _SHORTCUTS._empty_strided_cpu
_empty_on_current_gpu: Allocator = _SHORTCUTS._empty_strided_cuda


def require_storage(name: str, tensor: Tensor) -> None:
    """PyTorch's own copies and casts crash without one, so this comes before those too."""
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"{name} has shape {list(tensor.shape)}, but its storage was freed. FSDP does that to a"
            " parameter outside the forward and backward of its module."
        )


def with_values_in_memory(tensor: Tensor) -> Tensor:
    """PyTorch keeps some values elsewhere: in a sparse layout, or in a flag for zero or negated."""
    if tensor.layout is not _STRIDED:
        return tensor.to_dense()
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def make_readable(inputs: Tensors) -> None:
    """Also copies those whose V or H axis is not contiguous. Any other strides need no copy."""
    for name, tensor in inputs.items():
        if tensor.layout is not _STRIDED or tensor.is_neg() or tensor._is_zerotensor():
            inputs[name] = tensor = with_values_in_memory(tensor)
        if name not in _BY_ROWS or tensor.is_contiguous():
            continue
        if tensor.stride(-1) != 1 or ("weight" in name and tensor.stride(0) < tensor.shape[-1]):
            require_storage(name, tensor)
            inputs[name] = tensor.contiguous()


def token_shape(inputs: Mapping[str, Any]) -> tuple[int, ...]:
    """[B, T] or [N], of a call on logits or on hidden states."""
    return tuple(inputs["hidden" if "hidden" in inputs else "logits"].shape[:-1])


def allocator_for(is_cuda: bool, index: int) -> Allocator:
    if is_cuda and index != torch._C._cuda_getDevice():
        return lambda shape, strides, to: torch.empty_strided(
            shape, strides, dtype=to, device=index
        )
    return _empty_on_current_gpu if is_cuda else empty_on_cpu


def buffer(size: int, empty: Allocator) -> Tensor:
    """With room to align it, which a CPU's allocator does not do."""
    return empty((size + BUFFER_ALIGNMENT,), (1,), torch.uint8)


def span_of(memory: Tensor) -> tuple[int, int]:
    """The aligned address of a `buffer`, and its size."""
    aligned = (memory.data_ptr() + BUFFER_ALIGNMENT - 1) & -BUFFER_ALIGNMENT
    return aligned, memory.nbytes - BUFFER_ALIGNMENT
