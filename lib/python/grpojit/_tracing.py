"""The same calls under `torch.compile` and other modes, where tensors have no memory."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch

from grpojit import _abi, _calls
from grpojit._layout import Tensors, Wanted, default_limit, output_shape
from grpojit._settings import Options

LIBRARY = torch.library.Library("grpojit", "DEF")

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SEPARATOR = "\x1f"


def is_eager(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether the dispatcher would only pass these on, at several times a small call's cost."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator would double the time.
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return True


def encode(options: Options) -> tuple[str, list[float]]:
    """As an operator's arguments: each name with its text, if it has one, and then the numbers."""
    names = [f"{name}={value}" if isinstance(value, str) else name for name, value in options]
    return _SEPARATOR.join(names), [
        float(value) for _, value in options if not isinstance(value, str)
    ]


def decode(settings: str, numbers: Sequence[float]) -> Options:
    remaining = iter(numbers)
    items = [item.partition("=") for item in settings.split(_SEPARATOR) if item]
    return tuple((name, text if has_text else next(remaining)) for name, has_text, text in items)


def _decode_wanted(text: str) -> Wanted:
    pairs = [item.split(":") for item in text.split()]
    return tuple((name, getattr(torch, dtype)) for name, dtype in pairs)


def _run(
    operation: int,
    names: str,
    inputs: list[torch.Tensor],
    wanted: str,
    settings: str,
    numbers: list[float],
    state: torch.Tensor | None,
    saved_bytes: int,
) -> list[torch.Tensor]:
    named = dict(zip(names.split(), inputs, strict=True))
    return _calls.call(
        operation, named, _decode_wanted(wanted), decode(settings, numbers), state, saved_bytes
    )


def _run_fake(
    _operation: int,
    names: str,
    inputs: list[torch.Tensor],
    wanted: str,
    _settings: str,
    _numbers: list[float],
    _state: torch.Tensor | None,
    saved_bytes: int,
) -> list[torch.Tensor]:
    named = dict(zip(names.split(), inputs, strict=True))
    outputs = [
        inputs[0].new_empty(output_shape(name, named), dtype=dtype)
        for name, dtype in _decode_wanted(wanted)
    ]
    if saved_bytes:
        outputs.append(inputs[0].new_empty(saved_bytes + _abi.BUFFER_ALIGNMENT, dtype=torch.uint8))
    return outputs


# A backward changes the bytes of `state`, but no result depends on whether one has.
LIBRARY.define(
    "_call(int operation, str names, Tensor[] inputs, str wanted, str settings, float[] numbers,"
    " Tensor? state, SymInt saved_bytes) -> Tensor[]",
    tags=[torch.Tag.needs_fixed_stride_order],
)
LIBRARY.impl("_call", _run, "CompositeExplicitAutograd")
LIBRARY.impl("_call", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("grpojit::_call", _run_fake, lib=LIBRARY)


def _saved_bytes_for(inputs: Tensors, options: Options) -> int:
    """A size that follows from the shapes alone. The library takes the fastest route that fits."""
    hidden, weight = inputs["hidden"], inputs["weight"]
    settings = dict(options)
    vocab, width = map(int, weight.shape)
    has_fused = hidden.is_cuda and torch.cuda.get_device_capability(hidden.device)[0] == 9
    fused = (
        has_fused
        and hidden.dtype == torch.bfloat16
        and width % 8 == 0
        and "portable" not in settings.get("route", "")
    )
    tokens = hidden.numel() // width
    ranks = 0
    if "process_group" in settings:
        ranks = torch.distributed.distributed_c10d._resolve_process_group(
            settings["process_group"]
        ).size()
    statistics = tokens * (64 + 16 * ranks) + 4096
    scores = tokens * (vocab + 63) * (2 if fused else 4)
    limit = int(settings.get("workspace_limit", default_limit(hidden.device)))
    # `int` would fix the token count in the graph.
    return cast(int, statistics + scores if statistics + scores <= limit else statistics)


def call(
    operation: int,
    inputs: Tensors,
    wanted: Wanted,
    options: Options,
    state: torch.Tensor | None = None,
    saved_bytes: int = 0,
) -> list[torch.Tensor]:
    """Like `_calls.call`, through the dispatcher."""
    outputs: list[torch.Tensor] = torch.ops.grpojit._call(
        int(operation),
        " ".join(inputs),
        list(inputs.values()),
        " ".join(f"{name}:{str(dtype).removeprefix('torch.')}" for name, dtype in wanted),
        *encode(options),
        state,
        _saved_bytes_for(inputs, options) if saved_bytes else 0,
    )
    return outputs
