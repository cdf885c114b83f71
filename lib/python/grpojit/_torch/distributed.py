"""Turns process groups into the library's settings."""

from typing import Any

import torch

from grpojit._native.settings import Settings
from grpojit._torch.memory import Tensors, require_storage
from grpojit._torch.shards import group_named
from grpojit._torch.tracing import is_eager, is_tracing

_COUNTS = ("num_items_in_batch", "num_sequences")


def _take_group(name: str, settings: Settings) -> Any:
    group = settings.pop(name)
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"{name} is a {type(group).__name__}; wanted a ProcessGroup")
    return group


def place_shard(inputs: Tensors, settings: Settings) -> None:
    """Unless told where this rank's shard lies, it asks the others and waits for the answer."""
    group = _take_group("process_group", settings)
    settings["process_group"] = group.group_name
    if not is_tracing() and group_named(group.group_name) is not group:
        raise ValueError("process_group was destroyed, and another group now has its name")
    if "vocab_offset" in settings and "vocab_size" in settings:
        return
    source = inputs["weight"] if "weight" in inputs else inputs["logits"]
    widths = torch.zeros(group.size(), dtype=torch.int64, device=source.device)
    widths[group.rank()] = source.shape[0 if "weight" in inputs else -1]
    torch.distributed.all_reduce(widths, group=group)
    known = widths.tolist()
    settings.setdefault("vocab_offset", sum(known[: group.rank()]))
    settings.setdefault("vocab_size", sum(known))


def _lengths(inputs: Tensors) -> torch.Tensor:
    """The live tokens of each sequence."""
    mask, offsets = inputs.get("mask"), inputs.get("cu_seqlens")
    if mask is not None and is_eager([mask]):
        require_storage("mask", mask)
    rows = next(iter(inputs.values()))
    live = rows.new_ones(rows.shape[:-1], dtype=torch.bool) if mask is None else mask != 0
    if offsets is None:
        return live.sum(-1)
    live_before = torch.nn.functional.pad(live.flatten().cumsum(0), (1, 0))
    # The library reports bad offsets, so here they only must not be read out of bounds.
    return live_before[offsets.clamp(0, live.numel())].diff()


def count_across(inputs: Tensors, settings: Settings) -> None:
    """Sets the normalisers for which the mean of the ranks' losses is the whole batch's loss."""
    group = _take_group("data_parallel_group", settings)
    settings.setdefault("world_size", group.size())
    # A count from the caller is that of several micro-batches. This call's own would not match it.
    if any(name in inputs or name in settings for name in _COUNTS):
        return
    lengths = _lengths(inputs)
    counted = lengths >= (0 if settings.get("count_empty_sequences", True) else 1)
    counts = torch.stack([lengths.sum(), counted.sum()])
    torch.distributed.all_reduce(counts, group=group)
    inputs["num_items_in_batch"], inputs["num_sequences"] = counts.clamp(min=1).unbind()
