"""Scores the sequences of GRPO and RLOO in passes that follow their prefix tree."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpojit import micro_batches, prefix_tree
from grpojit._models.head import why_not_linear
from grpojit._models.sharing import Sharing, sharing_of
from grpojit.trl._memory import with_stock_tokens
from grpojit.trl._sharing import logged, shared

Rows = list[int]


def largest_of_ranks(trainer: Any, numbers: Sequence[int]) -> list[int]:
    own = torch.tensor([numbers], dtype=torch.int64, device=trainer.accelerator.device)
    largest: list[int] = trainer.accelerator.gather(own).amax(0).tolist()
    return largest


def _can_regroup(trainer: Any, model: Any, sharing: Sharing) -> bool:
    """A regrouped batch fits only as a tree, so the model is checked before it gets one."""
    adapters = getattr(trainer.model, "peft_config", {}).values()
    if any(adapter.is_prompt_learning for adapter in adapters):
        return False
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
        trainer: Any,
        model: Any,
        ids: Tensor,
        mask: Tensor,
        width: int,
        supports: Sequence[Tensor] | None,
        stock_batches: Sequence[tuple[Rows, int]],
    ) -> None:
        self._trainer, self._model, self._width, self._supports = trainer, model, width, supports
        sharing = sharing_of(model)
        self.can_regroup = _can_regroup(trainer, model, sharing)
        self._batch = {"input_ids": ids, "attention_mask": mask.bool()}
        # Left padding moves a system prompt to other columns, which only some models mind.
        if sharing.is_relative:
            self._batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        self._on_host = {name: tensor.cpu() for name, tensor in self._batch.items()}

        sizes = [len(rows) * columns for rows, columns in stock_batches]
        self.stock_tokens, self._max_tokens = sum(sizes), max(sizes)
        live = self._on_host["attention_mask"]
        scored = live[:, -width:].sum(1)
        self._stock_scored = max(int(scored[rows].sum()) for rows, _ in stock_batches)
        # What a tree does not shrink: all of a recurrent layer's rows, and the head's.
        self._loads, self._max_load = scored, self._max_tokens
        if sharing.unpacks:
            self._loads = torch.full_like(scored, ids.shape[1])
        elif why_not_linear(trainer.model.get_output_embeddings()):
            self._max_load = max(self._stock_scored, 1)

    def tree_tokens(self) -> int:
        return len(prefix_tree(**self._on_host).tokens)

    def cut(self, rows: Rows, passes: int = 0) -> list[Rows]:
        """Into as few passes as fit, but at least `passes`."""
        if not rows:
            return [[] for _ in range(passes)]
        parts = micro_batches(
            **{name: tensor[rows] for name, tensor in self._on_host.items()},
            max_tokens=self._max_tokens,
            at_least=passes,
            loads=self._loads[rows],
            max_load=self._max_load,
        )
        return [[rows[index] for index in part] for part in parts]

    def score(self, rows: Rows) -> list[Tensor]:
        """The log-probs, and the entropies if the model gives them, each [rows, width].

        With no rows it still runs the model, on two tokens, to meet the other ranks' collectives.
        """
        ids = self._batch["input_ids"]
        if rows:
            index = torch.tensor(rows, device=ids.device)
            inputs, width = {name: x[index] for name, x in self._batch.items()}, self._width
        else:
            inputs, width = (
                {"input_ids": ids.new_zeros(1, 2), "attention_mask": ids.new_ones(1, 2)},
                1,
            )
        ids, is_scored = inputs["input_ids"], inputs["attention_mask"][:, -width:].bool()
        scored = is_scored.nonzero(as_tuple=True)
        # The states of the scored tokens alone: those of the padded batch would not fit.
        inputs["hidden_at"] = torch.nn.functional.pad(is_scored, (ids.shape[1] - width - 1, 1))
        inputs["shift_labels"] = ids[:, -width:][scored][None]
        if rows and self._supports is not None:
            supports = [self._supports[row] for row in rows]
            inputs["support_ids"] = pad_sequence(supports, batch_first=True)[scored][None]
        with self._trainer.accelerator.autocast(), with_stock_tokens(self._stock_scored):
            outputs = self._model(**inputs, fused_lm_head=True)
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
                trainer, model, input_ids, attention_mask, logits_to_keep, supports, stock_batches
            )
            refused = not sequences.can_regroup or bool(wants_more)
            own = [refused, len(sequences.cut(everyone))]
            any_refused, passes = largest_of_ranks(trainer, own)
            if not any_refused:
                logps = input_ids.new_zeros(len(everyone), logits_to_keep, dtype=torch.float32)
                with logged(trainer, sharing, stock_tokens=sequences.stock_tokens):
                    for rows in sequences.cut(everyone, passes):
                        scores = sequences.score(rows)[0]
                        if rows:
                            logps[rows] = scores.to(logps)
                return logps, None, None
        with logged(trainer, sharing):
            return stock(*arguments, **keywords)
