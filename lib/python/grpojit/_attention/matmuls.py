"""Attention as matrix products, for what FlashAttention-2 does not take.

A block of consecutive queries meets its first query's ancestors and itself, under the tree's mask.
The query heads that share a key head are stacked as rows of one product.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from grpojit._attention.paths import Paths
from grpojit._attention.tree import Scoring, Tree

# More queries would compute more masked pairs, and fewer would wait for launches.
_MOST_QUERIES = 512
_MOST_SCORES = 1 << 26


def _list_blocks(tree: Tree, window: int | None, heads: int) -> list[tuple[slice, int, int]]:
    """Each block's rows, and the range of depths of the ancestors that it may see."""
    depths = tree.derive(Paths).host_depths
    most_keys = int(depths.max()) + _MOST_QUERIES
    size = min(max(_MOST_SCORES // (heads * most_keys) // 8 * 8, 8), _MOST_QUERIES)
    blocks = []
    for start in range(0, len(depths), size):
        rows = slice(start, min(start + size, len(depths)))
        first = 0 if window is None else max(int(depths[rows].min()) - window + 1, 0)
        blocks.append((rows, first, int(depths[start])))
    return blocks


def _blocks(tree: Tree, window: int | None, heads: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's rows, the tokens of its keys, and the pairs of those that are masked."""
    paths = tree.derive(Paths)
    for rows, first, last in tree.derive(_list_blocks, window, heads):
        queries = paths.tokens[rows]
        keys = torch.cat([paths.ancestors(rows.start, paths.tokens[first:last]), queries])
        # Products run at full speed only on multiples of 8. The spare keys are masked.
        count = len(keys)
        keys = functional.pad(keys, (0, -count % 8), value=rows.start)
        ends = tree.ends[keys]
        ends[count:] = 0
        masked = (queries[:, None] < keys) | (queries[:, None] >= ends)
        if window is not None:
            masked |= paths.depths[rows, None] - window >= paths.depths[keys]
        yield rows, keys, masked


@functools.cache
def _has_mixed_products(device: torch.device) -> bool:
    return bool(
        device.type == "cuda"
        and hasattr(torch.ops.aten.bmm, "dtype")
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In fp32. `b` has the dtype of the call, which `a` may be rounded to."""
    if b.dtype != torch.float32 and _has_mixed_products(b.device):
        return torch.bmm(a.to(b.dtype), b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())


def _stacked(rows: Tensor, kv_heads: int) -> Tensor:
    """From [tokens, heads, size] to [kv_heads, heads / kv_heads * tokens, size]."""
    return rows.transpose(0, 1).reshape(kv_heads, -1, rows.shape[2])


def _unstacked(stacked: Tensor, heads: int) -> Tensor:
    return stacked.view(heads, -1, stacked.shape[2]).transpose(0, 1)


def _raw_scores(queries: Tensor, keys: Tensor, scoring: Scoring) -> tuple[Tensor, float]:
    """The scores are the first times the second, which spares a pass over them."""
    dots = _product(queries, keys.mT)
    if scoring.softcap is None:
        return dots, scoring.scale
    return dots.mul_(scoring.scale / scoring.softcap).tanh_(), scoring.softcap


def _mask(scores: Tensor, masked: Tensor, value: float) -> None:
    scores.view(-1, *masked.shape).masked_fill_(masked, value)


def forward(q: Tensor, k: Tensor, v: Tensor, tree: Tree, scoring: Scoring) -> tuple[Tensor, Tensor]:
    (tokens, heads, _), kv_heads = q.shape, k.shape[1]
    output = q.new_empty(tokens, heads, v.shape[2])
    log_sum_exp = q.new_empty(heads, tokens, dtype=torch.float32)
    for rows, keys, masked in _blocks(tree, scoring.window, heads):
        raw, factor = _raw_scores(_stacked(q[rows], kv_heads), k[keys].transpose(0, 1), scoring)
        _mask(raw, masked, -torch.inf)
        highest = raw.amax(2, keepdim=True) * factor
        weights = torch.add(-highest, raw, alpha=factor, out=raw).exp_()
        mass = weights.sum(2, keepdim=True)
        output[rows] = _unstacked(_product(weights, v[keys].transpose(0, 1)) / mass, heads)
        log_sum_exp[:, rows] = (highest + mass.log()).view(heads, -1)
    return output, log_sum_exp


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    grad_output: Tensor,
    tree: Tree,
    scoring: Scoring,
) -> list[Tensor]:
    heads, kv_heads = q.shape[1], k.shape[1]
    grad_q = q.new_empty(q.shape)
    grad_k, grad_v = (each.new_zeros(each.shape, dtype=torch.float32) for each in (k, v))
    for rows, keys, masked in _blocks(tree, scoring.window, heads):
        queries, upstream = _stacked(q[rows], kv_heads), _stacked(grad_output[rows], kv_heads)
        own_k, own_v = k[keys].transpose(0, 1), v[keys].transpose(0, 1)
        raw, factor = _raw_scores(queries, own_k, scoring)
        weights = torch.add(-log_sum_exp[:, rows].reshape(kv_heads, -1, 1), raw, alpha=factor)
        _mask(weights.exp_(), masked, 0)
        deltas = (upstream.float() * _stacked(output[rows], kv_heads)).sum(2, keepdim=True)
        grad_scores = _product(upstream, own_v.mT).sub_(deltas).mul_(weights)
        if scoring.softcap is not None:
            grad_scores = torch.ops.aten.tanh_backward(grad_scores, raw)
        if _has_mixed_products(q.device):
            # Once for both of its products.
            grad_scores = grad_scores.to(q.dtype)
        grad_q[rows] = _unstacked(_product(grad_scores, own_k) * scoring.scale, heads)
        # A spare key adds an exact 0, so the order of these sums does not matter.
        grad_k.index_add_(0, keys, _product(grad_scores.mT, queries).transpose(0, 1))
        grad_v.index_add_(0, keys, _product(weights.mT, upstream).transpose(0, 1))
    return [grad_q, grad_k.mul_(scoring.scale).to(k.dtype), grad_v.to(v.dtype)]
