"""Finds out what a layer's own attention function computes, by giving it made-up inputs.

What it is told says too little: SDPA may ignore a softcap, and only FlashAttention takes a window
from a keyword rather than from the mask.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from grpojit._models.layers import Rule, Unshareable, attend, take_rows

# A short probe would not reach the end of a real window, so these stand in for it.
_KEYWORD_WINDOW = 2
_FIRST_MASK_WINDOW = 3
# Eager attention in fp32 may multiply in TF32.
_TF32_TOLERANCE = 5e-3


def _same_closure(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_closure, one, other))
    if hasattr(one, "__code__") and one.__code__ is getattr(other, "__code__", None):
        cells = [tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (one, other)]
        return _same_closure(*cells)
    return isinstance(one, int) and isinstance(other, int) and one == other


class Masks(NamedTuple):
    made: list[Any]
    windows: dict[int | None, int]  # From each short window to the true one.


def _same_mask(one: Any, other: Any) -> bool:
    """Hooks may have passed on a view of it, or a copy on the layer's device."""
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return bool(one.data_ptr() == other.data_ptr() or one.device != other.device)
    return one is other


@contextlib.contextmanager
def watched_masks(implementation: str) -> Iterator[Masks]:
    """Notes the masks that this thread makes, and shortens their windows."""
    makers, thread = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, threading.get_ident()
    if implementation not in makers:
        raise Unshareable(f"its attention, {implementation}, takes no mask from transformers")
    stock, sliding = makers[implementation], masking_utils.sliding_window_causal_mask_function
    masks = Masks([], {})

    def make(**keywords: Any) -> Any:
        if threading.get_ident() != thread:
            return stock(**keywords)
        function, window = keywords["mask_function"], keywords.get("local_size")
        if function is not masking_utils.causal_mask_function:
            if window is None or not _same_closure(function, sliding(window)):
                raise Unshareable("it has a mask that is chunked, bidirectional or of its own kind")
            short = _FIRST_MASK_WINDOW + len(masks.windows)
            masks.windows[short] = window
            keywords.update(mask_function=sliding(short), local_size=short)
        masks.made.append(stock(**keywords))
        return masks.made[-1]

    makers[implementation] = make
    try:
        yield masks
    finally:
        del makers[implementation]
        if makers.get(implementation) is not stock:
            makers[implementation] = stock


def _made_up(tree: Any, like: tuple[Tensor, ...], scale: float) -> list[Tensor]:
    """q, k and v as [N, heads, D]. A third of the queries each show the scale, a cap and a sink."""
    random = torch.Generator().manual_seed(0)
    shapes = [(len(tree.tokens), each.shape[1], each.shape[3]) for each in like]
    q, k, v = (torch.randn(shape, generator=random, device="cpu") for shape in shapes)
    q /= scale * q.shape[-1] ** 0.5
    q[..., :2], q[1::3], q[2::3] = 0, 0, 0
    # Scores that rise so steeply that the last key gets all the weight, unless a cap levels them.
    q[1::3, :, 0], k[..., 0] = 64 / scale, tree.positions.cpu()[:, None] + 8
    # Scores so low that any sink gets it all.
    q[2::3, :, 1], k[..., 1] = -16 / scale, 1
    return [each.to(model) for each, model in zip((q, k, v), like)]


def find_rule(
    stock: Any,
    module: Any,
    qkv: tuple[Tensor, ...],
    mask: Any,
    options: dict[str, Any],
    tree: Any,
    masks: Masks,
    tolerance: float,
) -> Rule:
    """The rule under which tree attention gives what `stock` gives on the batch of this tree."""
    if not str(getattr(stock, "__module__", "")).startswith("transformers"):
        raise Unshareable("its attention function is not one of transformers' own")
    # Sparse attention, for one, keeps every key of a short sequence.
    tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
    if tensors - {"position_ids", "s_aux"} or not any(_same_mask(mask, m) for m in masks.made):
        raise Unshareable(f"its {type(module).__name__} has a mask or a bias of its own")
    candidates: dict[int | None, int | None] = {None: None, **masks.windows}
    if options.get("sliding_window") is not None:
        candidates = {**masks.windows, _KEYWORD_WINDOW: options["sliding_window"], None: None}
        options = options | {"sliding_window": _KEYWORD_WINDOW}
    inputs = _made_up(tree, qkv, options.get("scaling") or qkv[0].shape[-1] ** -0.5)
    rows, ends = tree.rows.to(qkv[0].device), tree.subtree_ends.to(qkv[0].device)
    batch = [take_rows(each, rows).transpose(1, 2) for each in inputs]
    want = stock(module, *batch, mask, **options)[0][rows >= 0].float().flatten(1)
    q, k, v = (each.transpose(0, 1)[None] for each in inputs)
    caps, sinks = ([False, True][: 1 + (options.get(n) is not None)] for n in ("softcap", "s_aux"))
    for cap, sink, window in itertools.product(caps[::-1], sinks[::-1], candidates):
        got = attend(q, k, v, ends, Rule(window, cap, sink), options)[0, rows[rows >= 0]]
        # The values have unit variance.
        if (got.flatten(1) - want).square().mean(1).max() <= max(tolerance, _TF32_TOLERANCE) ** 2:
            return Rule(candidates[window], cap, sink)
    raise Unshareable(f"its {type(module).__name__} computes something other than causal attention")
