"""The prefix tree of a batch, and micro-batches that keep its sharing. See docs/prefix-tree.md."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpojit._native import abi
from grpojit._native.values import dtype_index, to_whole
from grpojit._torch.memory import require_storage, with_values_in_memory


class PrefixTree(NamedTuple):
    """The N distinct tokens of a batch, in depth-first order, on the device of `input_ids`."""

    tokens: Tensor  # [N] int64
    positions: Tensor  # [N] int64
    subtree_ends: Tensor  # [N] int32. Token i sees token j when j <= i < subtree_ends[j].
    rows: Tensor  # int64, shaped like `input_ids`: each token's row in the tree, or -1 at padding.


def prefix_tree(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> PrefixTree:
    """Merges the tokens whose ids, positions and whole visible past agree.

    `input_ids` is [B, T], or with `cu_seqlens` [total] or [1, total]. Without `position_ids`, a
    token's position is its column, or its index in its packed sequence. It waits for the device.
    """
    tree = _build(input_ids, attention_mask, position_ids, cu_seqlens)
    size = abi.prefix_tree_size(tree)
    # One buffer holds all four, so that they reach the device in one copy.
    words = [size, size, (size + 1) // 2, input_ids.numel()]
    buffer = torch.empty(sum(words), dtype=torch.int64, device="cpu")
    abi.prefix_tree_read(tree, *(part.data_ptr() for part in buffer.split(words)))
    tokens, positions, ends, rows = buffer.to(input_ids.device).split(words)
    # torch.save refuses views of one storage that differ in dtype.
    subtree_ends = ends.view(torch.int32)[:size].clone()
    return PrefixTree(tokens, positions, subtree_ends, rows.view(input_ids.shape))


def micro_batches(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_tokens: int,
    at_least: int = 1,
    loads: Tensor | Sequence[int] | None = None,
    max_load: int | None = None,
) -> list[list[int]]:
    """Deals the sequences' indices into balanced lists, with relatives together.

    Each list's own tree has at most `max_tokens` tokens, and the sum of its sequences' `loads` is
    at most `max_load`. There are as few lists as that allows, but `at_least` so many.
    """
    if (loads is None) != (max_load is None):
        raise TypeError("loads and max_load go together, but only one is given")
    if loads is not None and not isinstance(loads, Tensor):
        loads = torch.tensor(loads, dtype=None if len(loads) else torch.int64, device="cpu")
    tree = _build(input_ids, attention_mask, position_ids, cu_seqlens)
    sequences = len(input_ids) if cu_seqlens is None else len(cu_seqlens) - 1
    of_sequence, count = (ctypes.c_int32 * sequences)(), ctypes.c_int32()
    abi.prefix_tree_micro_batches(
        tree,
        _limit("max_tokens", max_tokens),
        _limit("at_least", at_least),
        _on_host("loads", loads),
        _limit("max_load", 0 if max_load is None else max_load),
        of_sequence,
        ctypes.byref(count),
    )
    lists: list[list[int]] = [[] for _ in range(count.value)]
    for sequence, index in enumerate(of_sequence):
        lists[index].append(sequence)
    return lists


def _build(*batch: Tensor | None) -> abi.Handle:
    names = ("input_ids", "attention_mask", "position_ids", "cu_seqlens")
    return abi.Handle("prefix_tree", *map(_on_host, names, batch))


def _on_host(name: str, tensor: Tensor | None) -> Any:
    """A pointer to a `grpojit_tensor`, which keeps the values alive."""
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; wanted a tensor")
    if tensor.dim() not in (1, 2):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; wanted one or two axes")
    tensor = with_values_in_memory(tensor)
    require_storage(name, tensor)
    tensor = tensor.cpu()
    view = abi.Tensor(
        data=tensor.data_ptr(),
        dtype=dtype_index(f"the dtype of {name}", tensor.dtype),
        rank=tensor.dim(),
        shape=tuple(tensor.shape),
        strides=tensor.stride(),
        has_strides=1,
    )
    view.values = tensor
    return ctypes.byref(view)


def _limit(name: str, value: object) -> int:
    """ctypes would wrap one that is beyond 64 bits."""
    return max(-(2**63), min(value, 2**63 - 1)) if type(value) is int else to_whole(name, value)
