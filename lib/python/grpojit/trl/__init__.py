"""Shared prefixes and grpojit's head under TRL's trainers. See docs/trainers.md."""

import contextlib
import functools
import inspect
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import trl
from trl.trainer import grpo_trainer, utils

from grpojit._drop_ins import unserved_name
from grpojit._models.head import replaced
from grpojit.trl import _distillation
from grpojit.trl._head import Head, HeadCall
from grpojit.trl._trainers import AS_STOCK, Prefixes, set_for_every_trainer, wrap_trainers

__all__ = ["GRPOTrainer", "disable", "enable"]

_TESTED = ("1.17.1", "1.20.0")


def _stock_function() -> Any:
    """TRL's head function, once it is known to take what ours does."""
    function = getattr(utils, "_ChunkedLogProbFunction", None)
    forward = getattr(function, "forward", None)
    found = tuple(inspect.signature(forward).parameters)[1:] if forward else None
    if found != HeadCall._fields:
        raise ImportError(
            f"grpojit.trl works with TRL {' and '.join(_TESTED)}, and cannot replace the head"
            f" function of TRL {trl.__version__}: trl.trainer.utils._ChunkedLogProbFunction "
            + (f"takes {found}, and not {HeadCall._fields}" if found else "is not there")
        )
    return function


_STOCK = _stock_function()
_WRAPPED_BIAS = property(lambda wrapper: wrapper.original_module.bias)
_lock = threading.Lock()
_enabled: Head | None = None
# By thread, the head and the model of a GRPOTrainer whose forward is running.
_running: dict[int, tuple[Head, Any]] = {}


def _calling_model() -> Any:
    """TRL does not pass its head function the model, which is the `self` of the caller."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals is vars(utils):
            return frame.f_locals.get("self")
    return None


class _HeadFunction:
    """Stands where TRL's head function did, and hands each call to the head that it is for."""

    @staticmethod
    @torch.compiler.disable
    def apply(*arguments: Any) -> Any:
        head, model = _running.get(threading.get_ident()) or (_enabled, _calling_model())
        if head is None:
            return _STOCK.apply(*arguments)
        call = HeadCall(*arguments)
        return head.score(call, model, _STOCK.apply)


def _install() -> None:
    """Ours is in place only while someone wants it."""
    with _lock:
        utils._ChunkedLogProbFunction = _HeadFunction if _enabled or _running else _STOCK
        # TRL reads the bias of any head, and PEFT's wrapper for trainable tokens hides it.
        wrapper = getattr(sys.modules.get("peft.utils.other"), "TrainableTokensWrapper", None)
        if wrapper and _enabled and "bias" not in vars(wrapper):
            wrapper.bias = _WRAPPED_BIAS
        elif wrapper and not _enabled and vars(wrapper).get("bias") is _WRAPPED_BIAS:
            del wrapper.bias


def _check_trl() -> None:
    if utils._ChunkedLogProbFunction is not _HeadFunction:
        _stock_function()
    if trl.__version__ not in _TESTED:
        warnings.warn(
            f"grpojit is tested with TRL {' and '.join(_TESTED)}, and this is {trl.__version__}."
            " Its head function takes the same arguments, so it is replaced",
            stacklevel=3,
        )


def enable(
    *,
    share_prefixes: bool = True,
    score_skipped: bool = True,
    workspace_limit: int | None = None,
    entropy_over: str | None = None,
    route: str | None = None,
    autotune: str | None = None,
    allow_tf32: bool | None = None,
    gradient_tolerance: float | None = None,
    gradient_work: torch.Tensor | None = None,
) -> None:
    """Speeds up every TRL trainer in this process, made already or not, with the same gradient.

    Each shared prefix is computed once, padding never, and a sequence whose gradient is zero gets
    only the forward that the logged metrics need. `score_skipped=False` leaves that out too.
    `share_prefixes=False` replaces the head alone.

    The other options are those of `linear_token_stats`. By default a call takes no more memory
    than TRL's own head, and TF32 follows PyTorch's setting. A `gradient_tolerance` needs room for
    all of the scores, so with one the library's limit applies. A second call replaces all options.
    """
    global _enabled
    _check_trl()
    prefixes = Prefixes(share_prefixes, score_skipped).checked()
    head = Head(
        workspace_limit=workspace_limit,
        entropy_over=entropy_over,
        route=route,
        autotune=autotune,
        allow_tf32=allow_tf32,
        gradient_tolerance=gradient_tolerance,
        gradient_work=gradient_work,
    )
    if device := unserved_name("cuda"):
        warnings.warn(f"grpojit has no kernels for {device}, so TRL keeps its own", stacklevel=2)
        return
    _enabled = head
    _install()
    _distillation.set_loss(head.options)
    set_for_every_trainer(prefixes)


def disable() -> None:
    """Gives TRL its own steps and head back. A `grpojit.trl.GRPOTrainer` keeps ours."""
    global _enabled
    _enabled = None
    _install()
    _distillation.set_loss(None)
    set_for_every_trainer(AS_STOCK)


@contextlib.contextmanager
def _scored_by(head: Head, model: Any) -> Iterator[None]:
    _running[threading.get_ident()] = head, model
    _install()
    try:
        yield
    finally:
        del _running[threading.get_ident()]
        _install()


def _attach(head: Head, model: Any) -> None:
    """On the model itself, so that the hooks of DDP, FSDP and DeepSpeed still run around it."""
    trl_forward = model.forward.__func__

    @functools.wraps(trl_forward)
    def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not keywords.get("fused_lm_head"):
            return trl_forward(model, *arguments, **keywords)
        layer = model.get_output_embeddings()
        # TRL reads these of any head, and a quantised one may have neither. It is never fused.
        blanks = {}
        if not isinstance(getattr(layer, "weight", None), torch.Tensor):
            blanks["weight"] = torch.empty(0, device=model.device)
        if not hasattr(layer, "bias"):
            blanks["bias"] = None
        with _scored_by(head, model), replaced(layer, **blanks):
            return trl_forward(model, *arguments, **keywords)

    model.forward = types.MethodType(forward, model)


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's trainer with all that `enable` does, for itself alone, and adapters on the head.

    It takes TRL's arguments, and those below as `enable` does.
    """

    def __init__(
        self,
        *arguments: Any,
        share_prefixes: bool = True,
        score_skipped: bool = True,
        workspace_limit: int | None = None,
        gradient_tolerance: float | None = None,
        gradient_work: torch.Tensor | None = None,
        **keywords: Any,
    ) -> None:
        _check_trl()
        self._grpojit_prefixes = Prefixes(share_prefixes, score_skipped).checked()
        head = Head(
            workspace_limit=workspace_limit,
            gradient_tolerance=gradient_tolerance,
            gradient_work=gradient_work,
        )
        wrap_trainers()

        def add_fused_lm_head(model: Any, **options: Any) -> None:
            layer = model.get_output_embeddings()
            if hasattr(layer, "base_layer"):
                self._check_adapter_on_head()
            utils.add_fused_lm_head(model, **options)
            _attach(head, model)

        # TRL adds its head to each model before it wraps that for DeepSpeed or FSDP. It refuses a
        # head that is a BaseTunerLayer, whose adapter its own function would pass by.
        with replaced(grpo_trainer, add_fused_lm_head=add_fused_lm_head, BaseTunerLayer=()):
            super().__init__(*arguments, **keywords)

    def _check_adapter_on_head(self) -> None:
        if self.args.cast_lm_head_to_fp32:
            raise ValueError("cast_lm_head_to_fp32 would pass by the adapter on the head")
        if device := unserved_name(self.args.device.type):
            raise ValueError(
                f"grpojit has no kernels for {device}, and TRL's would pass by the adapter on"
                " the head"
            )
