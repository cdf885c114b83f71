"""A public function's way to the library: straight there, or through `torch.ops.grpojit`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from grpojit._native.schema import TENSORS
from grpojit._native.settings import LibrarySettings, Settings, call_options
from grpojit._torch import distributed, tracing
from grpojit._torch.arguments import Interface
from grpojit._torch.layout import Wanted
from grpojit._torch.memory import Tensors
from grpojit._torch.request import Request, check_fp32_output

DIFFERENTIABLE_OUTPUTS = {"loss", *(name for name in TENSORS if f"grad_{name}" in TENSORS)}
# The keywords with side effects, which no operator's arguments can express.
_OUTSIDE_GRAPHS = (
    "gather_head",
    "grad_weight_buffer",
    "grad_bias_buffer",
    "gradient_work",
    "_caller",
)


def by_name(outputs: Sequence[Tensor], wanted: Wanted) -> Tensors:
    return {name: output for output, (name, _) in zip(outputs, wanted)}


class Operation(Interface):
    """`wanted` gives a call's outputs, and the autograd `function` their gradients, if any."""

    def __init__(
        self,
        name: str,
        operation: str,
        keywords: Any,
        wanted: Callable[[Tensors, Settings], Wanted],
        function: Any = None,
    ) -> None:
        super().__init__(name, operation, keywords)
        self._wanted, self._function = wanted, function
        tensors = [f"Tensor {each}" for each in self.required]
        tensors += [f"Tensor? {each}=None" for each in self.optional]
        schema = f"{name}({', '.join(tensors)}, {tracing.SETTINGS_SCHEMA}) -> Tensor[]"
        tracing.LIBRARY.define(schema)
        # Tracing sees through it, to the calls of its forward and backward.
        tracing.LIBRARY.impl(name, self._dispatched, "CompositeImplicitAutograd")

    def check(self, keywords: Mapping[str, Any]) -> Settings:
        """For keywords that are given long before their first call. Returns the plain ones."""
        settings = self.sort(dict.fromkeys(self.required, torch.zeros(1)), keywords)
        LibrarySettings(settings)
        call_options(settings)
        if "gradient_work" in settings:
            check_fp32_output("gradient_work", settings["gradient_work"], [2])
        return settings

    def run(self, inputs: Tensors, keywords: Mapping[str, Any]) -> tuple[Sequence[Tensor], Wanted]:
        """The outputs, and what each is."""
        settings = self.sort(inputs, keywords)
        if "data_parallel_group" in settings:
            distributed.count_across(inputs, settings)
        wanted = self._wanted(inputs, settings)
        for name in settings:
            if name in _OUTSIDE_GRAPHS:
                outputs = self._run_outside_graphs(inputs, settings, wanted)
                break
        else:
            if "process_group" in settings:
                distributed.place_shard(inputs, settings)
            if tracing.is_eager(inputs.values()):
                outputs = self._apply(Request(self, inputs, settings, wanted, True))
            else:
                tensors = [inputs.get(name) for name in self.required + self.optional]
                outputs = getattr(torch.ops.grpojit, self.name)(*tensors, *tracing.encode(settings))
        return outputs, wanted

    def _dispatched(self, *arguments: Any) -> list[Tensor]:
        names = self.required + self.optional
        inputs = {name: tensor for name, tensor in zip(names, arguments) if tensor is not None}
        settings = self.sort(inputs, tracing.decode(*arguments[len(names) :]))
        wanted, eager = self._wanted(inputs, settings), tracing.is_eager(inputs.values())
        return list(self._apply(Request(self, inputs, settings, wanted, eager)))

    @torch._disable_dynamo
    def _run_outside_graphs(self, inputs: Tensors, settings: Settings, wanted: Wanted) -> Any:
        gather_head = settings.pop("gather_head", contextlib.nullcontext)
        if not callable(gather_head):
            raise TypeError("gather_head must be a function that returns a context manager")
        with gather_head():
            if "process_group" in settings:
                distributed.place_shard(inputs, settings)
            request = Request(self, inputs, settings, wanted, tracing.is_eager(inputs.values()))
            request.gather_head = gather_head
            request.call = request.settings.pop("_caller", request.call)
            request.take_callers_outputs()
            return self._apply(request)

    def _apply(self, request: Request) -> Sequence[Tensor]:
        for name, _ in request.wanted if request.differentiable and self._function else ():
            if name in DIFFERENTIABLE_OUTPUTS:
                break
        else:
            return request.forward()
        function = self._function
        # `Function.apply` only serves functorch before it calls its base, at a tenth of a call.
        if not torch._C._are_functorch_transforms_active():
            function = super(torch.autograd.Function, function)
        leaves = map(request.inputs.__getitem__, request.differentiable)
        *outputs, _marker = function.apply(request, *leaves)
        constants, request.constants = request.constants, ()
        return [*outputs, *constants]
