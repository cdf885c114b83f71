"""Turns a call of a backbone into one on its prefix tree, and the outputs back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import grpojit
from grpojit._models import layers
from grpojit._models.layers import Unshareable

_FLASH_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# What the tree replaces, and what only a loss reads.
_CONSUMED = {"input_ids", "attention_mask", "position_ids", "seq_idx", *_FLASH_PACKING}
_CONSUMED |= {"labels", "shift_labels", "num_items_in_batch"}
# A tree with more than this share of the batch's slots would not repay its gathers.
_WORTHWHILE = 0.95
# How many times its size a packed batch may take when a mixer gets it padded.
_MOST_UNPACKED = 4


class Traits(NamedTuple):
    """What the check learnt of a model that shares."""

    shortest_window: int | None = None
    reads_packing: bool = False
    has_attention_dropout: bool = False
    unpacks: bool = False
    depends_on_width: bool = False
    is_relative: bool = False
    # Keywords of token types that change nothing while they are all zero, which means text.
    text_types: tuple[str, ...] = ()


class TreeCall(NamedTuple):
    keywords: dict[str, Any]
    rows: Tensor
    size: int


def first_slots(rows: Tensor, size: int) -> Tensor:
    """Where each of a tree's rows first occurs in the flattened batch."""
    places = torch.arange(rows.numel(), device=rows.device)
    slots = rows.new_zeros(size + 1)
    return slots.scatter_reduce_(0, rows.flatten() + 1, places, "amin", include_self=False)[1:]


def token_axis(tensor: Tensor, shape: tuple[int, ...]) -> int | None:
    """Where a batch's two axes begin in the tensor, if it has them."""
    return next((i for i in range(tensor.ndim) if tensor.shape[i : i + 2] == shape), None)


def _refuse_more_than_ids(call: dict[str, Any], traits: Traits) -> None:
    for name, value in call.items():
        if name in _CONSUMED or value is None or isinstance(value, (int, float, str)):
            continue
        if name.startswith("output_") or (name in traits.text_types and not value.any()):
            continue
        if not isinstance(value, dict) or value:
            raise Unshareable(f"it has {name}, so equal ids need not mean equal inputs")
    ids, mask = call.get("input_ids"), call.get("attention_mask")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        raise Unshareable("its input_ids are not [batch, length]")
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != ids.shape):
        raise Unshareable("its attention_mask is not shaped like its input_ids")


def _one_axis(positions: Tensor, ids: Tensor) -> Tensor:
    if positions.ndim == 3:
        if (positions != positions[:1]).any():
            raise Unshareable("its position_ids differ between their axes")
        positions = positions[0]
    if positions.shape not in (ids.shape, (1, ids.shape[1])) or positions.is_floating_point():
        raise Unshareable("its position_ids are not whole numbers shaped like its input_ids")
    return positions.to(ids.device).expand_as(ids)


def _bounds_of(starts: Tensor) -> Tensor:
    return functional.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()


def _changes(values: Tensor, step: int) -> Tensor:
    """True at each row's start, and wherever it does not go on by `step`."""
    return functional.pad(values.diff() != step, (1, 0), value=True)


def _packing(call: dict[str, Any], positions: Tensor | None, flash: bool) -> Tensor | None:
    """The bounds of packed sequences as the model's own attention reads them, or None for rows."""
    ids, mask = call["input_ids"], call.get("attention_mask")
    if mask is not None and not (flash and mask.all()):
        return None
    if flash and all(call.get(name) is not None for name in _FLASH_PACKING):
        bounds = call["cu_seq_lens_q"]
        if not torch.equal(bounds, call["cu_seq_lens_k"]) or bounds[-1] != ids.numel():
            raise Unshareable("its cu_seq_lens_q and cu_seq_lens_k do not both cover its tokens")
        return bounds.to(ids.device, torch.long)
    if positions is None or (flash and len(ids) > 1):
        return None
    bounds = _bounds_of(_changes(positions, 1))
    if len(bounds) == len(ids) + 1:
        return None
    if flash:
        bounds = _bounds_of(positions == positions.min())
        if bounds[0] != 0:
            raise Unshareable("its packed position_ids do not begin at their least")
    return bounds


def _refuse_other_packing(call: dict[str, Any], bounds: Tensor | None) -> None:
    """A mixer takes its sequences from these keywords, whatever attention takes them from."""
    ids, given, indices = call["input_ids"], call.get("cu_seq_lens_q"), call.get("seq_idx")
    if bounds is None:
        bounds = torch.arange(len(ids) + 1) * ids.shape[1]
    for other in given, None if indices is None else _bounds_of(_changes(indices, 0)):
        if other is not None and other.tolist() != bounds.tolist():
            raise Unshareable("its attention and its recurrent layers see different sequences")


def _has_holes(live: Tensor) -> bool:
    return bool(((_changes(live.int(), 0) & live).sum(1) > 1).any())


def _padded(rows: Tensor, bounds: Tensor) -> Tensor:
    """The rows of packed sequences, one sequence to a line."""
    longest = int(bounds.diff().max())
    if longest * (len(bounds) - 1) > _MOST_UNPACKED * rows.numel():
        raise Unshareable("its packed sequences are too unequal to pad for the recurrent layers")
    places = bounds[:-1, None] + torch.arange(longest, device=rows.device)
    taken = rows.flatten()[places.clamp(max=rows.numel() - 1)]
    return taken.masked_fill(places >= bounds[1:, None], -1)


def on_tree(call: dict[str, Any], traits: Traits, flash: bool, caches: bool) -> TreeCall | None:
    """None if there is too little to gain. `caches` says that stock would make a cache."""
    _refuse_more_than_ids(call, traits)
    ids, mask, given = call["input_ids"], call.get("attention_mask"), call.get("position_ids")
    if not ids.numel():
        return None
    live = None if mask is None else mask.to(ids.device, torch.bool)
    positions = None if given is None else _one_axis(given, ids)
    bounds = _packing(call, positions, flash)
    if traits.unpacks:
        _refuse_other_packing(call, bounds)

    if bounds is not None:
        # Of several axes, transformers reads only a fourth for packing.
        axes_hide_it = given is not None and given.ndim == 3 and len(given) != 4
        if not traits.reads_packing or axes_hide_it:
            raise Unshareable("this model does not keep such packed sequences apart")
        if caches and not flash:
            raise Unshareable("transformers keeps packed sequences apart only with use_cache=False")
        if positions is None:
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        tree = grpojit.prefix_tree(
            ids.flatten(), position_ids=positions.flatten(), cu_seqlens=bounds
        )
    else:
        window = traits.shortest_window
        if live is not None and window and window < ids.shape[1] and _has_holes(live):
            raise Unshareable("its mask has holes, which a sliding window would count")
        # A mixer steps through padding too, so its tokens are equal only in equal columns.
        tree = grpojit.prefix_tree(ids, live, position_ids=None if traits.unpacks else positions)

    tokens, places, ends, rows = *tree[:3], tree.rows.view(ids.shape)
    # Without FlashAttention, stock gives a packed row a mask of its length squared.
    saves_a_mask = bounds is not None and not flash
    if not len(tokens) or (len(tokens) > _WORTHWHILE * ids.numel() and not saves_a_mask):
        return None
    if traits.unpacks and bounds is None and positions is not None:
        places = positions.flatten()[first_slots(rows, len(tokens))]
        if ((places[rows] != positions) & (rows >= 0)).any():
            raise Unshareable("equal tokens in equal columns have different position_ids")

    # Rotary scaling may switch on the longest position, even of padding. A lone token keeps it.
    longest = ids.shape[1] - 1 if positions is None else int(positions.max())
    if live is not None and places.max() < longest:
        tokens = torch.cat([tokens, tokens[:1]])
        places = functional.pad(places, (0, 1), value=longest)
        ends = functional.pad(ends, (0, 1), value=len(tokens))

    keywords = {name: value for name, value in call.items() if name not in _CONSUMED}
    keywords.update(tree_keywords(tokens, places, ends))
    if given is not None and given.ndim == 3:
        keywords["position_ids"] = places.expand(len(given), 1, -1)
    for name in traits.text_types:
        if call.get(name) is not None:
            keywords[name] = torch.zeros_like(tokens)[None]
    if traits.unpacks:
        lines = rows if bounds is None else _padded(rows, bounds)
        keywords[layers.MIXER_KEYWORD] = layers.Unpacking(lines, first_slots(lines, len(tokens)))
    return TreeCall(keywords, rows, len(tokens))


def tree_keywords(tokens: Tensor, positions: Tensor, subtree_ends: Tensor) -> dict[str, Any]:
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        "attention_mask": layers.no_mask(tokens.device),
        "use_cache": False,
        "return_dict": True,
        layers.ATTENTION_KEYWORD: layers.TreeAttention(subtree_ends),
    }


def spread(value: Any, rows: Tensor, size: int) -> Any:
    """An output for the tree's `size` rows, as stock shapes it for a batch with these `rows`."""
    if isinstance(value, (tuple, list)):
        return type(value)(spread(each, rows, size) for each in value)
    if not isinstance(value, Tensor):
        return value
    axis = token_axis(value, (1, size))
    if axis is not None:
        taken = layers.take_rows(value.squeeze(axis).movedim(axis, 0), rows)
        return taken.movedim((0, 1), (axis, axis + 1))
    # Router logits have one axis for all of the tokens.
    if value.shape[:1] == (size,):
        return layers.take_rows(value, rows.flatten())
    raise RuntimeError(
        f"grpojit: an output of shape {tuple(value.shape)} has no value for each token, so it"
        " cannot come from a prefix tree; undo() the sharing"
    )
