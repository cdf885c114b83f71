"""Keeps a head to the memory that TRL's own function would take."""

import contextlib
import contextvars
from collections.abc import Iterator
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
# The most tokens that stock would score in one call, where ours hold other rows than its.
_stock_tokens = contextvars.ContextVar("stock_tokens", default=_TILE_ROWS)


@contextlib.contextmanager
def with_stock_tokens(tokens: int) -> Iterator[None]:
    before = _stock_tokens.set(max(tokens, 1))
    try:
        yield
    finally:
        _stock_tokens.reset(before)


def _room_in_one_call(hidden: Tensor, weight: Tensor, dtype: torch.dtype, tile_columns: int) -> int:
    """What TRL holds beside its tile, less our casts of the whole inputs. It may be negative."""
    trained = [each for each in (hidden, weight) if torch.is_grad_enabled() and each.requires_grad]
    # It sums each gradient in fp32, where ours are rounded at once.
    narrow = sum(each.numel() for each in trained if each.dtype == dtype != torch.float32)
    room = -hidden.numel() * dtype.itemsize * (hidden.dtype != dtype)
    if weight.dtype == dtype:
        return int(room + narrow * torch.float32.itemsize)
    # It casts the weight in parts, and its backward holds two of them before it rounds any sum.
    beyond_parts = max(len(weight) - tile_columns * (2 if trained else 1), 0) * weight.shape[1]
    return int(room + (narrow - beyond_parts) * dtype.itemsize)


def within_stock_memory(
    hidden: Tensor, weight: Tensor, targets: Tensor, tile_columns: int, keywords: dict[str, Any]
) -> TokenStats:
    """In one call if that fits, and otherwise a tile at a time, as TRL does it."""
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    rows = min(_TILE_ROWS, _stock_tokens.get())
    tile = min(len(hidden), rows) * tile_columns * dtype.itemsize
    room = tile + _room_in_one_call(hidden, weight, dtype, tile_columns)
    # With much less, the GEMMs would be too small to fill a GPU.
    if room >= tile // 4:
        with contextlib.suppress(ExhaustedError):
            limited = keywords | {"workspace_limit": max(room, _LEAST_LIMIT)}
            stats: TokenStats = with_head_like_hidden(
                linear_token_stats, hidden, weight, targets, **limited
            )
            return stats

    # A quarter of TRL's tile, and of its cast, is left for what lies beside the scores.
    columns = len(weight) if weight.dtype == dtype else tile_columns * 3 // 4
    tiled = keywords | {
        "_caller": InTiles(rows, columns, dtype),
        "_preferred_limit": max(tile * 7 // 8, _LEAST_LIMIT),
    }
    with torch.autocast(kind, enabled=False):
        return linear_token_stats(hidden, weight, targets, **tiled)
