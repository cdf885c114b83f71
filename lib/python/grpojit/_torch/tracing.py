"""The same calls under `torch.compile` and other modes, where tensors have no memory."""

import ctypes
import functools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from grpojit._keywords import OPTIONS
from grpojit._native import abi
from grpojit._native.settings import Settings
from grpojit._native.values import to_whole
from grpojit._torch import calls
from grpojit._torch.layout import Layout, Wanted, contiguous_strides, output_shape
from grpojit._torch.memory import Tensors, make_readable, require_storage
from grpojit._torch.shards import shard_in_group

LIBRARY = torch.library.Library("grpojit", "DEF")
# An operator's arguments for the settings: their names, and then their values by type. The lists
# are apart so that numbers stay symbolic, and can be exported.
SETTINGS_SCHEMA = (
    "str[]? names=None, str[]? texts=None, Scalar[]? numbers=None, SymInt[]? integers=None,"
    " Tensor[]? tensors=None"
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_tracing() -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())


def is_eager(tensors: Iterable[Tensor]) -> bool:
    """Whether the dispatcher would only pass these on, at several times a small call's cost."""
    if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator would double the time.
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return True


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """Waits for the device and raises. A graph cannot wait, so there the device asserts."""
    if torch.compiler.is_compiling() or (
        condition.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)


def encode(settings: Settings) -> list[Any]:
    """As the arguments of `SETTINGS_SCHEMA`. An empty list is None, since it would have no type."""
    groups: list[Settings] = [{}, {}, {}, {}]
    texts, numbers, integers, tensors = groups
    for name, value in settings.items():
        if isinstance(value, str):
            texts[name] = value
        elif isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, (int, torch.SymInt)):
            integers[name] = int(value) if isinstance(value, bool) else value
        else:
            numbers[name] = value
    names = [name for group in groups for name in group]
    return [names or None, *(list(group.values()) or None for group in groups)]


def decode(names: list[str] | None = None, *lists: list[Any] | None) -> Settings:
    return dict(zip(names or (), (value for each in lists for value in each or ()), strict=True))


def _run(
    operation: str,
    input_names: list[str],
    tensors: list[Tensor],
    wanted: list[str],
    dtypes: list[str],
    state: Tensor | None,
    saved_bytes: int,
    *encoded: Any,
) -> list[Tensor]:
    inputs, settings = dict(zip(input_names, tensors)), decode(*encoded)
    # Not while tracing: a compiler drops such copies, and picks strides of its own.
    make_readable(inputs)
    for name, value in settings.items():
        if isinstance(value, Tensor):
            require_storage(name, value)
            settings[name] = to_whole(name, value.item()) if name in OPTIONS else value.item()
    typed = tuple((name, getattr(torch, dtype)) for name, dtype in zip(wanted, dtypes))
    return calls.call(operation, inputs, typed, settings, state, saved_bytes)


def _run_fake(_operation: str, input_names: list[str], tensors: list[Tensor], *rest: Any) -> Any:
    wanted, dtypes, _state, saved_bytes, *encoded = rest
    inputs, settings = dict(zip(input_names, tensors)), decode(*encoded)
    outputs = [
        tensors[0].new_empty(output_shape(name, inputs, settings), dtype=getattr(torch, dtype))
        for name, dtype in zip(wanted, dtypes)
    ]
    if saved_bytes:
        outputs.append(tensors[0].new_empty(saved_bytes + abi.BUFFER_ALIGNMENT, dtype=torch.uint8))
    return outputs


def _refuse_create_graph(upstream: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "grpojit's operations have no second derivative, so a compiled one refuses create_graph"
        )
    return upstream.clone()


def define(name: str, schema: str, real: Any, fake: Any, *tags: Any) -> None:
    LIBRARY.define(name + schema, tags=[torch.Tag.needs_fixed_stride_order, *filter(None, tags)])
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"grpojit::{name}", fake, lib=LIBRARY)


# A backward changes the bytes of `state`, but no result depends on whether one has.
_CALL = (
    "(str operation, str[] input_names, Tensor[] inputs, str[] wanted, str[] dtypes, Tensor? state,"
    f" SymInt saved_bytes, {SETTINGS_SCHEMA}) -> Tensor[]"
)
define("_call", _CALL, _run, _run_fake)
# The host reads its numbers at each call, so Inductor must keep it out of its CUDA graphs. Before
# PyTorch had this tag, it made none of a graph with a CPU tensor.
OUTSIDE_CUDA_GRAPHS = getattr(torch.Tag, "cudagraph_unsafe", None)
define("_call_with_varying_numbers", _CALL, _run, _run_fake, OUTSIDE_CUDA_GRAPHS)
# PyTorch takes a compiled function's gradient for a constant unless its backward reads an input.
define("_first_order", "(Tensor upstream) -> Tensor", _refuse_create_graph, torch.empty_like)


def _varies(value: object) -> bool:
    return isinstance(value, (Tensor, torch.SymInt))


def place_numbers(settings: Settings, device: torch.device) -> Settings:
    """Under Inductor's CUDA graphs they go through the GPU, so that reading them waits for it.

    Inductor moves a CPU scalar to the GPU only if no custom operator takes it. If one does, the
    caller's own kernels on that number, as for `1 - x`, are recorded with a CPU argument, and fail.
    """
    if not any(isinstance(value, Tensor) for value in settings.values()):
        return settings
    from torch._inductor import config  # Here, since it takes seconds.

    if not config.triton.cudagraphs:
        return settings
    return {
        name: value.to(device) if isinstance(value, Tensor) else value
        for name, value in settings.items()
    }


def _example_of(tensor: Tensor) -> SimpleNamespace:
    """With the sizes that the graph is being traced for, which this does not fix in the graph."""
    shape = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    stride = functools.partial(contiguous_strides, shape)
    return SimpleNamespace(shape=shape, stride=stride, dtype=tensor.dtype, device=tensor.device)


def _saved_state_bytes(operation: str, inputs: Tensors, wanted: Wanted, settings: Settings) -> Any:
    """A size that is symbolic in the number of tokens, for as many as take the same route."""
    # `int` fixes a symbolic value in the graph, and so does a comparison with its outcome.
    _vocab, width = map(int, inputs["weight"].shape)
    example = {
        name: (int(value) if name in calls.PLANNED_NUMBERS else 1) if _varies(value) else value
        for name, value in settings.items()
        if name not in ("max_seqlen", "jsd_beta")
    }
    shard = shard_in_group(settings["process_group"]) if "process_group" in settings else None
    examples = {name: _example_of(tensor) for name, tensor in inputs.items()}
    layout = Layout(operation, examples, wanted, example, shard)
    saved, bound = abi.SavedState(), abi.new(abi.SavedBound)
    layout.args.saved = ctypes.addressof(saved)
    structs = [ctypes.byref(each) for each in (layout.args, layout.options, bound)]
    layout.lifting_default_limit(
        lambda: abi.saved_state_bound(layout.runtime, layout.operation, *structs)
    )
    tokens = inputs["hidden"].numel() // width
    if not bound.min_tokens <= tokens <= bound.max_tokens:
        raise RuntimeError(f"the library's bound on the saved state is not for {tokens} tokens")
    return bound.fixed_bytes + bound.bytes_per_token * tokens


def call(
    operation: str,
    inputs: Tensors,
    wanted: Wanted,
    settings: Settings,
    state: Tensor | None = None,
    saved_bytes: int = 0,
) -> list[Tensor]:
    """Like `calls.call`, through the dispatcher."""
    varies = any(map(_varies, settings.values()))
    operator = torch.ops.grpojit._call_with_varying_numbers if varies else torch.ops.grpojit._call
    outputs: list[Tensor] = operator(
        operation,
        list(inputs),
        [tensor.detach() for tensor in inputs.values()],
        [name for name, _ in wanted],
        [str(dtype).removeprefix("torch.") for _, dtype in wanted],
        state,
        _saved_state_bytes(operation, inputs, wanted, settings) if saved_bytes else 0,
        *encode(settings),
    )
    return outputs
