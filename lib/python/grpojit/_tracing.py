"""The same calls under `torch.compile` and other modes, where tensors have no memory."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from grpojit import _abi, _calls
from grpojit._layout import Layout, Tensors, TensorType, Wanted, contiguous_strides, output_shape
from grpojit._memory import make_rows_dense, require_storage
from grpojit._schema import OPERATIONS
from grpojit._settings import Settings

LIBRARY = torch.library.Library("grpojit", "DEF")

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SEPARATOR = "\x1f"
_IN_TENSOR = "@"
_OPERATION_NAMES = {entry["value"]: name for name, entry in OPERATIONS.items()}


def is_tracing() -> bool:
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())


def is_eager(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the dispatcher would only pass these on, at several times a small call's cost."""
    if is_tracing():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator would double the time.
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return True


def encode(settings: Settings) -> tuple[str, list[Any], list[torch.Tensor] | None]:
    """As an operator's arguments: the names, the numbers, and the numbers that tensors hold.

    A name is `name=text`, or `name` for the next number, or `@name` for the next tensor.
    """
    names, numbers, tensors = [], [], []
    for name, value in settings.items():
        if isinstance(value, str):
            names.append(f"{name}={value}")
        elif isinstance(value, torch.Tensor):
            names.append(_IN_TENSOR + name)
            tensors.append(value)
        else:
            names.append(name)
            numbers.append(float(value) if isinstance(value, bool) else value)
    return _SEPARATOR.join(names), numbers, tensors or None


def decode(names: str, numbers: Sequence[Any], tensors: Sequence[torch.Tensor] | None) -> Settings:
    next_number, next_tensor = iter(numbers).__next__, iter(tensors or ()).__next__
    settings: Settings = {}
    for item in filter(None, names.split(_SEPARATOR)):
        name, has_text, text = item.partition("=")
        if name.startswith(_IN_TENSOR):
            settings[name.removeprefix(_IN_TENSOR)] = next_tensor()
        else:
            settings[name] = text if has_text else next_number()
    return settings


def _decode_wanted(text: str) -> Wanted:
    pairs = [item.split(":") for item in text.split()]
    return tuple((name, getattr(torch, dtype)) for name, dtype in pairs)


def _run(
    operation: int,
    names: str,
    inputs: list[torch.Tensor],
    wanted: str,
    setting_names: str,
    numbers: list[float],
    state: torch.Tensor | None,
    saved_bytes: int,
    number_tensors: list[torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    named = dict(zip(names.split(), inputs, strict=True))
    # Not while tracing: a compiler drops such copies, and picks strides of its own.
    make_rows_dense(named)
    settings = decode(setting_names, numbers, number_tensors)
    for name, value in settings.items():
        if isinstance(value, torch.Tensor):
            require_storage(name, value)
            settings[name] = value.item()
    return _calls.call(
        _OPERATION_NAMES[operation], named, _decode_wanted(wanted), settings, state, saved_bytes
    )


def _run_fake(
    _operation: int,
    names: str,
    inputs: list[torch.Tensor],
    wanted: str,
    setting_names: str,
    numbers: list[float],
    _state: torch.Tensor | None,
    saved_bytes: int,
    number_tensors: list[torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    named = dict(zip(names.split(), inputs, strict=True))
    settings = decode(setting_names, numbers, number_tensors)
    outputs = [
        inputs[0].new_empty(output_shape(name, named, settings), dtype=dtype)
        for name, dtype in _decode_wanted(wanted)
    ]
    if saved_bytes:
        outputs.append(inputs[0].new_empty(saved_bytes + _abi.BUFFER_ALIGNMENT, dtype=torch.uint8))
    return outputs


def _define_call(name: str, *tags: Any) -> None:
    # A backward changes the bytes of `state`, but no result depends on whether one has.
    LIBRARY.define(
        f"{name}(int operation, str names, Tensor[] inputs, str wanted, str settings,"
        " Scalar[] numbers, Tensor? state, SymInt saved_bytes, Tensor[]? number_tensors=None)"
        " -> Tensor[]",
        tags=[torch.Tag.needs_fixed_stride_order, *filter(None, tags)],
    )
    LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"grpojit::{name}", _run_fake, lib=LIBRARY)


_define_call("_call")
# The host reads its numbers at each call, so Inductor must keep it out of its CUDA graphs. A
# PyTorch that lacks this tag makes none of a graph with a CPU tensor.
_define_call("_call_with_varying_numbers", getattr(torch.Tag, "cudagraph_unsafe", None))


def _varies(value: object) -> bool:
    return isinstance(value, (torch.Tensor, torch.SymInt))


def _example_of(tensor: torch.Tensor) -> TensorType:
    """With the sizes that the graph is being traced for, which this does not fix in the graph."""
    shape = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    return TensorType(shape, contiguous_strides(shape), tensor.dtype, tensor.device)


def _saved_state_bytes(operation: str, inputs: Tensors, wanted: Wanted, settings: Settings) -> Any:
    """A size that is symbolic in the number of tokens, for as many as take the same route."""
    # `int` fixes a symbolic value in the graph, and so does a comparison with its outcome.
    _vocab, width = map(int, inputs["weight"].shape)
    example = {
        name: (int(value) if name in _calls.PLANNED_NUMBERS else 1) if _varies(value) else value
        for name, value in settings.items()
        if name != "max_seqlen"
    }
    types = {name: _example_of(tensor) for name, tensor in inputs.items()}
    layout = Layout(operation, types, wanted, example)
    saved, bound = _abi.SavedState(), _abi.new(_abi.SavedBound)
    layout.args.saved = ctypes.addressof(saved)
    structs = map(ctypes.byref, (layout.args, layout.options, bound))
    _abi.saved_state_bound(layout.runtime, layout.operation, *structs)
    tokens = inputs["hidden"].numel() // width
    if not bound.min_tokens <= tokens <= bound.max_tokens:
        raise RuntimeError(f"the library's bound on the saved state is not for {tokens} tokens")
    return bound.fixed_bytes + bound.bytes_per_token * tokens


def call(
    operation: str,
    inputs: Tensors,
    wanted: Wanted,
    settings: Settings,
    state: torch.Tensor | None = None,
    saved_bytes: int = 0,
) -> list[torch.Tensor]:
    """Like `_calls.call`, through the dispatcher."""
    operators = torch.ops.grpojit
    varies = any(map(_varies, settings.values()))
    names, numbers, number_tensors = encode(settings)
    outputs: list[torch.Tensor] = (
        operators._call_with_varying_numbers if varies else operators._call
    )(
        OPERATIONS[operation]["value"],
        " ".join(inputs),
        list(inputs.values()),
        " ".join(f"{name}:{str(dtype).removeprefix('torch.')}" for name, dtype in wanted),
        names,
        numbers,
        state,
        _saved_state_bytes(operation, inputs, wanted, settings) if saved_bytes else 0,
        number_tensors,
    )
    return outputs
