"""Where shared prefixes enter TRL's trainers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import trl
from trl.trainer.base_trainer import _BaseTrainer

from grpojit.trl import _async, _distillation, _sequences, _sharing, _step


class Prefixes(NamedTuple):
    """The options of one `enable` or one trainer."""

    share_prefixes: bool
    score_skipped: bool

    def checked(self) -> "Prefixes":
        for name, value in self._asdict().items():
            if not isinstance(value, bool):
                raise ValueError(f"{name} is {value!r}, but it must be True or False")
        if not self.share_prefixes and not self.score_skipped:
            raise ValueError("score_skipped is False, but without share_prefixes none is skipped")
        return self


AS_STOCK = Prefixes(share_prefixes=False, score_skipped=True)
_enabled = AS_STOCK


def _prefixes_of(trainer: Any) -> Prefixes:
    prefixes = getattr(trainer, "_grpojit_prefixes", _enabled)
    return prefixes if prefixes.share_prefixes and _sharing.can_share(trainer) else AS_STOCK


def _wrap(kind: type, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(kind, name)

    @functools.wraps(stock)
    def method(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _prefixes_of(trainer).share_prefixes:
            return stock(trainer, *arguments, **keywords)
        return ours(trainer, functools.partial(stock, trainer), *arguments, **keywords)

    setattr(kind, name, method)


def _training_step(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """Below the trainers' own `training_step`, which counts and times the micro-batches."""
    prefixes, stock = _prefixes_of(trainer), super(_BaseTrainer, trainer).training_step
    # Micro-batches that are held back must run even if `disable` came in between.
    if prefixes.share_prefixes or _step.holds_batches(trainer):
        with _async.with_our_attention(trainer):
            return _step.training_step(
                trainer, stock, prefixes.score_skipped, *arguments, **keywords
            )
    return stock(*arguments, **keywords)


@functools.cache
def wrap_trainers() -> None:
    """Once and for good: a trainer that does not share passes straight through."""
    _BaseTrainer.training_step = _training_step
    for kind in trl.GRPOTrainer, trl.RLOOTrainer:
        _wrap(kind, "_get_per_token_logps_and_entropies", _sequences.per_token_logps)
    for kind in trl.DPOTrainer, trl.KTOTrainer:
        _wrap(kind, "compute_ref_log_probs", _sharing.compute_ref_log_probs)
    for kind in trl.DPOTrainer, trl.KTOTrainer, trl.SFTTrainer:
        _wrap(kind, "compute_loss", _sharing.compute_loss)
    _wrap(trl.DistillationTrainer, "compute_loss", _distillation.compute_loss)


def set_for_every_trainer(prefixes: Prefixes) -> None:
    global _enabled
    if prefixes.share_prefixes:
        wrap_trainers()
    _enabled = prefixes
