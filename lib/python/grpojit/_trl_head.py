"""Answers the calls that TRL makes to its head function."""

import dataclasses
import functools
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from trl.trainer import utils

from grpojit import _trl_model, linear_token_stats, token_stats
from grpojit._drop_in_tuning import drop_in_autotune
from grpojit._served import unserved_name
from grpojit._settings import checked_tolerance

# The rows of the tile of logits that TRL's own head works in.
_STOCK_TILE_ROWS = 4096
# Less memory than this would cut the GEMMs too small to fill a GPU.
_LEAST_LIMIT = 32 << 20


class HeadCall(NamedTuple):
    """The arguments of TRL's head function, under its names and in its order."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None = None
    logit_scale: float = 1.0
    outputs: tuple[str, ...] = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    support_ids: Tensor | None = None
    score_ids: Tensor | None = None


def stock_memory(call: HeadCall) -> int:
    """The `workspace_limit` at which a call peaks no higher than in TRL's own head."""
    hidden, weight, kind = call.hidden, call.weight, call.hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    # TRL holds one tile of logits, and an fp32 sum beside each gradient of a narrower type.
    scratch: int = min(len(hidden), _STOCK_TILE_ROWS) * call.chunk_size * dtype.itemsize
    for tensor in (hidden, weight):
        if torch.is_grad_enabled() and tensor.requires_grad and tensor.dtype != torch.float32:
            scratch += tensor.numel() * torch.float32.itemsize
    if weight.dtype != dtype:
        # We cast the whole weight, where TRL holds two chunks of it. If the rest of the cast
        # leaves no room, no limit can match TRL's peak, and a tiny one would only be slow.
        cast = max(len(weight) - 2 * call.chunk_size, 0) * weight.shape[1] * dtype.itemsize
        cast += hidden.numel() * dtype.itemsize if hidden.dtype != dtype else 0
        scratch -= cast if scratch - cast >= _LEAST_LIMIT else 0
    return max(scratch, _LEAST_LIMIT)


def pytorch_allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # From PyTorch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    if hasattr(matmul, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def _mean_over(mesh: Any, gradient: Tensor) -> Tensor:
    terms = DTensor.from_local(gradient / mesh.size(), mesh, [Partial()] * mesh.ndim)
    return terms.full_tensor()


def _average_gradients(call: HeadCall, layer: Any) -> None:
    """For a head that is its own FSDP2 unit, and so is still sharded when TRL reads it.

    TRL gathers it with `full_tensor`, whose backward keeps each rank's slice of that rank's own
    gradient. That is right only if all the ranks have the same one.
    """
    for parameter, whole in (layer.weight, call.weight), (layer.bias, call.bias):
        if isinstance(parameter, DTensor) and whole is not None and whole.requires_grad:
            whole.register_hook(functools.partial(_mean_over, parameter.device_mesh))


@dataclasses.dataclass
class Head:
    """The options of one `enable` or one trainer, and what it has learnt of each model."""

    workspace_limit: int | None = None
    allow_tf32: bool | None = None
    route: str | None = None
    autotune: str | None = None
    entropy_over: str | None = None
    gradient_tolerance: float | None = None
    gradient_work: Tensor | None = None

    def __post_init__(self) -> None:
        self.gradient_tolerance = checked_tolerance(self.gradient_tolerance)
        self._warned: set[str] = set()
        self._differences: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

    def serves(self, call: HeadCall) -> bool:
        unserved = unserved_name(call.hidden.device.type)
        if unserved:
            self._warn_once(f"grpojit has no kernels for {unserved}, so TRL keeps its own")
        return not unserved

    def score(self, call: HeadCall, model: Any) -> tuple[Tensor | None, ...]:
        """TRL's six outputs. `model` is None if the call did not come from a model's forward."""
        keywords: dict[str, Any] = {
            "outputs": ("logprobs", *(name for name in call.outputs if name != "log_probs")),
            "temperature": call.temperature,
            "support_ids": call.support_ids,
            "score_ids": call.score_ids,
            "entropy_over": self.entropy_over,
            "autotune": self.autotune or drop_in_autotune(),
        }
        if model is not None:
            if reason := self._why_not_fused(call, model):
                self._warn_once(
                    f"grpojit: the head of {type(model).__name__} cannot be fused, since {reason}."
                    " The model's own logits are used, which takes more time and memory"
                )
                logits = _trl_model.own_logits(model, call.hidden, reason)
                return tuple(token_stats(logits, call.targets.to(logits.device), **keywords))
            _average_gradients(call, model.get_output_embeddings())
        return tuple(self._fused(call, keywords))

    def _fused(self, call: HeadCall, keywords: dict[str, Any]) -> Any:
        weight = call.weight
        if not torch.is_autocast_enabled(weight.device.type):
            weight = weight.to(call.hidden.dtype)
        # ZeRO-3 partitions the head again as soon as TRL's forward is done with it.
        if hasattr(call.weight, "ds_id"):
            keywords["gather_head"] = functools.partial(
                utils.maybe_gather_lm_head_ctx, call.weight, call.bias
            )
        limit = self.workspace_limit
        # A tolerance saves work only where all of the scores are kept, and in TRL's memory few are.
        if limit is None and not self.gradient_tolerance:
            limit = stock_memory(call)
        return linear_token_stats(
            call.hidden,
            weight,
            call.targets,
            bias=call.bias,
            logit_scale=call.logit_scale,
            logit_softcap=call.final_logit_softcapping,
            gradient_tolerance=self.gradient_tolerance,
            gradient_work=self.gradient_work,
            workspace_limit=limit,
            allow_tf32=pytorch_allows_tf32() if self.allow_tf32 is None else self.allow_tf32,
            route=self.route,
            **keywords,
        )

    def _why_not_fused(self, call: HeadCall, model: Any) -> str | None:
        # Hooks and adapters come and go, so the layer is looked at on every call.
        if reason := _trl_model.why_not_linear(model.get_output_embeddings()):
            return reason
        if model not in self._differences:
            self._differences[model] = _trl_model.difference_around_head(
                model, call.weight, call.logit_scale, call.final_logit_softcapping
            )
        return self._differences[model]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
