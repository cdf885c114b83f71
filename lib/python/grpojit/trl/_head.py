"""Answers the calls that TRL makes to its head function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial
from trl.trainer import utils

from grpojit import linear_token_stats
from grpojit._drop_ins import drop_in_autotune, unserved_name, with_head_like_hidden
from grpojit._models.head import HeadCheck, own_logits, why_not_linear
from grpojit._native.values import plain_name
from grpojit._ops.logprobs import LINEAR_STATS
from grpojit.trl._memory import within_stock_memory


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
    gradient. That is right only if all the ranks have the same one, as under tensor parallelism.
    """
    for parameter, whole in (layer.weight, call.weight), (layer.bias, call.bias):
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        if mesh is None or mesh.mesh_dim_names == ("tp",):
            continue
        if whole is not None and whole.requires_grad:
            whole.register_hook(functools.partial(_mean_over, mesh))


def _has_label_without_row(call: HeadCall) -> bool:
    """Such as the image token of a model that embeds more ids than its head has."""
    return bool(((call.targets < 0) | (call.targets >= len(call.weight))).any())


class Head:
    """The options of one `enable` or one trainer, and what it has learnt of each model."""

    def __init__(self, **options: Any) -> None:
        self.options = LINEAR_STATS.check(options)
        if plain_name(self.options.get("route", "")) == "direct":
            raise ValueError("route is direct, which is for logits; a head takes any other")
        self._check = HeadCheck()

    def score(self, call: HeadCall, model: Any, stock: Callable[..., Any]) -> Any:
        """TRL's six outputs. `model` is None if the call did not come from a model's forward."""
        if device := unserved_name(call.hidden.device.type):
            self._check.warn_once(f"grpojit has no kernels for {device}, so TRL keeps its own")
            return stock(*call)
        keywords: dict[str, Any] = {
            "outputs": ("logprobs", *(name for name in call.outputs if name != "log_probs")),
            "temperature": call.temperature,
            "support_ids": call.support_ids,
            "score_ids": call.score_ids,
            "entropy_over": self.options.get("entropy_over"),
            "autotune": self.options.get("autotune") or drop_in_autotune(),
        }
        if model is not None:
            if reason := self._why_not_fused(call, model):
                run = functools.partial(own_logits, model, call.hidden, reason)
                return tuple(self._check.from_logits(model, run, call.targets, reason, **keywords))
            _average_gradients(call, model.get_output_embeddings())
        # TRL's function has rules of its own for these, and a drop-in must give its numbers.
        if torch.float64 in (call.hidden.dtype, call.weight.dtype) or _has_label_without_row(call):
            return stock(*call)
        return self._fused(call, keywords)

    def _fused(self, call: HeadCall, keywords: dict[str, Any]) -> Any:
        keywords = {"allow_tf32": pytorch_allows_tf32(), **self.options, **keywords}
        keywords.update(
            bias=call.bias, logit_scale=call.logit_scale, logit_softcap=call.final_logit_softcapping
        )
        # ZeRO-3 partitions the head again as soon as TRL's forward is done with it.
        if hasattr(call.weight, "ds_id"):
            keywords["gather_head"] = functools.partial(
                utils.maybe_gather_lm_head_ctx, call.weight, call.bias
            )
        head = call.hidden, call.weight, call.targets
        # A tolerance saves work only where all of the scores are kept, and in TRL's memory few are.
        if "workspace_limit" in keywords or keywords.get("gradient_tolerance"):
            return tuple(with_head_like_hidden(linear_token_stats, *head, **keywords))
        return tuple(within_stock_memory(*head, call.chunk_size, keywords))

    def _why_not_fused(self, call: HeadCall, model: Any) -> str | None:
        transform = call.logit_scale, call.final_logit_softcapping
        reason = self._check.why_not_fused(model, call.hidden, *transform)
        layer = model.get_output_embeddings()
        if not why_not_linear(layer) and len(call.weight) != layer.out_features:
            return f"its weight has {len(call.weight)} of its {layer.out_features} rows"
        return reason
