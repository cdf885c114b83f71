"""Turns process groups into the library's settings."""

from typing import Any

import torch

from grpojit._collective import group_named
from grpojit._layout import Tensors
from grpojit._memory import require_storage
from grpojit._settings import Settings
from grpojit._tracing import is_eager, is_tracing


def place_shard(inputs: Tensors, settings: Settings) -> None:
    """Unless told where this rank's shard lies, it asks the others and waits for the answer."""
    group = settings["process_group"]
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"process_group is a {type(group).__name__}; wanted a ProcessGroup")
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


def count_across(group: Any, inputs: Tensors, settings: Settings) -> None:
    """Sets the normalisers for which the mean of the ranks' losses is the whole batch's loss."""
    token_ids, mask, offsets = inputs["token_ids"], inputs.get("mask"), inputs.get("cu_seqlens")
    sequences = token_ids.shape[0] if offsets is None else offsets.shape[0] - 1
    if mask is None:
        tokens = token_ids.new_full((), token_ids.numel(), dtype=torch.int64)
    else:
        if is_eager([mask]):
            require_storage("mask", mask)
        tokens = (mask != 0).sum()
    counts = torch.stack([tokens, torch.full_like(tokens, sequences)])
    torch.distributed.all_reduce(counts, group=group)
    for name, count in [("num_items_in_batch", counts[0]), ("num_sequences", counts[1])]:
        if name not in inputs and name not in settings:
            inputs[name] = count
    settings.setdefault("world_size", group.size())
