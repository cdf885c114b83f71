"""One call on its way through autograd: what it reads, and where its gradients go."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from grpojit._native.settings import Settings
from grpojit._torch import calls, tracing
from grpojit._torch.arguments import Interface
from grpojit._torch.layout import Wanted
from grpojit._torch.memory import Tensors, make_readable, require_storage

# As in PyTorch, autocast leaves float64 and integers alone.
_AUTOCAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_fp32_output(keyword: str, given: object, shape: Sequence[int]) -> Tensor:
    """For a tensor of the caller's that a backward writes, when an error would come late."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{keyword} is a {type(given).__name__}; wanted a tensor")
    got, wanted = (given.dtype, list(given.shape)), (torch.float32, list(shape))
    if got != wanted:
        raise ValueError(f"{keyword} has the dtype and shape {got}; wanted {wanted}")
    if given.layout is not torch.strided or given.is_neg():
        raise ValueError(f"{keyword} is sparse or a negated view, and cannot be written in place")
    return given


class Request:
    """A call's inputs, settings and outputs, and the way that it reaches the library."""

    # Gives the context in which the head is whole.
    gather_head: Callable[[], Any] = contextlib.nullcontext
    # The caller's fp32 tensors that take `grad_weight` or `grad_bias`, in place of autograd.
    buffers: Tensors | None = None
    # The caller's tensor that is told how much of the gradient GEMMs was done.
    gradient_work: Tensor | None = None
    # Under autocast, the dtype of the head's GEMMs.
    compute_dtype: torch.dtype | None = None
    # A forward leaves here its outputs that have no gradient, which spares autograd their upkeep.
    constants: Sequence[Tensor] = ()

    def __init__(
        self, interface: Interface, inputs: Tensors, settings: Settings, wanted: Wanted, eager: bool
    ) -> None:
        self.operation = interface.operation
        self.inputs, self.settings, self.wanted, self.eager = inputs, settings, wanted, eager
        self.call: Callable[..., list[Tensor]] = calls.call if eager else tracing.call
        self.linear = "hidden" in inputs
        self.overwrites = eager and bool(settings.get("inplace"))
        if eager:
            make_readable(inputs)
        else:
            self.settings = tracing.place_numbers(settings, next(iter(inputs.values())).device)
        if self.linear:
            kind = "cuda" if inputs["hidden"].is_cuda else "cpu"
            if torch.is_autocast_enabled(kind):
                self.compute_dtype = torch.get_autocast_dtype(kind)
        if forward_ad._current_level >= 0:
            self._refuse_tangents(interface.differentiable)
        self.differentiable: list[str] = []
        if torch.is_grad_enabled():
            for name in interface.differentiable:
                if name in inputs and inputs[name].requires_grad:
                    self.differentiable.append(name)

    def _refuse_tangents(self, names: list[str]) -> None:
        for name in self.inputs.keys() & names:
            if forward_ad.unpack_dual(self.inputs[name]).tangent is not None:
                raise RuntimeError(f"{name} is a dual tensor, and grpojit has no forward-mode AD")

    def _take_output(self, keyword: str, shape: Sequence[int]) -> Tensor:
        given = check_fp32_output(keyword, self.settings.pop(keyword), shape)
        if not self.eager:
            raise TypeError(f"{keyword} needs plain tensors, and no tracing or dispatch mode")
        if given.device != (device := self.inputs["weight"].device):
            raise ValueError(f"{keyword} is on {given.device}, but weight on {device}")
        return given

    def take_callers_outputs(self) -> None:
        """Moves the tensors that the gradients go to out of the settings."""
        if "gradient_work" in self.settings:
            self.gradient_work = self._take_output("gradient_work", [2])
        for name in ("weight", "bias"):
            if (keyword := f"grad_{name}_buffer") not in self.settings:
                continue
            if name not in self.inputs:
                raise ValueError(f"{keyword} is given, but there is no {name}")
            buffer = self._take_output(keyword, self.inputs[name].shape)
            if torch.is_grad_enabled() and name not in self.differentiable:
                raise ValueError(f"{keyword} is given, but {name} does not require a gradient")
            self.buffers = (self.buffers or {}) | {f"grad_{name}": buffer}

    def cast_head(self) -> None:
        """Under autocast, and outside autograd, so that fp32 weights get unrounded gradients."""
        for name in ("hidden", "weight", "teacher_hidden", "teacher_weight"):
            if name not in self.inputs:
                continue
            if self.eager:
                require_storage(name, self.inputs[name])
            if self.inputs[name].dtype in _AUTOCAST_DTYPES:
                self.inputs[name] = self.inputs[name].to(self.compute_dtype)

    def forward(self, saved_bytes: int = 0) -> list[Tensor]:
        """The outputs with no gradients, and after them the saved state if there is one."""
        if self.compute_dtype:
            self.cast_head()
        return self.call(self.operation, self.inputs, self.wanted, self.settings, None, saved_bytes)

    def gradients_wanted(self, *, before_factor: bool) -> Wanted:
        """Call it before `cast_head`. fp16 is rounded only once the upstream factor is known."""
        wanted = []
        for name in self.differentiable:
            gradient, dtype = f"grad_{name}", self.inputs[name].dtype
            if self.linear and (
                (name != "bias" and self.compute_dtype not in (None, dtype))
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
        buffers: Tensors | None,
        state: Tensor | None = None,
    ) -> list[Any]:
        """The wanted outputs, and then the gradients: None for one that went to its buffer."""
        if self.gradient_work is not None:
            inputs = inputs | {"gradient_work": self.gradient_work}
            torch.autograd.graph.increment_version(self.gradient_work)
        if self.overwrites:
            gradient = inputs["logits"].detach()
            outputs = self.call(
                operation, inputs | {"grad_logits": gradient}, wanted, self.settings
            )
            torch.autograd.graph.increment_version(gradient)
            return [*outputs, gradient]
        if not buffers:
            return self.call(operation, inputs, wanted + gradients, self.settings, state)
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
