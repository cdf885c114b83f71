"""Holds back the micro-batches of GRPO and RLOO, and runs those of one generation together.

No weight changes within an optimizer step, so it does not matter when in it a sequence runs. All
ranks agree on the number of passes first, and so make the same collectives in the same order.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from grpojit._models.head import replaced
from grpojit._torch.side_stream import SideStream
from grpojit.trl import _losses
from grpojit.trl._losses import Batch
from grpojit.trl._regrouped import Regrouped
from grpojit.trl._sequences import Rows, largest_of_ranks
from grpojit.trl._sharing import logged, shared

# Regrouping costs a few milliseconds, which a smaller saving would not repay.
_WORTHWHILE_SHARE = 0.97


@dataclasses.dataclass
class _Waiting:
    """What a trainer keeps for one call of `train`, which its `state` stands for."""

    state: Any
    batches: list[Batch] = dataclasses.field(default_factory=list)
    checked: set[tuple[bool, bool]] = dataclasses.field(default_factory=set)


def holds_batches(trainer: Any) -> bool:
    return "_grpojit_waiting" in vars(trainer) and bool(_waiting_of(trainer).batches)


def _waiting_of(trainer: Any) -> _Waiting:
    waiting: _Waiting | None = vars(trainer).get("_grpojit_waiting")
    if waiting is None or waiting.state is not trainer.state:
        waiting = trainer._grpojit_waiting = _Waiting(trainer.state)
    return waiting


@contextlib.contextmanager
def _ending_step(trainer: Any, *, only_if: bool) -> Iterator[None]:
    """DeepSpeed and the adaptive entropy bonus act on the micro-batch that has this flag."""
    state = trainer.accelerator.gradient_state
    before = state.sync_gradients
    state._set_sync_gradients(before and only_if)
    try:
        yield
    finally:
        state._set_sync_gradients(before)


def _without_sync(
    trainer: Any, model: Any, *, unless: bool
) -> contextlib.AbstractContextManager[Any]:
    """As the trainer runs all but a step's last micro-batch, if it is not doing so already."""
    state = trainer.accelerator.gradient_state
    always_syncs = trainer.is_deepspeed_enabled or state.plugin_kwargs.get("sync_each_batch")
    if unless or always_syncs or not state.sync_gradients:
        return contextlib.nullcontext()
    return trainer.accelerator.no_sync(model)  # type: ignore[no-any-return]


def _is_worthwhile(step: Regrouped) -> bool:
    if len(step.learning) < sum(map(len, step.stock_rows)):
        return True
    sequences = step.sequences
    return sequences.tree_tokens() < _WORTHWHILE_SHARE * sequences.stock_tokens


@dataclasses.dataclass
class _Plan:
    scored: list[Rows]
    # Each backward's rows, and the rows that its loss must see.
    trained: list[tuple[Rows, Rows]]
    left_out: set[int]
    # Those of stock's micro-batches that have anything to log on some rank.
    logged: list[int]
    check: bool


def _plan(trainer: Any, step: Regrouped, refused: bool, score_skipped: bool) -> _Plan | None:
    """None if every rank should run stock's micro-batches."""
    quantile, cut = _losses.has_entropy_quantile(trainer), step.sequences.cut
    left_out = set() if score_skipped or quantile else set(step.skipped)
    scored = [] if left_out else step.skipped
    # The first step of each kind is checked, in case TRL's loss is not the one that we know.
    kind, checked = (bool(step.learning), bool(step.skipped)), _waiting_of(trainer).checked
    any_refused, worthwhile, check, forwards, backwards, *has_rows = largest_of_ranks(
        trainer,
        [
            refused,
            bool(scored) if quantile else _is_worthwhile(step),
            kind not in checked,
            len(cut(scored)),
            len(cut(step.learning)),
            *(not left_out.issuperset(rows) for rows in step.stock_rows),
        ],
    )
    if any_refused or not worthwhile:
        return None
    checked.add(kind)
    if quantile:
        learning = set(step.learning)
        trained = [([row for row in rows if row in learning], rows) for rows in step.stock_rows]
    else:
        # Even with nothing to learn, a backward gives the optimizer its zeros.
        trained = [(rows, rows) for rows in cut(step.learning, max(backwards, 1))]
    numbers = [number for number, has in enumerate(has_rows) if has]
    return _Plan(cut(scored, forwards), trained, left_out, numbers, bool(check))


def _run(trainer: Any, step: Regrouped, plan: _Plan, backward: Callable[..., Tensor]) -> Tensor:
    losses: list[Tensor] = []
    beside = SideStream(trainer.args.device)

    def log() -> None:
        for number in plan.logged:
            with _ending_step(trainer, only_if=number == plan.logged[-1]):
                losses.append(step.stock_loss(number, plan.left_out, plan.check))

    def loss_of(rows: Rows, context: Rows, is_last: bool, *_: Any, **__: Any) -> Tensor:
        loss = step.surrogate_loss(rows, context)
        beside.fork()
        # Before the last backward, since DeepSpeed updates the weights in it.
        if is_last and plan.check:
            log()
        # The trainer then returns the factor by which it scales a loss.
        return loss + 1

    # First, while the gradients may not have their memory yet.
    with torch.no_grad():
        for rows in plan.scored:
            step.score(rows)
    for number, (rows, context) in enumerate(plan.trained, 1):
        is_last = number == len(plan.trained)
        with replaced(trainer, compute_loss=functools.partial(loss_of, rows, context, is_last)):
            factor = backward({}, is_last)
    # Each metric waits for the device, which would stand idle if it did not have the backward.
    if not plan.check:
        with beside.running():
            log()
    return factor * sum(losses)


def training_step(
    trainer: Any,
    stock: Callable[..., Tensor],
    score_skipped: bool,
    model: Any,
    inputs: Any,
    num_items_in_batch: Any = None,
) -> Tensor:
    # LOMO updates the weights in every backward.
    if not _losses.is_sum_over_sequences(trainer) or "lomo" in trainer.args.optim:
        return stock(model, inputs, num_items_in_batch)
    waiting = _waiting_of(trainer)
    # It walks every module, which takes a millisecond.
    if not (waiting.batches and trainer.model.training):
        model.train()
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()
    waiting.batches.append(trainer._prepare_inputs(inputs))
    generation_goes_on = (trainer._step + 1) % trainer.args.steps_per_generation
    zero = torch.zeros((), device=trainer.args.device)
    if generation_goes_on and not trainer.accelerator.sync_gradients:
        return zero
    batches, waiting.batches = waiting.batches, []

    def backward(batch: Batch, is_last: bool) -> Tensor:
        with (
            replaced(trainer, _prepare_inputs=lambda prepared: prepared),
            _without_sync(trainer, model, unless=is_last),
            _ending_step(trainer, only_if=is_last),
        ):
            return stock(model, batch, num_items_in_batch)

    with shared(model) as sharing:
        step = Regrouped(trainer, model, batches)
        refused = not step.sequences.can_regroup or any(
            batch.keys() - _losses.KNOWN_INPUTS for batch in batches
        )
        if plan := _plan(trainer, step, refused, score_skipped):
            with logged(trainer, sharing, stock_tokens=step.sequences.stock_tokens):
                return _run(trainer, step, plan, backward)
    del step
    return sum((backward(batch, batch is batches[-1]) for batch in batches), zero)
