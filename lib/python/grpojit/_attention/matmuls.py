"""Attention as matrix products, for what FlashAttention-2 does not take.

A block of consecutive queries meets its first query's ancestors and itself, under the tree's mask.
A batch is the blocks of one `bmm`, in which the query heads of a key head are rows of one matrix.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from grpojit._attention.paths import Paths
from grpojit._attention.tree import Scoring, Tree

# Of a block. More would compute more masked pairs, and fewer would gather more keys.
_MOST_QUERIES = 256
# Of a batch: enough to hide its launches.
_MOST_SCORES = 1 << 26


class _Batch(NamedTuple):
    rows: slice
    kv_heads: int
    keys: Tensor  # [blocks, keys]: their tokens.
    masked: Tensor  # [blocks, 1, queries, keys].

    def queries_of(self, tensor: Tensor) -> Tensor:
        """From [N, heads, size] to [blocks * kv_heads, heads / kv_heads * queries, size]."""
        by_head = tensor[self.rows].unflatten(0, (len(self.keys), -1)).transpose(1, 2)
        return by_head.reshape(len(self.keys) * self.kv_heads, -1, tensor.shape[2])

    def store_queries(self, tensor: Tensor, stacked: Tensor) -> None:
        by_head = tensor[self.rows].unflatten(0, (len(self.keys), -1)).transpose(1, 2)
        by_head.copy_(stacked.view(by_head.shape))

    def keys_of(self, tensor: Tensor) -> Tensor:
        """From [N, kv_heads, size] to [blocks * kv_heads, keys, size]."""
        return tensor[self.keys].transpose(1, 2).flatten(0, 1)

    def add_to_keys(self, total: Tensor, stacked: Tensor) -> None:
        by_token = stacked.unflatten(0, (-1, self.kv_heads)).transpose(1, 2).flatten(0, 1)
        total.index_add_(0, self.keys.flatten(), by_token)

    def mask(self, scores: Tensor, value: float) -> None:
        scores.view(len(self.keys), -1, *self.masked.shape[2:]).masked_fill_(self.masked, value)


def _cut_batches(tree: Tree, window: int | None, heads: int) -> list[tuple[slice, int, int]]:
    """Each batch's rows, the queries of its blocks, and the most ancestors that one needs."""
    depths = tree.derive(Paths).host_depths
    most_keys = min(int(depths.max()), window or len(depths)) + _MOST_QUERIES
    size = min(max(_MOST_SCORES // (heads * most_keys) // 8 * 8, 8), _MOST_QUERIES)
    batches: list[tuple[slice, int, int]] = []
    for index, block in enumerate(depths.split(size)):
        start, stop = index * size, index * size + len(block)
        ancestors = int(block[0]) - (max(int(block.min()) - window + 1, 0) if window else 0)
        if batches and len(block) == size:
            rows, _, most = batches[-1]
            if (stop - rows.start) * heads * (max(most, ancestors) + size) <= _MOST_SCORES:
                start, ancestors = batches.pop()[0].start, max(most, ancestors)
        batches.append((slice(start, stop), len(block), ancestors))
    return batches


def _batches(q: Tensor, k: Tensor, tree: Tree, window: int | None) -> Iterator[_Batch]:
    paths = tree.derive(Paths)
    for rows, size, needed in tree.derive(_cut_batches, window, q.shape[1]):
        queries, depths = paths.tokens[rows].view(-1, size), paths.depths[rows].view(-1, size)
        # Products run at full speed only on multiples of 8. What lies above a root is masked.
        count = needed + -(needed + size) % 8
        above = depths[:, :1] - torch.arange(count, 0, -1, device=depths.device)
        keys = torch.cat([paths.ancestors(queries[:, :1], above.clamp(min=0)), queries], 1)
        key_depths = torch.cat([above, depths], 1)[:, None]
        ends = tree.ends[keys][:, None].masked_fill(key_depths < 0, 0)
        masked = (queries[..., None] < keys[:, None]) | (queries[..., None] >= ends)
        if window is not None:
            masked |= depths[..., None] - window >= key_depths
        yield _Batch(rows, k.shape[1], keys, masked[:, None])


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


def _raw_scores(queries: Tensor, keys: Tensor, scoring: Scoring) -> tuple[Tensor, float]:
    """The scores are the first times the second, which spares a pass over them."""
    dots = _product(queries, keys.mT)
    if scoring.softcap is None:
        return dots, scoring.scale
    return dots.mul_(scoring.scale / scoring.softcap).tanh_(), scoring.softcap


def forward(q: Tensor, k: Tensor, v: Tensor, tree: Tree, scoring: Scoring) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = q.shape
    output = q.new_empty(tokens, heads, v.shape[2])
    log_sum_exp = q.new_empty(heads, tokens, dtype=torch.float32)
    for batch in _batches(q, k, tree, scoring.window):
        raw, factor = _raw_scores(batch.queries_of(q), batch.keys_of(k), scoring)
        batch.mask(raw, -torch.inf)
        highest = raw.amax(2, keepdim=True) * factor
        weights = torch.add(-highest, raw, alpha=factor, out=raw).exp_()
        batch.store_queries(log_sum_exp.T[..., None], highest + weights.sum(2, keepdim=True).log())
        # The mass of the rounded weights cancels a part of their error.
        weights = weights.to(q.dtype) if _has_mixed_products(q.device) else weights
        mass = weights.sum(2, keepdim=True, dtype=torch.float32)
        batch.store_queries(output, _product(weights, batch.keys_of(v)) / mass)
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
    grad_q = q.new_empty(q.shape)
    grad_k, grad_v = (each.new_zeros(each.shape, dtype=torch.float32) for each in (k, v))
    for batch in _batches(q, k, tree, scoring.window):
        queries, upstream, keys = (
            batch.queries_of(q),
            batch.queries_of(grad_output),
            batch.keys_of(k),
        )
        raw, factor = _raw_scores(queries, keys, scoring)
        weights = torch.add(-batch.queries_of(log_sum_exp.T[..., None]), raw, alpha=factor).exp_()
        batch.mask(weights, 0)
        deltas = (upstream.float() * batch.queries_of(output)).sum(2, keepdim=True)
        grad_scores = _product(upstream, batch.keys_of(v).mT).sub_(deltas).mul_(weights)
        if scoring.softcap is not None:
            grad_scores = torch.ops.aten.tanh_backward(grad_scores, raw)
        if _has_mixed_products(q.device):
            # Once for both of its products.
            grad_scores = grad_scores.to(q.dtype)
        batch.store_queries(grad_q, _product(grad_scores, keys) * scoring.scale)
        batch.add_to_keys(grad_k, _product(grad_scores.mT, queries))
        batch.add_to_keys(grad_v, _product(weights.mT, upstream))
    return [grad_q, grad_k.mul_(scoring.scale).to(k.dtype), grad_v.to(v.dtype)]
