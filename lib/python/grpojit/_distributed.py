"""Turns process groups into the library's settings."""

from typing import Any

import torch

from grpojit._layout import Tensors


def place_shard(keywords: dict[str, Any], inputs: Tensors) -> None:
    """Unless told where this rank's shard lies, it asks the others and waits for the answer."""
    group = keywords["process_group"]
    keywords["process_group"] = group.group_name
    if keywords.get("vocab_offset") is not None and keywords.get("vocab_size") is not None:
        return
    source = inputs["weight"] if "weight" in inputs else inputs["logits"]
    widths = torch.zeros(group.size(), dtype=torch.int64, device=source.device)
    widths[group.rank()] = source.shape[0 if "weight" in inputs else -1]
    torch.distributed.all_reduce(widths, group=group)
    known = widths.tolist()
    for name, value in [("vocab_offset", sum(known[: group.rank()])), ("vocab_size", sum(known))]:
        if keywords.get(name) is None:
            keywords[name] = value


def count_across(group: Any, keywords: dict[str, Any], token_ids: torch.Tensor) -> None:
    """Sets the normalisers for which the mean of the ranks' losses is the whole batch's loss."""
    mask, offsets = keywords.get("mask"), keywords.get("cu_seqlens")
    sequences = token_ids.shape[0] if offsets is None else offsets.shape[0] - 1
    tokens = (
        token_ids.new_full((), token_ids.numel(), dtype=torch.int64)
        if mask is None
        else (mask != 0).sum()
    )
    counts = torch.stack([tokens, torch.full_like(tokens, sequences)])
    torch.distributed.all_reduce(counts, group=group)
    totals = {
        "num_items_in_batch": counts[0],
        "num_sequences": counts[1],
        "world_size": group.size(),
    }
    for name, total in totals.items():
        if keywords.get(name) is None:
            keywords[name] = total
