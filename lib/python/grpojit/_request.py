"""One call on its way through autograd: what it reads, and where its gradients go."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from grpojit import _calls, _tracing
from grpojit._layout import Tensors, Wanted
from grpojit._memory import make_rows_dense, require_storage
from grpojit._settings import Settings

_HEAD = ("hidden", "weight", "bias")


class Request:
    """A call's inputs and settings, and the way that it reaches the library."""

    # Gives the context in which the head is whole.
    gather_head: Callable[[], Any] = contextlib.nullcontext
    # The caller's fp32 tensors that take `grad_weight` or `grad_bias`, in place of autograd.
    buffers: Tensors | None = None
    # The caller's tensor that is told how much of the gradient GEMMs was done.
    gradient_work: torch.Tensor | None = None
    # A forward leaves here its outputs that have no gradient, which spares autograd their upkeep.
    constants: Sequence[torch.Tensor] = ()

    def __init__(self, inputs: Tensors, settings: Settings, eager: bool) -> None:
        self.inputs = inputs
        self.settings = settings
        self.eager = eager
        self.call = _calls.call if eager else _tracing.call
        self.linear = "hidden" in inputs
        self.overwrites = eager and bool(settings.get("inplace"))
        if eager:
            make_rows_dense(inputs)
        else:
            self.settings = _tracing.place_numbers(settings, next(iter(inputs.values())).device)
        if forward_ad._current_level >= 0:
            self._refuse_tangents()
        self.differentiable: list[str] = []
        if torch.is_grad_enabled():
            for name in _HEAD if self.linear else ("logits",):
                if name in inputs and inputs[name].requires_grad:
                    self.differentiable.append(name)

    def _refuse_tangents(self) -> None:
        for name in self.inputs.keys() & {"logits", *_HEAD}:
            if forward_ad.unpack_dual(self.inputs[name]).tangent is not None:
                raise RuntimeError(f"{name} is a dual tensor, and grpojit has no forward-mode AD")

    def _check_fp32_output(self, keyword: str, given: object, shape: Sequence[int]) -> torch.Tensor:
        """For a tensor of the caller's that a backward writes, when an error would come late."""
        if not isinstance(given, torch.Tensor):
            raise TypeError(f"{keyword} is a {type(given).__name__}; wanted a tensor")
        if not self.eager:
            raise TypeError(f"{keyword} needs plain tensors, and no tracing or dispatch mode")
        got = given.dtype, list(given.shape), str(given.device)
        wanted = torch.float32, list(shape), str(self.inputs["weight"].device)
        if got != wanted:
            raise ValueError(f"{keyword} has the dtype, shape and device {got}; wanted {wanted}")
        return given

    def take_gradient_work(self, work: object) -> None:
        self.gradient_work = self._check_fp32_output("gradient_work", work, [2])

    def take_buffer(self, name: str, buffer: object) -> None:
        """Sends the gradient of `name`, the weight or the bias, to `buffer`."""
        keyword, source = f"grad_{name}_buffer", self.inputs.get(name)
        if source is None:
            raise ValueError(f"{keyword} is given, but there is no {name}")
        buffer = self._check_fp32_output(keyword, buffer, source.shape)
        if torch.is_grad_enabled() and name not in self.differentiable:
            raise ValueError(f"{keyword} is given, but {name} does not require a gradient")
        self.buffers = (self.buffers or {}) | {f"grad_{name}": buffer}

    def cast_head(self) -> None:
        """Under autocast, and outside autograd, so that fp32 weights get unrounded gradients."""
        if "compute_dtype" not in self.settings:
            return
        for name in ("hidden", "weight"):
            if self.eager:
                require_storage(name, self.inputs[name])
            self.inputs[name] = self.inputs[name].to(getattr(torch, self.settings["compute_dtype"]))

    def gradients_wanted(self, *, before_factor: bool) -> Wanted:
        """Call it before `cast_head`. fp16 is rounded only once the upstream factor is known."""
        cast = self.settings.get("compute_dtype")
        wanted = []
        for name in self.differentiable:
            gradient, dtype = f"grad_{name}", self.inputs[name].dtype
            if self.linear and (
                (cast and name != "bias" and getattr(torch, cast) != dtype)
                or (before_factor and dtype == torch.float16)
                or (self.buffers and gradient in self.buffers)
            ):
                dtype = torch.float32
            wanted.append((gradient, dtype))
        return tuple(wanted)

    def differentiate(
        self,
        operation: str,
        inputs: Tensors,
        wanted: Wanted,
        gradients: Wanted,
        state: torch.Tensor | None = None,
        *,
        into_buffers: bool = True,
    ) -> list[Any]:
        """The wanted outputs, and then the gradients: None for one that went to its buffer."""
        if self.gradient_work is not None:
            inputs = inputs | {"gradient_work": self.gradient_work}
            torch.autograd.graph.increment_version(self.gradient_work)
        if self.buffers and into_buffers:
            return self._accumulate(self.buffers, operation, inputs, wanted, gradients, state)
        if not self.overwrites:
            return self.call(operation, inputs, wanted + gradients, self.settings, state)
        gradient = inputs["logits"].detach()
        outputs = self.call(operation, inputs | {"grad_logits": gradient}, wanted, self.settings)
        torch.autograd.graph.increment_version(gradient)
        return [*outputs, gradient]

    def _accumulate(
        self,
        buffers: Tensors,
        operation: str,
        inputs: Tensors,
        wanted: Wanted,
        gradients: Wanted,
        state: torch.Tensor | None,
    ) -> list[torch.Tensor | None]:
        # The library adds to both of the head's gradients or to neither, so one without a buffer
        # starts from zeros.
        sums = {}
        for name, dtype in gradients:
            source = inputs[name.removeprefix("grad_")]
            if name == "grad_hidden":
                wanted += ((name, dtype),)
            elif name in buffers:
                sums[name] = buffers[name]
            else:
                sums[name] = source.new_zeros(source.shape, dtype=torch.float32)
        settings = self.settings | {"_accumulate": True}
        outputs = self.call(operation, inputs | sums, wanted, settings, state)
        for buffer in buffers.values():
            torch.autograd.graph.increment_version(buffer)
        return [*outputs, *(None if name in buffers else total for name, total in sums.items())]
