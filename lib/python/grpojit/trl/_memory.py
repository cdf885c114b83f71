"""Keeps a head to the memory that TRL's own function would take."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from grpojit import TokenStats, linear_token_stats
from grpojit._drop_ins import with_head_like_hidden
from grpojit._native.abi import ExhaustedError
from grpojit._torch.tiles import InTiles

# The rows of the tile of logits that TRL works in.
_TILE_ROWS = 4096
# The matrix library's workspace, which PyTorch holds for TRL's GEMMs too.
_LEAST_LIMIT = 4 << 20


def _trains(tensor: Tensor) -> bool:
    return bool(torch.is_grad_enabled() and tensor.requires_grad)


def within_stock_memory(
    hidden: Tensor, weight: Tensor, targets: Tensor, tile_columns: int, keywords: dict[str, Any]
) -> TokenStats:
    """In one call if that fits, and otherwise a tile at a time, as TRL does it."""
    kind, (vocab, width) = hidden.device.type, weight.shape
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    rows, row_bytes = min(len(hidden), _TILE_ROWS), width * dtype.itemsize
    tile = rows * tile_columns * dtype.itemsize
    # Beside its tile, TRL holds an fp32 sum for each gradient of a narrower type.
    narrow = [each for each in (hidden, weight) if _trains(each) and each.dtype != torch.float32]
    room = tile + sum(each.numel() for each in narrow) * torch.float32.itemsize
    # It casts a tile's inputs at a time, and its backward holds two such parts of the weight.
    cast_columns = min(vocab, tile_columns * (2 if _trains(hidden) or _trains(weight) else 1))
    room -= (len(hidden) - rows) * row_bytes * (hidden.dtype != dtype)
    room -= (vocab - cast_columns) * row_bytes * (weight.dtype != dtype)
    # With much less, the GEMMs would be too small to fill a GPU.
    if room >= tile // 4:
        with contextlib.suppress(ExhaustedError):
            limited = keywords | {"workspace_limit": max(room, _LEAST_LIMIT)}
            stats: TokenStats = with_head_like_hidden(
                linear_token_stats, hidden, weight, targets, **limited
            )
            return stats

    # A quarter of TRL's tile, and of its cast, is left for what lies beside the scores.
    columns = vocab if weight.dtype == dtype else tile_columns * 3 // 4
    tiled = keywords | {
        "_caller": InTiles(_TILE_ROWS, columns, dtype),
        "_preferred_limit": max(tile * 7 // 8, _LEAST_LIMIT),
    }
    with torch.autocast(kind, enabled=False):
        return linear_token_stats(hidden, weight, targets, **tiled)
