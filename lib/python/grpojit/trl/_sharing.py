"""Lets a trainer's models share prefixes while the trainer calls them, and logs what that saved."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from grpojit._drop_ins import unserved_name
from grpojit._models.head import replaced
from grpojit._models.layers import TOO_OLD
from grpojit._models.sharing import Sharing, sharing_of


@functools.cache
def _warn_of_old_transformers() -> None:
    warnings.warn(f"grpojit replaces only the head: {TOO_OLD}", stacklevel=2)


def can_share(trainer: Any) -> bool:
    """Not where other code splits a batch's rows or columns over devices."""
    if TOO_OLD:
        _warn_of_old_transformers()
        return False
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    splits_columns = any(getattr(layout, name, False) for name in ("cp_enabled", "sp_enabled"))
    return not (splits_columns or trainer.args.n_gpu > 1 or unserved_name(trainer.args.device.type))


@contextlib.contextmanager
def shared(model: Any) -> Iterator[Sharing]:
    sharing = sharing_of(model)
    with replaced(sharing, paused=False):
        yield sharing


@contextlib.contextmanager
def logged(trainer: Any, *sharings: Sharing, stock_tokens: int | None = None) -> Iterator[None]:
    """Logs the tokens that ran, as a share of `stock_tokens` or else of those in the batches."""

    def counts() -> tuple[int, int]:
        return sum(s.tokens_computed for s in sharings), sum(s.tokens_given for s in sharings)

    before = counts()
    yield
    computed, given = (now - then for now, then in zip(counts(), before, strict=True))
    if stock_tokens or given:
        metrics = trainer._metrics["train" if trainer.model.training else "eval"]
        metrics["grpojit/computed_tokens"].append(computed / (stock_tokens or given))


@contextlib.contextmanager
def shared_and_logged(trainer: Any, *other_models: Any) -> Iterator[None]:
    """For the trainer's model, and those of the others that are not None."""
    with contextlib.ExitStack() as stack:
        models = {trainer.model, *other_models} - {None}
        with logged(trainer, *(stack.enter_context(shared(model)) for model in models)):
            yield


def compute_loss(trainer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For DPO, KTO and SFT, whose micro-batches stay as they are."""
    with shared_and_logged(trainer, getattr(trainer, "ref_model", None)):
        return stock(*arguments, **keywords)


def compute_ref_log_probs(trainer: Any, stock: Callable[..., Any], model: Any, inputs: Any) -> Any:
    with shared(model):
        return stock(model, inputs)
