"""Scores the sequences of GRPO and RLOO in passes that follow their prefix tree."""

import inspect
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


def _is_unbroken(mask: Tensor, width: int) -> bool:
    """Whether each row is one run of tokens, which starts in its prompt."""
    resumes = mask[:, 1:] & ~mask[:, :-1]
    return not (resumes[:, -width:].any() or (resumes.sum(1) + mask[:, 0] > 1).any())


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
        live = mask.bool()
        self.can_regroup = _can_regroup(trainer, model, sharing) and _is_unbroken(live, width)
        self._batch = {"input_ids": ids, "attention_mask": live}
        # Left padding moves a system prompt to other columns, which only some models mind.
        if sharing.is_relative:
            self._batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        self._on_host = {name: tensor.cpu() for name, tensor in self._batch.items()}
        self._fewest_passes: dict[tuple[int, ...], list[Rows]] = {}

        sizes = [len(rows) * columns for rows, columns in stock_batches]
        self.stock_tokens, self._max_tokens = sum(sizes), max(sizes)
        self._lengths = scored = live[:, -width:].sum(1).cpu()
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
        # Callers ask before the ranks agree on a count and again after, mostly for the same cut.
        key = tuple(rows)
        if key not in self._fewest_passes:
            self._fewest_passes[key] = self._cut_anew(rows, 0)
        fewest = self._fewest_passes[key]
        return fewest if len(fewest) >= passes else self._cut_anew(rows, passes)

    def _cut_anew(self, rows: Rows, passes: int) -> list[Rows]:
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
        inputs = {"input_ids": ids.new_zeros(1, 2), "attention_mask": ids.new_ones(1, 2)}
        width = max([1, *self._lengths[rows].tolist()])
        if rows:
            index, end = torch.tensor(rows, device=ids.device), ids.shape[1] - self._width + width
            inputs = {name: tensor[index, :end] for name, tensor in self._batch.items()}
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
            values.new_zeros(len(ids), self._width).index_put(scored, values[0])[: len(rows)]
            for values in (outputs.log_probs, outputs.entropy)
            if values is not None
        ]


def _regrouped_logps(
    trainer: Any, model: Any, ids: Tensor, mask: Tensor, width: int, batch_size: int, **more: Any
) -> Tensor | None:
    """None if some rank must keep stock's batches."""
    everyone = list(range(len(ids)))
    stock_batches = [(everyone[i : i + batch_size], ids.shape[1]) for i in everyone[::batch_size]]
    supports = more.pop("sampling_mask", None)
    sequences = Sequences(trainer, model, ids, mask, width, supports, stock_batches)
    refused = not sequences.can_regroup or any(
        value is not None and value is not False for value in more.values()
    )
    any_refused, passes = largest_of_ranks(trainer, [refused, len(sequences.cut(everyone))])
    if any_refused:
        return None
    logps = ids.new_zeros(len(ids), width, dtype=torch.float32)
    with logged(trainer, sharing_of(model), stock_tokens=sequences.stock_tokens):
        for rows in sequences.cut(everyone, passes):
            logps[rows] = sequences.score(rows)[0].to(logps)
    return logps


def per_token_logps(
    trainer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    """The old and the reference pass get a whole generation batch, which is cut by its tree."""
    call = inspect.signature(stock).bind(*arguments, **keywords).arguments
    model, ids, mask, width = (call.pop(name) for name in list(call)[:4])
    batch_size = call.pop("batch_size", None) or len(ids)
    with shared(model) as sharing:
        if batch_size < len(ids) and not torch.is_grad_enabled():
            logps = _regrouped_logps(trainer, model, ids, mask, width, batch_size, **call)
            if logps is not None:
                return logps, None, None
        with logged(trainer, sharing):
            return stock(*arguments, **keywords)
