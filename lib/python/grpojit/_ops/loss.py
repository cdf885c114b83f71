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
from grpojit._ops.logprobs import DEFAULT_STATS
from grpojit._torch import autograd, calls, tracing
from grpojit._torch.autograd import Gradients
from grpojit._torch.layout import Wanted
from grpojit._torch.memory import Tensors, require_storage
from grpojit._torch.operation import Operation, by_name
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


def _metrics_that_need(needs: str | None) -> Wanted:
    return tuple((name, torch.float32) for name in METRICS if METRICS[name]["needs"] == needs)


_ALWAYS: Wanted = (("loss", torch.float32), *_metrics_that_need(None))
# The other metrics, by the tensor or setting without which they mean nothing.
_METRICS_BY_NEED = {
    metric["needs"]: _metrics_that_need(metric["needs"])
    for metric in METRICS.values()
    if metric["needs"]
}


def check_buffers(settings: Settings) -> None:
    if settings.get("accumulate_in_forward") and not (
        "grad_weight_buffer" in settings or "grad_bias_buffer" in settings
    ):
        raise ValueError("accumulate_in_forward needs a grad_weight_buffer or a grad_bias_buffer")


def _wanted(inputs: Tensors, settings: Settings) -> Wanted:
    """The loss, the metrics that apply to the call, and if asked the log-probs and the entropy."""
    check_buffers(settings)
    if "surrogate_input" in inputs and not (
        "surrogate" in settings or "_surrogate_file" in settings
    ):
        raise ValueError("surrogate_input is for your own surrogate, and there is none")
    wanted = _ALWAYS
    for need, metrics in _METRICS_BY_NEED.items():
        # A traced number that is still a tensor may be other than 0, so it counts.
        if need in inputs or (
            need in settings and (isinstance(settings[need], Tensor) or settings[need] != 0)
        ):
            wanted += metrics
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


class LossWithGradients(torch.autograd.Function):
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
            if request.compute_dtype:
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


_LOSS = Operation("grpo_loss", "grpo_loss", LossKeywords, _wanted, LossWithGradients)
LINEAR_LOSS = Operation(
    "linear_grpo_loss", "linear_grpo_loss", LinearLossKeywords, _wanted, LossWithGradients
)


@spelled_out(LossKeywords)
def grpo_loss(
    logits: Tensor, token_ids: Tensor, advantages: Tensor, **keywords: Unpack[LossKeywords]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy loss, and a dict of its metrics. Only `logits` gets a gradient.

    `logits` is [B, T, V], and position t predicts `token_ids[:, t]`. `advantages` is [B] or [B, T].
    None stands for a keyword's default, and docs/objectives.md has the formulas.
    """
    inputs = {"logits": logits, "token_ids": token_ids, "advantages": advantages}
    outputs = by_name(*_LOSS.run(inputs, keywords))
    return outputs.pop("loss"), outputs


@spelled_out(LinearLossKeywords)
def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    advantages: Tensor,
    **keywords: Unpack[LinearLossKeywords],
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy loss of the logits `hidden @ weight.T + bias`, and a dict of its metrics.

    `hidden` is [B, T, H] and `weight` [V, H]. Position t predicts `token_ids[:, t]`, and
    `advantages` is [B] or [B, T]. Gradients reach `hidden`, `weight` and `bias`.

    Most calls need only `mask`, `old_logprobs`, `temperature` and `loss_type`. None stands for a
    keyword's default, and docs/objectives.md has the formulas.
    """
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids, "advantages": advantages}
    outputs = by_name(*LINEAR_LOSS.run(inputs, keywords))
    return outputs.pop("loss"), outputs
