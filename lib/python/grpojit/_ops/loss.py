"""The policy loss. Its forward computes the gradients, and the first backward only scales them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from grpojit._keywords import Batch, FromHidden, FromLogits, Objective, spelled_out
from grpojit._native.schema import METRICS
from grpojit._native.settings import Settings
from grpojit._native.values import plain_name
from grpojit._ops.logprobs import DEFAULT_STATS
from grpojit._torch import autograd, calls, tracing
from grpojit._torch.autograd import Gradients
from grpojit._torch.layout import Wanted
from grpojit._torch.memory import Tensors, require_storage
from grpojit._torch.operation import Operation
from grpojit._torch.request import Request


class _Loss(Batch, Objective, total=False):
    old_logprobs: Tensor | None
    ref_logprobs: Tensor | None
    importance_weights: Tensor | None
    sampling_logprobs: Tensor | None
    token_weights: Tensor | None
    surrogate_input: Tensor | None
    return_logprobs: bool | None
    data_parallel_group: ProcessGroup | None


class LossKeywords(_Loss, FromLogits): ...


class LinearLossKeywords(_Loss, FromHidden, total=False):
    accumulate_in_forward: bool | None


# Each set of tensors and settings that some metrics need, and the names of those metrics.
_METRICS_BY_NEEDS = [
    ((needs or "").split(), " ".join(name for name in METRICS if METRICS[name]["needs"] == needs))
    for needs in dict.fromkeys(metric["needs"] for metric in METRICS.values())
]


def _is_set(value: Any) -> bool:
    """Whether a setting is other than 0 and "none". A traced tensor may be, so it counts."""
    if isinstance(value, str):
        return plain_name(value) != "none"
    return isinstance(value, Tensor) or bool(value != 0)


def _wanted(inputs: Tensors, settings: Settings) -> Wanted:
    """The loss, the metrics that apply to the call, and if asked the log-probs and the entropy."""
    has_buffer = "grad_weight_buffer" in settings or "grad_bias_buffer" in settings
    if settings.get("accumulate_in_forward") and not has_buffer:
        raise ValueError("accumulate_in_forward needs a grad_weight_buffer or a grad_bias_buffer")
    metrics = []
    for needs, names in _METRICS_BY_NEEDS:
        for need in needs:
            if need not in inputs and not (need in settings and _is_set(settings[need])):
                break
        else:
            metrics.append(names)
    wanted = ("loss", torch.float32), (" ".join(metrics), torch.float32)
    return wanted + DEFAULT_STATS if settings.get("return_logprobs") else wanted


def _defers_gradient(request: Request) -> bool:
    """Whether the logits' gradient waits for its factor, at the price of a second read."""
    logits = request.inputs["logits"]
    if request.overwrites and (
        request.settings["inplace"] == "backward" or not logits.is_contiguous()
    ):
        return True
    # A traced graph could only scale a copy.
    return logits.dtype == torch.float16 or not request.eager


def _scale(request: Request, gradient: Any, factor: Tensor, buffer: Tensor | None) -> Tensor | None:
    """What autograd gets of a gradient that the forward computed for a factor of 1."""
    if gradient is None:
        return None
    if buffer is not None:
        require_storage("a gradient's buffer", buffer)
        buffer.addcmul_(gradient, factor)
        return None
    if not request.eager:
        return (gradient.float() * factor).to(gradient.dtype)
    calls.call("scale_gradient", {"gradient": gradient, "factor": factor}, (), {})
    return gradient


def _check_what_the_forward_added(request: Request, factor: Tensor, in_use: Tensors) -> None:
    added = "accumulate_in_forward has added the gradient of the loss itself"
    if len(in_use) != len(request.buffers or ()):
        raise RuntimeError(f"{added}, but this backward is not one that adds to the head's `.grad`")
    scaled = f"{added}, but the loss was then scaled; pass the factor as loss_scale"
    tracing.require(factor == 1, RuntimeError, scaled)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *_leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients_wanted = request.gradients_wanted(before_factor=True)
        ctx.gradients, ctx.overwritten = None, False
        if not request.linear and _defers_gradient(request):
            outputs = request.forward()
        else:
            # Otherwise the buffers wait for the backward, which knows the factor and may not come.
            buffers = request.buffers if request.settings.get("accumulate_in_forward") else None
            if buffers and torch._C._current_graph_task_id() != -1:
                raise RuntimeError(
                    "accumulate_in_forward cannot be used under activation checkpointing, which"
                    " runs a forward twice"
                )
            request.cast_head()
            results = request.differentiate(
                request.operation, request.inputs, request.wanted, ctx.gradients_wanted, buffers
            )
            outputs, ctx.gradients = results[: len(request.wanted)], results[len(request.wanted) :]
            if request.overwrites:
                ctx.overwritten, request.inputs = True, {}
        request.constants = outputs[1:]
        return outputs[0], autograd.save(ctx, request)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, upstream: Gradients) -> tuple[Tensor | None, Gradients]:
        request, factor = ctx.request, upstream[0]
        if factor is None:
            return None, [None] * len(ctx.gradients_wanted)
        gradients, ctx.gradients, buffers = ctx.gradients, None, autograd.buffers_in_use(ctx) or {}
        if gradients is not None:
            if request.settings.get("accumulate_in_forward"):
                _check_what_the_forward_added(request, factor, buffers)
            return None, [
                _scale(request, gradient, factor, buffers.get(name))
                for (name, _), gradient in zip(ctx.gradients_wanted, gradients)
            ]
        if ctx.overwritten:
            raise RuntimeError("inplace=True overwrote the logits, so there is no second backward")
        with request.gather_head():
            marker, inputs, _ = autograd.restore(ctx)
            scale = inputs.get("loss_scale", request.settings.get("loss_scale", 1))
            inputs["loss_scale"] = factor * scale
            return marker, request.differentiate(
                request.operation, inputs, (), ctx.gradients_wanted, buffers
            )


_LOSS = Operation("grpo_loss", "grpo_loss", LossKeywords, _wanted, _Function)
LINEAR_LOSS = Operation(
    "linear_grpo_loss", "linear_grpo_loss", LinearLossKeywords, _wanted, _Function
)


def _loss_and_metrics(outputs: Tensors) -> tuple[Tensor, Tensors]:
    (_, loss), (names, vector), *by_token = outputs.items()
    return loss, dict([*zip(names.split(), vector.unbind()), *by_token])


@spelled_out(LossKeywords)
def grpo_loss(
    logits: Tensor, token_ids: Tensor, advantages: Tensor, **keywords: Unpack[LossKeywords]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy loss, and a dict of its metrics. Only `logits` gets a gradient.

    None stands for a keyword's default, and docs/objectives.md defines those not below.
    """
    inputs = {"logits": logits, "token_ids": token_ids, "advantages": advantages}
    return _loss_and_metrics(_LOSS.run(inputs, keywords))


@spelled_out(LinearLossKeywords)
def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    advantages: Tensor,
    **keywords: Unpack[LinearLossKeywords],
) -> tuple[Tensor, dict[str, Tensor]]:
    """`grpo_loss` of `hidden @ weight.T + bias`, within `workspace_limit` bytes."""
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids, "advantages": advantages}
    return _loss_and_metrics(LINEAR_LOSS.run(inputs, keywords))
