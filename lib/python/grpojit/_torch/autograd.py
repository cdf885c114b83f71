"""What the operations' autograd functions share, for eager and traced tensors alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from grpojit._torch.memory import Tensors, empty_on_cpu, with_values_in_memory
from grpojit._torch.request import Request

Gradients = Sequence[Tensor | None]
# From a context and the upstream gradients to the inputs' gradients. Before those it returns the
# marker, if it has unpacked the saved tensors, since checkpointing allows that only once.
Backward = Callable[[Any, Gradients], tuple[Tensor | None, Gradients]]


def save(ctx: Any, request: Request, *more: Tensor) -> Tensor:
    """Only autograd keeps the tensors, so that its hooks and version checks apply.

    Returns the marker: an empty last output, by which a backward finds its own place in the graph.
    """
    marker = empty_on_cpu((0,), (1,), torch.float32) if request.eager else torch.empty(0)
    tensors = [marker]
    for tensor in request.inputs.values():
        # Autograd refuses what was made under `inference_mode`, as it has no version to check.
        tensors.append(tensor.clone() if tensor.is_inference() else tensor)
    ctx.request, ctx.names = request, list(request.inputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *more)
    request.inputs = {}
    return marker


def restore(ctx: Any) -> tuple[Tensor, Tensors, list[Tensor]]:
    marker, *saved = ctx.saved_tensors
    return marker, dict(zip(ctx.names, saved)), saved[len(ctx.names) :]


def _adds_to_grad(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        # PyTorch's answer for a leaf whose gradient `autograd.grad` returns.
        return False


def buffers_in_use(ctx: Any) -> Tensors | None:
    """A buffer stands for a `.grad`, so this backward adds to it only if it would add to that."""
    if not ctx.request.buffers:
        return None
    nodes = {name: node for (name, _), (node, _) in zip(ctx.gradients_wanted, ctx.next_functions)}
    return {name: each for name, each in ctx.request.buffers.items() if _adds_to_grad(nodes[name])}


def run_backward(ctx: Any, upstream: Tensors) -> tuple[Tensor, Gradients]:
    """Calls the library's backward of the saved request, with these `grad_` inputs."""
    request = ctx.request
    operation, buffers = f"{request.operation}_backward", buffers_in_use(ctx)
    with request.gather_head():
        marker, inputs, state = restore(ctx)
        return marker, request.differentiate(
            operation, inputs | upstream, (), ctx.gradients_wanted, buffers, *state
        )


class _NoSecondDerivative(torch.autograd.Function):
    """Passes a gradient on, and raises if that is differentiated with respect to `sources`."""

    @staticmethod
    def forward(_ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_ctx: Any, _upstream: Tensor) -> None:
        raise RuntimeError("grpojit's operations have no second derivative")


def first_order(compute: Backward) -> Callable[..., Gradients]:
    """Makes a function's `backward`, whose results refuse to be differentiated."""

    def backward(ctx: Any, *given: Tensor | None) -> Gradients:
        prepare = with_values_in_memory if ctx.request.eager else torch.ops.grpojit._first_order
        upstream = (None if each is None else prepare(each) for each in given)
        if not torch.is_grad_enabled():
            return None, *compute(ctx, list(upstream))[1]
        with torch.no_grad():
            marker, gradients = compute(ctx, list(upstream))
        # Under `create_graph` they must depend on the inputs, or they would pass for constants.
        marker = ctx.saved_tensors[0] if marker is None else marker
        return None, *(
            None if gradient is None else _NoSecondDerivative.apply(gradient, marker, *given)
            for gradient in gradients
        )

    return backward
