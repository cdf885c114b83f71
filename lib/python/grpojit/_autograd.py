"""The forward and backward of each operation, for eager and traced tensors alike."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from grpojit import _calls, _tracing
from grpojit._abi import Operation
from grpojit._layout import Tensors, Wanted
from grpojit._settings import Options

_PER_TOKEN: Wanted = (("logprobs", torch.float32), ("entropy", torch.float32))
_LOSS: Wanted = (("loss", torch.float32), ("metrics", torch.float32))
_HEAD = ("hidden", "weight", "bias")


class Request:
    """One call's inputs and options, and the way that it reaches the library."""

    def __init__(self, inputs: Tensors, options: Options, eager: bool) -> None:
        self.inputs = inputs
        self.options = options
        self.settings = dict(options)
        self.eager = eager
        self.call = _calls.call if eager else _tracing.call
        self.linear = "hidden" in inputs
        dtype_name = self.settings.get("compute_dtype")
        self.compute_dtype = dtype_name and getattr(torch, dtype_name)
        self.differentiable: list[str] = []
        if torch.is_grad_enabled() and "rewards" not in inputs:
            for name in _HEAD if self.linear else ("logits",):
                if name in inputs and inputs[name].requires_grad:
                    self.differentiable.append(name)

    def cast_head(self) -> None:
        """Under autocast, and outside autograd, so that fp32 weights get unrounded gradients."""
        if self.compute_dtype is not None:
            for name in ("hidden", "weight"):
                self.inputs[name] = self.inputs[name].to(self.compute_dtype)

    def gradients_wanted(self, *, before_factor: bool) -> Wanted:
        """Call it before `cast_head`. fp16 is rounded only once the upstream factor is known."""
        wanted = []
        for name in self.differentiable:
            dtype = self.inputs[name].dtype
            is_cast = name != "bias" and self.compute_dtype not in (None, dtype)
            widens = self.linear and (is_cast or (before_factor and dtype == torch.float16))
            wanted.append((f"grad_{name}", torch.float32 if widens else dtype))
        return tuple(wanted)

    def save(self, ctx: Any, *more: torch.Tensor) -> None:
        """Only autograd keeps the tensors, so that its hooks and version checks apply."""
        ctx.request, ctx.names = self, list(self.inputs)
        ctx.save_for_backward(*self.inputs.values(), *more)
        self.inputs = {}

    def overwrites(self) -> bool:
        return self.eager and bool(self.settings.get("inplace"))

    def differentiate(
        self,
        operation: int,
        inputs: Tensors,
        wanted: Wanted,
        gradients: Wanted,
        state: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """Returns the wanted outputs, and then the gradients."""
        if not self.overwrites():
            return self.call(operation, inputs, wanted + gradients, self.options, state)
        gradient = inputs["logits"].detach()
        outputs = self.call(operation, inputs | {"grad_logits": gradient}, wanted, self.options)
        torch.autograd.graph.increment_version(gradient)
        return [*outputs, gradient]


def _restore(ctx: Any) -> tuple[Tensors, list[torch.Tensor]]:
    saved = ctx.saved_tensors
    return dict(zip(ctx.names, saved, strict=False)), list(saved[len(ctx.names) :])


def _forward_logprobs(request: Request, saved_bytes: int = 0) -> list[torch.Tensor]:
    request.cast_head()
    operation = Operation.LINEAR_LOGPROBS if request.linear else Operation.LOGPROBS
    return request.call(operation, request.inputs, _PER_TOKEN, request.options, None, saved_bytes)


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, request: Request, *_differentiable: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.wanted = request.gradients_wanted(before_factor=False)
        logprobs, entropy, *state = _forward_logprobs(
            request, _calls.PLANNED if request.linear else 0
        )
        request.save(ctx, *state)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        request = ctx.request
        inputs, state = _restore(ctx)
        given = zip(["grad_logprobs", "grad_entropy"], upstream, strict=True)
        gradients = {name: gradient for name, gradient in given if gradient is not None}
        if not gradients:
            return (None,) * (1 + len(ctx.wanted))
        operation = (
            Operation.LINEAR_LOGPROBS_BACKWARD if request.linear else Operation.LOGPROBS_BACKWARD
        )
        return None, *request.differentiate(operation, inputs | gradients, (), ctx.wanted, *state)


def logprobs(request: Request) -> tuple[torch.Tensor, ...]:
    if not request.differentiable:
        return tuple(_forward_logprobs(request))
    return tuple(
        _Logprobs.apply(request, *[request.inputs[name] for name in request.differentiable])
    )


def _loss_operation(request: Request) -> int:
    return Operation.LINEAR_GRPO_LOSS if request.linear else Operation.GRPO_LOSS


def _loss_outputs(request: Request) -> Wanted:
    return _LOSS + _PER_TOKEN if request.settings.get("return_logprobs") else _LOSS


def _defers_gradient(request: Request) -> bool:
    """Whether the logits' gradient waits for its factor, at the price of a second read."""
    if request.linear:
        return False
    logits = request.inputs["logits"]
    if request.overwrites() and (
        request.settings["inplace"] == "backward" or not logits.is_contiguous()
    ):
        return True
    # A traced graph could only scale a copy.
    return logits.dtype == torch.float16 or not request.eager


def _scale(gradient: torch.Tensor, factor: torch.Tensor, eager: bool) -> torch.Tensor:
    if not eager:
        return (gradient.float() * factor).to(gradient.dtype)
    _calls.call(Operation.SCALE_GRADIENT, {"gradient": gradient, "factor": factor}, (), ())
    return gradient


class _Loss(torch.autograd.Function):
    """The forward computes the gradients, and the first backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, request: Request, *_differentiable: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.wanted = request.gradients_wanted(before_factor=True)
        request.cast_head()
        operation, wanted = _loss_operation(request), _loss_outputs(request)
        ctx.gradients = None
        ctx.overwritten = False
        if _defers_gradient(request):
            outputs = request.call(operation, request.inputs, wanted, request.options)
        else:
            outputs = request.differentiate(operation, request.inputs, wanted, ctx.wanted)
            outputs, ctx.gradients = outputs[: len(wanted)], outputs[len(wanted) :]
            ctx.overwritten = request.overwrites()
        if ctx.overwritten:
            request.inputs = {}
        request.save(ctx)
        ctx.mark_non_differentiable(*outputs[1:])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, factor: torch.Tensor | None, *_: None
    ) -> tuple[torch.Tensor | None, ...]:
        request = ctx.request
        if factor is None:
            return (None,) * (1 + len(ctx.wanted))
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is not None:
            return None, *(_scale(gradient, factor, request.eager) for gradient in gradients)
        if ctx.overwritten:
            raise RuntimeError(
                "inplace=True overwrote the logits, so there can be no second backward"
            )
        inputs = _restore(ctx)[0]
        scale = inputs.get("loss_scale", float(request.settings.get("loss_scale", 1)))
        inputs["loss_scale"] = factor * scale
        return None, *request.differentiate(_loss_operation(request), inputs, (), ctx.wanted)


def loss(request: Request) -> tuple[torch.Tensor, ...]:
    """The loss and a vector of metrics; with `return_logprobs`, the log-probs and entropy too."""
    if request.differentiable:
        return tuple(
            _Loss.apply(request, *[request.inputs[name] for name in request.differentiable])
        )
    request.cast_head()
    return tuple(
        request.call(
            _loss_operation(request), request.inputs, _loss_outputs(request), request.options
        )
    )


def group_advantages(request: Request) -> tuple[torch.Tensor, ...]:
    wanted = (("advantages", torch.float32),)
    return tuple(request.call(Operation.GROUP_ADVANTAGES, request.inputs, wanted, request.options))
