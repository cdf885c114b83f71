"""Deals a batch's sequences into rounds, in each of which every rank runs one pass.

FSDP makes the ranks wait for each other at every layer, so a round lasts as long as its longest
pass. The plan is made from sketches, which are short enough for every rank to hold them all.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from grpojit import micro_batches, prefix_tree

Rows = list[int]
Rounds = list[list[Rows]]

_LONGEST_SKETCH = 256
# At this depth, attention doubles a token's cost. It is the figure that verl balances by.
_DOUBLING_DEPTH = 12288
# What a round costs beyond its tokens, in tokens.
_ROUND_COST = 256


def block_for(longest: int) -> int:
    """How many tokens one id of a sketch stands for."""
    return -(-longest // _LONGEST_SKETCH)


@functools.lru_cache(1)
def _hash_weights(block: int) -> Any:
    return np.random.default_rng(0).integers(1, 2**31, block)


def sketch(ids: Any, block: int) -> Any:
    """A hash of each block of ids. So a tree of sketches bounds the true tree from above."""
    blocks = np.append(ids + 1, np.zeros(-len(ids) % block, np.int64)).reshape(-1, block)
    return (blocks @ _hash_weights(block) % (2**31 - 1)).astype(np.int32)


class Dealer:
    """A pass holds a tree of at most `max_tokens`, and at most `max_rows` sequences."""

    def __init__(
        self, sketches: Sequence[Any], block: int, ranks: int, max_tokens: int, max_rows: int
    ) -> None:
        self._sketches, self._block, self._ranks, self._max_rows = sketches, block, ranks, max_rows
        self._max_blocks = -(-max_tokens // block)

    def deal(self, rows: Rows, stock: Rounds) -> Rounds:
        """The quickest of a few plans, one of which is what `stock` does with these rows."""
        if not rows:
            return []
        plans = [self._in_rounds(pieces) for pieces in self._cuts(rows)]
        wanted = set(rows)
        stock = [[[row for row in piece if row in wanted] for piece in each] for each in stock]
        if max(len(piece) for each in stock for piece in each) <= self._max_rows:
            plans.append([each for each in stock if any(each)])
        return min(plans, key=self.duration)

    def cost(self, rows: Rows) -> float:
        """Of the rows' tree, in tokens that attend to nothing."""
        if not rows:
            return 0
        depths = prefix_tree(**self._packed(rows)).positions
        deep = (int(depths.sum()) + len(depths) / 2) * self._block / _DOUBLING_DEPTH
        return (len(depths) + deep) * self._block

    def duration(self, rounds: Rounds) -> float:
        return sum(_ROUND_COST + max(map(self.cost, each)) for each in rounds)

    def _packed(self, rows: Rows) -> dict[str, Any]:
        sketches = [self._sketches[row] for row in rows]
        return {
            "input_ids": torch.from_numpy(np.concatenate(sketches)),
            "cu_seqlens": torch.tensor([0, *itertools.accumulate(map(len, sketches))]),
        }

    def _cuts(self, rows: Rows) -> list[list[Rows]]:
        """The cut that keeps the most sharing, and the evenest with as many pieces."""
        loads = {"loads": torch.ones(len(rows), dtype=torch.int64), "max_load": self._max_rows}
        cut = functools.partial(micro_batches, **self._packed(rows), **loads)
        limits = [self._max_blocks]
        count = len(cut(max_tokens=limits[0]))
        count += -count % self._ranks
        if self._ranks > 1:
            low, high = max(len(self._sketches[row]) for row in rows), limits[0]
            while low < 0.99 * high:
                middle = (low + high) // 2
                fits = len(cut(max_tokens=middle)) <= count
                low, high = (low, middle) if fits else (middle + 1, high)
            limits.append(high)
        cuts = (cut(max_tokens=limit, at_least=count) for limit in limits)
        return [[[rows[index] for index in piece] for piece in pieces] for pieces in cuts]

    def _in_rounds(self, pieces: list[Rows]) -> Rounds:
        """Pieces of like cost run side by side."""
        pieces = sorted(pieces, key=self.cost, reverse=True)
        return [pieces[first : first + self._ranks] for first in range(0, len(pieces), self._ranks)]
