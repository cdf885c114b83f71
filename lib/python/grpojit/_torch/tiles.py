"""Runs `linear_token_stats` a tile of the logits at a time, and casts only that tile's inputs.

The vocabulary's parts take turns as the shards of a split vocabulary. Each adds its share to the
totals that ranks would all-reduce, so the last one sees them whole, and its outputs are the
answer. The backward keeps nothing but those totals, and computes each tile's logits again.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from grpojit._native.settings import Settings
from grpojit._torch import calls
from grpojit._torch.layout import Wanted
from grpojit._torch.memory import Tensors
from grpojit._torch.shards import Shard

# The inputs that have a row for each id. All the others but `gradient_work` go by token.
_BY_ID = ("weight", "bias", "grad_weight", "grad_bias")


def _adding_to(totals: dict[int, Tensor], rank: int, settled: float) -> Callable[[Tensor], None]:
    """One call's all-reduce. `totals` has a sum for each turn, of which `settled` are whole."""
    turns = itertools.count()

    def add_up(floats: Tensor) -> None:
        turn = next(turns)
        if turn >= settled:
            totals[turn] = totals[turn].add_(floats) if rank else floats.clone()
        floats.copy_(totals[turn])

    return add_up


class InTiles:
    """Stands for `calls.call` in one forward and its backwards, for tokens along one axis."""

    def __init__(self, rows: int, columns: int, dtype: torch.dtype) -> None:
        self._rows, self._columns, self._dtype = rows, columns, dtype
        # By the first token of a tile.
        self._totals: dict[int, dict[int, Tensor]] = {}

    def __call__(
        self, operation: str, inputs: Tensors, wanted: Wanted, settings: Settings, *_state: Any
    ) -> list[Tensor]:
        settings = {name: value for name, value in settings.items() if name != "_frozen_head"}
        if operation == "linear_logprobs":
            return self._forward(inputs, wanted, settings)
        return self._backward(inputs, wanted, settings)

    def _run(
        self, operation: str, inputs: Tensors, wanted: Wanted, settings: Settings, settled: float
    ) -> Iterator[tuple[slice, list[Tensor]]]:
        """Each tile's tokens and outputs, with the vocabulary's last part last."""
        vocab = len(inputs["weight"])
        firsts = range(0, vocab, self._columns)
        for rank, first in enumerate(firsts):
            ids = slice(first, first + self._columns)
            part = {name: each[ids] if name in _BY_ID else each for name, each in inputs.items()}
            part["weight"] = part["weight"].to(self._dtype)
            place = {"vocab_offset": first, "vocab_size": vocab, "sum_grad_hidden": False}
            for start in range(0, max(len(inputs["hidden"]), 1), self._rows):
                tokens = slice(start, start + self._rows)
                tile = {
                    name: each if name in _BY_ID or name == "gradient_work" else each[tokens]
                    for name, each in part.items()
                }
                tile["hidden"] = tile["hidden"].to(self._dtype)
                if len(firsts) == 1:
                    yield tokens, calls.call(operation, tile, wanted, settings)
                else:
                    add_up = _adding_to(self._totals.setdefault(start, {}), rank, settled)
                    shard = Shard(len(firsts), rank, add_up)
                    yield tokens, calls.call(operation, tile, wanted, settings | place, shard=shard)
                # Or the next casts would be made while these are still held.
                del tile
            del part

    def _forward(self, inputs: Tensors, wanted: Wanted, settings: Settings) -> list[Tensor]:
        # A shard's share of these needs the whole normaliser. So they take a second pass, with
        # the vocabulary's and any support's settled.
        relative = dict(wanted).keys() & {"score_logprobs", "log_sum_sq_probs"}
        again = relative and len(inputs["weight"]) > self._columns
        for settled in [0, 1 + ("support_ids" in inputs)] if again else [0]:
            tiles = self._run("linear_logprobs", inputs, wanted, settings, settled)
            latest = {tokens.start: outputs for tokens, outputs in tiles}
        return [torch.cat(pieces) for pieces in zip(*latest.values())]

    def _backward(self, inputs: Tensors, wanted: Wanted, settings: Settings) -> list[Tensor]:
        """The gradients are summed in fp32, and autograd rounds them."""
        sources = {name: inputs[name.removeprefix("grad_")] for name, _ in wanted}
        sums = {name: x.new_zeros(x.shape, dtype=torch.float32) for name, x in sources.items()}
        of_head = {name: total for name, total in sums.items() if name in _BY_ID}
        terms = (("grad_hidden", torch.float32),) if "grad_hidden" in sums else ()
        settings = settings | {"_accumulate": True} if of_head else settings
        for tokens, outputs in self._run(
            "linear_logprobs_backward", inputs | of_head, terms, settings, math.inf
        ):
            if outputs:
                sums["grad_hidden"][tokens].add_(outputs.pop())
        return list(sums.values())
