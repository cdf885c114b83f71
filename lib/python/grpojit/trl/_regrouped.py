"""The gradient and the metrics of stock's micro-batches, from passes that hold other rows.

The loss is a sum over sequences. So each pass takes TRL's loss on its own rows, and scales each
row's gradient to the denominator of the micro-batch that stock gave it. Every score is kept, and
at the end TRL's loss runs on stock's micro-batches, to log what stock logs.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from grpojit.trl import _losses
from grpojit.trl._losses import Batch
from grpojit.trl._sequences import Rows, Sequences


def _joined(parts: list[Tensor]) -> Tensor:
    """TRL trims each micro-batch to its own longest completion."""
    if parts[0].dim() < 2:
        return torch.cat(parts) if parts[0].dim() else parts[0]
    width = max(part.shape[1] for part in parts)
    return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts])


class Regrouped:
    """Micro-batches of one generation, whose rows are numbered one after another."""

    def __init__(self, trainer: Any, model: Any, batches: list[Batch]) -> None:
        self._trainer, self._batches = trainer, batches
        self._silent = _losses.without_side_effects(trainer)
        self._inputs = inputs = {
            name: _joined([batch[name] for batch in batches])
            for name, value in batches[0].items()
            if name in _losses.KNOWN_INPUTS - {"sampling_mask"} and value is not None
        }
        numbers = itertools.count()
        self.stock_rows = [[next(numbers) for _ in range(len(b["prompt_ids"]))] for b in batches]
        supports = [row for batch in batches for row in batch.get("sampling_mask", ())]
        columns = [b["prompt_ids"].shape[1] + b["completion_ids"].shape[1] for b in batches]
        self.sequences = Sequences(
            trainer,
            model,
            torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1),
            torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1),
            inputs["completion_ids"].shape[1],
            supports or None,
            list(zip(self.stock_rows, columns, strict=True)),
        )

        counted = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        self._tokens: list[int] = counted.sum(1).tolist()
        has_advantage = inputs["advantages"].view(len(counted), -1).any(1).tolist()
        always = _losses.learns_without_advantage(trainer)
        live = [row for row, tokens in enumerate(self._tokens) if tokens]
        self.learning = [row for row in live if always or has_advantage[row]]
        self.skipped = [row for row in live if not (always or has_advantage[row])]
        self._stock_denominators = torch.tensor(
            [self._denominators(rows) for rows in self.stock_rows for _ in rows]
        )
        # Both are [log-probs or entropies, rows, completion columns].
        self._scores = counted.new_zeros(2, *counted.shape, dtype=torch.float32)
        self._sent = torch.zeros_like(self._scores)

    def _denominators(self, rows: Rows) -> tuple[int, int]:
        return _losses.denominators(self._trainer, [self._tokens[row] for row in rows])

    def _index(self, rows: Rows) -> Tensor:
        """The copy waits for the device, so it comes before a forward and not after."""
        return torch.tensor(rows, dtype=torch.int64, device=self._scores.device)

    def score(self, rows: Rows) -> list[Tensor]:
        index = self._index(rows)
        scores = [each.to(index.device) for each in self.sequences.score(rows)]
        self._scores[:, index] = torch.stack(scores).detach().float()
        return scores

    def surrogate_loss(self, rows: Rows, context: Rows) -> Tensor:
        """Zero, with stock's gradient for `rows`. TRL's loss sees `context`, which holds them."""
        own, index = self._index(rows), self._index(context)
        scores = self.score(rows)
        surrogate = scores[0].sum() * 0
        if context:
            batch = {name: x[index] if x.dim() else x for name, x in self._inputs.items()}
            leaves = [each[index].requires_grad_() for each in self._scores]
            loss = _losses.loss_of_scores(self._silent, batch, *leaves)
            gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
            scales = torch.tensor(self._denominators(context)) / self._stock_denominators[context]
            scales = scales.T.contiguous().to(self._scores.device, non_blocking=True)
            for sent, gradient, scale, score in zip(
                self._sent, gradients, scales, scores, strict=True
            ):
                if gradient is not None and rows:
                    sent[index] = gradient * scale[:, None]
                    surrogate = surrogate + (sent[own] * score).sum()
        return surrogate - surrogate.detach()

    def stock_loss(self, number: int, left_out: set[int], check: bool) -> Tensor:
        """Of one of stock's micro-batches, which also logs its metrics."""
        batch, rows = self._batches[number], self.stock_rows[number]
        scale = 1.0
        if not left_out.isdisjoint(rows):
            kept = [row not in left_out for row in rows]
            keeps = torch.tensor(kept, device=self._scores.device)
            batch = batch | {
                name: batch[name] * keeps.view(-1, *[1] * (batch[name].dim() - 1))
                for name in batch.keys() & {"completion_mask", "old_logps"}
            }
            tokens = [self._tokens[row] * keep for row, keep in zip(rows, kept, strict=True)]
            scale = _losses.denominators(self._trainer, tokens)[0] / self._denominators(rows)[0]
        part = slice(None), slice(rows[0], rows[-1] + 1), slice(batch["completion_ids"].shape[1])
        leaves = [each.detach().requires_grad_(check) for each in self._scores[part]]
        loss = _losses.loss_of_scores(self._trainer, batch, *leaves) * scale
        if check:
            stock = torch.stack(torch.autograd.grad(loss, leaves, materialize_grads=True))
            if (self._sent[part] - stock).norm() > 1e-3 * stock.norm():
                raise RuntimeError(
                    "grpojit regrouped this step's sequences, and the trainer's loss then gave"
                    " another gradient, so it is not the loss that grpojit knows. No weight was"
                    " changed by it. Pass share_prefixes=False"
                )
        return loss.detach()
