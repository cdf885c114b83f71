"""The same calls under `torch.compile` and other modes, where tensors have no memory."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch

from grpojit import _abi, _calls
from grpojit._layout import Layout, Tensors, TensorType, Wanted, contiguous_strides, output_shape
from grpojit._memory import make_rows_dense, require_storage
from grpojit._schema import OPERATIONS
from grpojit._settings import Settings

LIBRARY = torch.library.Library("grpojit", "DEF")
# With `settings` and `numbers`, the arguments that `encode` gives.
MORE_NUMBERS = "SymInt[]? integers=None, Tensor[]? number_tensors=None"

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SEPARATOR = "\x1f"
_INTEGER, _TENSOR = "#", "@"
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


def encode(settings: Settings) -> dict[str, Any]:
    """As an operator's keyword arguments: `settings` has the names, and the lists their values.

    A name is followed by `=` and its text, or else takes the next value of the list that its first
    character marks. The lists are apart so that integers stay symbolic, and can be exported.
    """
    names: list[str] = []
    lists: dict[str, list[Any]] = {"": [], _INTEGER: [], _TENSOR: []}
    for name, value in settings.items():
        if isinstance(value, str):
            names.append(f"{name}={value}")
            continue
        if isinstance(value, bool):
            value = float(value)
        is_integer = isinstance(value, (int, torch.SymInt))
        mark = _TENSOR if isinstance(value, torch.Tensor) else _INTEGER if is_integer else ""
        names.append(mark + name)
        lists[mark].append(value)
    return {
        "settings": _SEPARATOR.join(names),
        "numbers": lists[""],
        "integers": lists[_INTEGER] or None,
        "number_tensors": lists[_TENSOR] or None,
    }


def decode(
    settings: str = "", numbers: Any = None, integers: Any = None, number_tensors: Any = None
) -> Settings:
    lists = {"": numbers, _INTEGER: integers, _TENSOR: number_tensors}
    remaining = {mark: iter(values or ()) for mark, values in lists.items()}
    decoded: Settings = {}
    for item in filter(None, settings.split(_SEPARATOR)):
        mark = item[0] if item[0] in lists else ""
        name, has_text, text = item.removeprefix(mark).partition("=")
        decoded[name] = text if has_text else next(remaining[mark])
    return decoded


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
    *more_numbers: Any,
) -> list[torch.Tensor]:
    named = dict(zip(names.split(), inputs, strict=True))
    # Not while tracing: a compiler drops such copies, and picks strides of its own.
    make_rows_dense(named)
    settings = decode(setting_names, numbers, *more_numbers)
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
    *more_numbers: Any,
) -> list[torch.Tensor]:
    named = dict(zip(names.split(), inputs, strict=True))
    settings = decode(setting_names, numbers, *more_numbers)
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
        f" float[] numbers, Tensor? state, SymInt saved_bytes, {MORE_NUMBERS}) -> Tensor[]",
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


def place_numbers(settings: Settings, device: torch.device) -> Settings:
    """Under Inductor's CUDA graphs they go through the GPU, so that reading them waits for it.

    Inductor moves a CPU scalar to the GPU only if no custom operator takes it. If one does, the
    caller's own kernels on that number, as for `1 - x`, are recorded with a CPU argument, and fail.
    """
    if not any(isinstance(value, torch.Tensor) for value in settings.values()):
        return settings
    from torch._inductor import config  # Here, since it takes seconds.

    if not config.triton.cudagraphs:
        return settings
    return {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in settings.items()
    }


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
    outputs: list[torch.Tensor] = (
        operators._call_with_varying_numbers if varies else operators._call
    )(
        OPERATIONS[operation]["value"],
        " ".join(inputs),
        list(inputs.values()),
        " ".join(f"{name}:{str(dtype).removeprefix('torch.')}" for name, dtype in wanted),
        state=state,
        saved_bytes=_saved_state_bytes(operation, inputs, wanted, settings) if saved_bytes else 0,
        **encode(settings),
    )
    return outputs
