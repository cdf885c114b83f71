"""Scores the sequences of GRPO and RLOO in passes that follow their prefix tree."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpojit import micro_batches
from grpojit._models.sharing import Sharing
from grpojit.trl._memory import with_stock_tokens
from grpojit.trl._sharing import logged, shared

Rows = list[int]


def largest_of_ranks(trainer: Any, numbers: Sequence[int]) -> list[int]:
    own = torch.tensor([numbers], dtype=torch.int64, device=trainer.accelerator.device)
    largest: list[int] = trainer.accelerator.gather(own).amax(0).tolist()
    return largest


def can_regroup(trainer: Any, model: Any, sharing: Sharing) -> bool:
    """A regrouped batch fits only as a tree, so the model is checked before it gets one."""
    if not sharing.checked:
        ids = torch.zeros(1, 2, dtype=torch.int64, device=trainer.accelerator.device)
        with torch.no_grad(), trainer.accelerator.autocast():
            model(input_ids=ids, labels=ids, fused_lm_head=True)
    return sharing.checked and not sharing.why_not and not sharing.depends_on_width


class Sequences:
    """Padded rows, whose last `width` columns are the completions.

    `stock_batches` has the rows and the columns of each batch that stock would run. No pass takes
    more memory than the largest of those.
    """

    def __init__(
        self,
        ids: Tensor,
        mask: Tensor,
        width: int,
        supports: Sequence[Tensor] | None,
        stock_batches: Sequence[tuple[Rows, int]],
    ) -> None:
        self.ids, self.mask, self.width, self.supports = ids, mask, width, supports
        self.host_ids, self.host_mask = ids.cpu(), mask.bool().cpu()
        self.completion_lengths = self.host_mask[:, -width:].sum(1)
        sizes = [len(rows) * columns for rows, columns in stock_batches]
        self.stock_tokens, self._budget = sum(sizes), max(sizes)
        self._most_scored = max(int(self.completion_lengths[r].sum()) for r, _ in stock_batches)

    def cut(self, rows: Rows, sharing: Sharing, passes: int = 0) -> list[Rows]:
        """Into as few passes as fit, but at least `passes`."""
        if not rows:
            return [[] for _ in range(passes)]
        # What a tree does not shrink: the head's rows, and all of a recurrent layer's.
        loads = self.host_mask.sum(1) if sharing.unpacks else self.completion_lengths
        parts = micro_batches(
            self.host_ids[rows],
            self.host_mask[rows],
            max_tokens=self._budget,
            at_least=max(passes, 1),
            loads=loads[rows],
            max_load=self._budget,
        )
        return [[rows[index] for index in part] for part in parts]

    def score(self, trainer: Any, model: Any, rows: Rows) -> list[Tensor]:
        """The log-probs, and the entropies if the model gives them, each [rows, width].

        With no rows it still runs the model, on two tokens, to meet the other ranks' collectives.
        """
        if rows:
            ids, mask, width = self.ids[rows], self.mask[rows], self.width
        else:
            ids, mask, width = self.ids.new_zeros(1, 2), self.mask.new_ones(1, 2), 1
        is_scored = mask[:, -width:].bool()
        scored = is_scored.nonzero(as_tuple=True)
        inputs = {
            "input_ids": ids,
            "attention_mask": mask,
            "hidden_at": torch.nn.functional.pad(is_scored, (ids.shape[1] - width - 1, 1)),
            "shift_labels": ids[:, -width:][scored][None],
        }
        if rows and self.supports is not None:
            supports = pad_sequence([self.supports[row] for row in rows], batch_first=True)
            inputs["support_ids"] = supports[scored][None]
            del supports
        with trainer.accelerator.autocast(), with_stock_tokens(self._most_scored):
            outputs = model(**inputs, fused_lm_head=True)
        return [
            values.new_zeros(is_scored.shape).index_put(scored, values[0])[: len(rows)]
            for values in (outputs.log_probs, outputs.entropy)
            if values is not None
        ]


def per_token_logps(
    trainer: Any,
    stock: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None = None,
    *more: Any,
    **keywords: Any,
) -> Any:
    """The old and the reference pass get a whole generation batch, which is cut by its tree."""
    arguments = model, input_ids, attention_mask, logits_to_keep, batch_size, *more
    everyone = list(range(len(input_ids)))
    with shared(model) as sharing:
        if batch_size and batch_size < len(everyone) and not torch.is_grad_enabled():
            supports = keywords.get("sampling_mask")
            wants_more = more or any(
                value is not None for name, value in keywords.items() if name != "sampling_mask"
            )
            stock_batches = [
                (everyone[start : start + batch_size], input_ids.shape[1])
                for start in everyone[::batch_size]
            ]
            sequences = Sequences(
                input_ids, attention_mask, logits_to_keep, supports, stock_batches
            )
            refused = not can_regroup(trainer, model, sharing) or bool(wants_more)
            own = [refused, len(sequences.cut(everyone, sharing))]
            any_refused, passes = largest_of_ranks(trainer, own)
            if not any_refused:
                logps = input_ids.new_zeros(len(everyone), logits_to_keep, dtype=torch.float32)
                with logged(trainer, sharing, stock_tokens=sequences.stock_tokens):
                    for rows in sequences.cut(everyone, sharing, passes):
                        scores = sequences.score(trainer, model, rows)
                        logps[rows] = scores[0].to(logps)
                return logps, None, None
        with logged(trainer, sharing):
            return stock(*arguments, **keywords)
