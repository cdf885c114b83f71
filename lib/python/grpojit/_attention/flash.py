"""Gathers keys for PyTorch's variable-length FlashAttention-2.

The depth-first order is cut into runs, each of which goes down one path to a leaf. To
FlashAttention a run is a sequence whose keys are its ancestors and itself, masked causally from
the bottom right. Queries stay where they are. A piece is the runs that go into one call.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from grpojit._attention.paths import Paths
from grpojit._attention.tree import Scoring, Tree

# The limits on a piece are multiples of the tree's tokens, or of this many for a smaller tree.
_LEAST_TOKENS = 8192
# Its keys: the backward holds a gradient of each for every query head.
_KEYS_PER_TOKEN = 6
# Its keys if each run had as many as the longest: the kernels launch blocks for all of those.
_SLOTS_PER_TOKEN = 12
_BLOCK = 128
_MOST_RUNS = 65535  # Of a grid's second axis.
# Past this the lists of keys are made anew for each call, so that memory stays linear.
_KEPT_KEYS_PER_TOKEN = 64


class _Run(NamedTuple):
    start: int
    stop: int
    first_depth: int  # Of its keys.
    keys: int


class _Piece:
    def __init__(self, paths: Paths, runs: Sequence[_Run], keeps_lists: bool) -> None:
        self._paths, self._keeps_lists = paths, keeps_lists
        self.rows = slice(runs[0].start, runs[-1].stop)
        query_offsets = [0, *(run.stop - self.rows.start for run in runs)]
        key_offsets = [0, *itertools.accumulate(run.keys for run in runs)]
        self._key_count = key_offsets[-1]
        self.gathers = self._key_count != query_offsets[-1]
        table = [query_offsets, key_offsets, [*(run.first_depth for run in runs), 0]]
        self._table = torch.tensor(table, dtype=torch.int32, device="cpu").to(
            paths.tokens.device, non_blocking=True
        )
        # With 1 as the most queries, the forward takes a decoding path that lays its results out
        # differently.
        most_queries = max(2, *(run.stop - run.start for run in runs))
        self.sequences = *self._table[:2], most_queries, max(run.keys for run in runs)
        self._keys: Tensor | None = None
        self._copies: tuple[Tensor, Tensor] | None = None

    def _list_keys(self) -> Tensor:
        """The token of each gathered key."""
        query_offsets, key_offsets, first_depths = self._table.long()
        places = torch.arange(self._key_count, device=key_offsets.device)
        runs = torch.searchsorted(key_offsets[1:], places, right=True)
        leaves = query_offsets[1:] + (self.rows.start - 1)
        return self._paths.ancestors(leaves[runs], places + (first_depths - key_offsets)[runs])

    def _listed_keys(self) -> Tensor:
        keys = self._list_keys() if self._keys is None else self._keys
        self._keys = keys if self._keeps_lists else None
        return keys

    def gather(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self.gathers:
            return k[self.rows], v[self.rows]
        keys = self._listed_keys()
        return k.index_select(0, keys), v.index_select(0, keys)

    def sum_copies(self, gradient: Tensor) -> Tensor:
        """From the gathered keys' gradients to those of all tokens up to the piece's last."""
        if (copies := self._copies) is None:
            tokens, order = self._listed_keys().sort(stable=True)
            copies = order, torch.searchsorted(tokens, self._paths.tokens[: self.rows.stop])
            self._copies = copies if self._keeps_lists else None
        # It sums in fp32 and in a fixed order, with no atomics.
        sums = torch.embedding_bag(gradient.flatten(1), *copies)[0]
        return sums.unflatten(1, gradient.shape[1:])

    def add_copies(self, total: Tensor, gradient: Tensor) -> None:
        """`total` is fp32, and has every token."""
        if self.gathers:
            total[: self.rows.stop] += self.sum_copies(gradient.float())
        else:
            total[self.rows] += gradient


def _list_runs(paths: Paths, window: int | None) -> list[_Run]:
    ends = paths.host_ends
    stops = ends[ends == torch.arange(1, paths.count + 1, device="cpu")]
    starts = functional.pad(stops[:-1], (1, 0))
    depths = paths.host_depths[starts]
    seen = depths if window is None else depths.clamp(max=window - 1)
    columns = torch.stack([starts, stops, depths - seen, seen + stops - starts], dim=1)
    return [_Run(*row) for row in columns.tolist()]


def _cut_pieces(tree: Tree, window: int | None) -> list[_Piece]:
    paths = tree.derive(Paths)
    runs, tokens = _list_runs(paths, window), max(paths.count, _LEAST_TOKENS)
    cuts, keys, longest = [0], 0, _BLOCK
    for index, run in enumerate(runs):
        keys, longest, count = keys + run.keys, max(longest, run.keys), index + 1 - cuts[-1]
        if (
            keys > _KEYS_PER_TOKEN * tokens
            or count * longest > _SLOTS_PER_TOKEN * tokens
            or count > _MOST_RUNS
        ):
            cuts.append(index)
            keys, longest = run.keys, max(_BLOCK, run.keys)
    keeps_lists = sum(run.keys for run in runs) <= _KEPT_KEYS_PER_TOKEN * tokens
    bounds = itertools.pairwise([*cuts, len(runs)])
    return [_Piece(paths, runs[first:last], keeps_lists) for first, last in bounds]


@functools.cache
def _has_kernel(device: torch.device) -> bool:
    # Earlier releases have an older FlashAttention, which may pad the log-sum-exp.
    return bool(
        torch.__version__ >= "2.7"
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def serves(q: Tensor, v: Tensor, scoring: Scoring) -> bool:
    fits = q.dtype != torch.float32 and max(q.shape[2], v.shape[2]) <= 256
    return fits and scoring.softcap is None and _has_kernel(q.device)


def _padded(*tensors: Tensor) -> list[Tensor]:
    """With one head size, and rows that the kernels can read 16 bytes at a time."""
    widest = max(tensor.shape[2] for tensor in tensors)
    # Many cards have no backward for the sizes in between.
    size = 256 if widest > 192 else -(-widest // 8) * 8
    padded = []
    for tensor in tensors:
        token_stride, head_stride, _ = tensor.stride()
        if tensor.shape[2] != size:
            tensor = functional.pad(tensor, (0, size - tensor.shape[2])).contiguous()
        elif token_stride % 8 or head_stride % 8 or tensor.data_ptr() % 16:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        padded.append(tensor)
    return padded


def _keywords(scoring: Scoring) -> dict[str, Any]:
    if scoring.window is None:
        return {"scale": scoring.scale}
    return {"scale": scoring.scale, "window_size_left": scoring.window - 1, "window_size_right": 0}


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


_attend = torch.ops.aten._flash_attention_forward.default
_differentiate = torch.ops.aten._flash_attention_backward.default
_NO_DROPOUT, _CAUSAL = 0.0, True


def forward(q: Tensor, k: Tensor, v: Tensor, tree: Tree, scoring: Scoring) -> tuple[Tensor, Tensor]:
    value_size, keywords = v.shape[2], _keywords(scoring)
    q, k, v = _padded(q, k, v)
    outputs, log_sum_exps = [], []
    for piece in tree.derive(_cut_pieces, scoring.window):
        output, log_sum_exp, *_ = _attend(
            q[piece.rows],
            *piece.gather(k, v),
            *piece.sequences,
            _NO_DROPOUT,
            _CAUSAL,
            return_debug_mask=False,
            **keywords,
        )
        outputs.append(output)
        log_sum_exps.append(log_sum_exp)
    return _joined(outputs)[..., :value_size], _joined(log_sum_exps, 1)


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
    sizes, keywords = [q.shape[2], k.shape[2], v.shape[2]], _keywords(scoring)
    q, k, v, output, grad_output = _padded(q, k, v, output, grad_output)
    pieces = tree.derive(_cut_pieces, scoring.window)
    no_random_state = q.new_empty(2, dtype=torch.uint64)
    grad_qs = []
    totals = [k.new_zeros(k.shape, dtype=torch.float32) for _ in "kv" if len(pieces) > 1]
    for piece in pieces:
        rows = piece.rows
        grad_q, *gathered = _differentiate(
            grad_output[rows],
            q[rows],
            *piece.gather(k, v),
            output[rows],
            log_sum_exp[:, rows].contiguous(),
            *piece.sequences,
            _NO_DROPOUT,
            _CAUSAL,
            no_random_state,
            no_random_state,
            **keywords,
        )
        grad_qs.append(grad_q)
        if len(pieces) == 1:
            totals = [piece.sum_copies(each) if piece.gathers else each for each in gathered]
        else:
            for total in totals:
                piece.add_copies(total, gathered.pop(0))
    return [each[..., :size].to(q.dtype) for each, size in zip([_joined(grad_qs), *totals], sizes)]
