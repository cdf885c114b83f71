"""The forward and backward of each operation, for eager and traced tensors alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from grpojit import _calls, _device
from grpojit._layout import Tensors, Wanted
from grpojit._memory import require_storage
from grpojit._request import Request
from grpojit._token_stats import DEFAULT_STATS, has_gradient, wanted_stats

Gradients = Sequence[torch.Tensor | None]

_LOSS: Wanted = (("loss", torch.float32), ("metrics", torch.float32))


def _apply(function: Any, request: Request) -> list[torch.Tensor]:
    """Runs one of the functions below, and returns its differentiable outputs and then the rest."""
    # `Function.apply` only serves functorch before it calls its base, at a tenth of a small call.
    if not torch._C._are_functorch_transforms_active():
        function = super(torch.autograd.Function, function)
    *outputs, _marker = function.apply(
        request, *map(request.inputs.__getitem__, request.differentiable)
    )
    constants, request.constants = request.constants, ()
    return [*outputs, *constants]


def _save(ctx: Any, request: Request, *more: torch.Tensor) -> torch.Tensor:
    """Only autograd keeps the tensors, so that its hooks and version checks apply.

    Returns the marker: an empty last output, by which a backward finds its own place in the graph.
    """
    marker = _device.empty_on_cpu((0,), (1,), torch.float32) if request.eager else torch.empty(0)
    tensors = [marker]
    for tensor in request.inputs.values():
        # Autograd refuses what was made under `inference_mode`, as it has no version to check.
        tensors.append(tensor.clone() if tensor.is_inference() else tensor)
    ctx.request, ctx.names = request, list(request.inputs)
    ctx.save_for_backward(*tensors, *more)
    request.inputs = {}
    return marker


def _restore(ctx: Any) -> tuple[torch.Tensor, Tensors, list[torch.Tensor]]:
    marker, *saved = ctx.saved_tensors
    return marker, dict(zip(ctx.names, saved)), saved[len(ctx.names) :]


class _NoSecondDerivative(torch.autograd.Function):
    """Passes a gradient on, and raises if that is differentiated with respect to `sources`."""

    @staticmethod
    def forward(_ctx: Any, gradient: torch.Tensor, *_sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_ctx: Any, _upstream: torch.Tensor) -> None:
        raise RuntimeError("grpojit's operations have no second derivative")


def _backward(
    compute: Callable[[Any, Gradients], tuple[torch.Tensor | None, Gradients]],
    ctx: Any,
    upstream: Gradients,
) -> tuple[torch.Tensor | None, ...]:
    """Under `create_graph`, the gradients must depend on the inputs, or they pass for constants.

    `compute` returns the marker, if it has unpacked the saved tensors, and the gradients.
    """
    if not torch.is_grad_enabled():
        return None, *compute(ctx, upstream)[1]
    with torch.no_grad():
        marker, gradients = compute(ctx, upstream)
    marker = ctx.saved_tensors[0] if marker is None else marker
    return None, *(
        None if gradient is None else _NoSecondDerivative.apply(gradient, marker, *upstream)
        for gradient in gradients
    )


def _forward_stats(request: Request, wanted: Wanted, saved_bytes: int = 0) -> list[torch.Tensor]:
    request.cast_head()
    operation = "linear_logprobs" if request.linear else "logprobs"
    return request.call(operation, request.inputs, wanted, request.settings, None, saved_bytes)


def _backward_stats(ctx: Any, upstream: Gradients) -> tuple[torch.Tensor | None, Gradients]:
    request = ctx.request
    given = {
        f"grad_{name}": gradient
        for (name, _), gradient in zip(ctx.wanted, upstream)
        if gradient is not None and has_gradient(name)
    }
    if not given:
        return None, [None] * len(ctx.gradients_wanted)
    operation = "linear_logprobs_backward" if request.linear else "logprobs_backward"
    with request.gather_head():
        marker, inputs, state = _restore(ctx)
        return marker, request.differentiate(
            operation, inputs | given, (), ctx.gradients_wanted, *state
        )


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *_inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.wanted = wanted = wanted_stats(request.inputs, request.settings)
        ctx.gradients_wanted = request.gradients_wanted(before_factor=False)
        if request.differentiable == ["hidden"]:
            request.settings = request.settings | {"_frozen_head": True}
        results = _forward_stats(request, wanted, _calls.PLANNED if request.linear else 0)
        outputs, state = results[: len(wanted)], results[len(wanted) :]
        if wanted is not DEFAULT_STATS:
            ctx.mark_non_differentiable(
                *(output for (name, _), output in zip(wanted, outputs) if not has_gradient(name))
            )
        return *outputs, _save(ctx, request, *state)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return _backward(_backward_stats, ctx, upstream)


def token_stats(request: Request) -> Sequence[torch.Tensor]:
    """Those of `wanted_stats`: by default, the log-probs and the entropy."""
    wanted = wanted_stats(request.inputs, request.settings)
    if request.differentiable and (
        wanted is DEFAULT_STATS or any(has_gradient(name) for name, _ in wanted)
    ):
        return _apply(_TokenStats, request)
    return _forward_stats(request, wanted)


def _loss_operation(request: Request) -> str:
    return "linear_grpo_loss" if request.linear else "grpo_loss"


def _loss_outputs(request: Request) -> Wanted:
    return _LOSS + DEFAULT_STATS if request.settings.get("return_logprobs") else _LOSS


def _defers_gradient(request: Request) -> bool:
    """Whether the logits' gradient waits for its factor, at the price of a second read."""
    if request.linear:
        return False
    logits = request.inputs["logits"]
    if request.overwrites and (
        request.settings["inplace"] == "backward" or not logits.is_contiguous()
    ):
        return True
    # A traced graph could only scale a copy.
    return logits.dtype == torch.float16 or not request.eager


def _forward_loss_gradients(request: Request, wanted: Wanted, gradients: Wanted) -> list[Any]:
    # Otherwise the buffers wait for the backward, which knows the factor and may never come.
    now = bool(request.buffers and request.settings.get("accumulate_in_forward"))
    if now and torch._C._current_graph_task_id() != -1:
        raise RuntimeError(
            "accumulate_in_forward cannot be used under activation checkpointing, which runs a"
            " forward twice"
        )
    operation = _loss_operation(request)
    return request.differentiate(operation, request.inputs, wanted, gradients, into_buffers=now)


def _scale(
    request: Request, name: str, gradient: torch.Tensor | None, factor: torch.Tensor
) -> torch.Tensor | None:
    """What autograd gets of a gradient that the forward computed for a factor of 1."""
    if gradient is None:
        return None
    if request.buffers and name in request.buffers:
        require_storage(f"{name}_buffer", request.buffers[name])
        request.buffers[name].addcmul_(gradient, factor)
        return None
    if not request.eager:
        return (gradient.float() * factor).to(gradient.dtype)
    _calls.call("scale_gradient", {"gradient": gradient, "factor": factor}, (), {})
    return gradient


def _backward_loss(ctx: Any, upstream: Gradients) -> tuple[torch.Tensor | None, Gradients]:
    request, factor = ctx.request, upstream[0]
    if factor is None:
        return None, [None] * len(ctx.gradients_wanted)
    gradients, ctx.gradients = ctx.gradients, None
    if gradients is not None:
        if request.buffers and request.settings.get("accumulate_in_forward"):
            _device.require(
                factor == 1,
                RuntimeError,
                "accumulate_in_forward has added the gradient of the loss itself, but the loss was"
                " then scaled; pass the factor as loss_scale",
            )
        return None, [
            _scale(request, name, gradient, factor)
            for (name, _), gradient in zip(ctx.gradients_wanted, gradients)
        ]
    if ctx.overwritten:
        raise RuntimeError("inplace=True overwrote the logits, so there can be no second backward")
    with request.gather_head():
        marker, inputs, _ = _restore(ctx)
        scale = inputs.get("loss_scale", request.settings.get("loss_scale", 1))
        inputs["loss_scale"] = factor * (float(scale) if isinstance(scale, str) else scale)
        return marker, request.differentiate(
            _loss_operation(request), inputs, (), ctx.gradients_wanted
        )


class _Loss(torch.autograd.Function):
    """The forward computes the gradients, and the first backward only scales them."""

    @staticmethod
    def forward(ctx: Any, request: Request, *_inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gradients_wanted = request.gradients_wanted(before_factor=True)
        ctx.gradients, ctx.overwritten = None, False
        if _defers_gradient(request):
            outputs = _forward_loss(request)
        else:
            request.cast_head()
            wanted = _loss_outputs(request)
            outputs = _forward_loss_gradients(request, wanted, ctx.gradients_wanted)
            outputs, ctx.gradients = outputs[: len(wanted)], outputs[len(wanted) :]
            if request.overwrites:
                ctx.overwritten, request.inputs = True, {}
        request.constants = outputs[1:]
        return outputs[0], _save(ctx, request)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return _backward(_backward_loss, ctx, upstream)


def _forward_loss(request: Request) -> list[torch.Tensor]:
    request.cast_head()
    return request.call(
        _loss_operation(request), request.inputs, _loss_outputs(request), request.settings
    )


def loss(request: Request) -> Sequence[torch.Tensor]:
    """The loss and a vector of metrics; with `return_logprobs`, the log-probs and entropy too."""
    return _apply(_Loss, request) if request.differentiable else _forward_loss(request)


def group_advantages(request: Request) -> Sequence[torch.Tensor]:
    wanted = (("advantages", torch.float32),)
    return request.call("group_advantages", request.inputs, wanted, request.settings)
