"""Runs one operation on real tensors, on the current stream and in PyTorch's memory."""

import ctypes
import functools
import weakref
from typing import Any, NamedTuple

import torch

from grpojit._keywords import OPTIONS
from grpojit._native import abi
from grpojit._native.schema import DTYPES, SETTINGS
from grpojit._native.settings import LibrarySettings, Settings
from grpojit._torch import memory
from grpojit._torch.layout import WORD, Layout, Wanted
from grpojit._torch.memory import FREED_ADDRESSES, Tensors
from grpojit._torch.shards import Shard, shard_in_group

# As `saved_bytes`: keep a state for the backward, of whatever size the plan wants.
PLANNED = -1
# The numbers whose every value may have its own plan. A new value of any other reuses the layout.
PLANNED_NUMBERS = frozenset(
    [*OPTIONS, "_preferred_limit"]
    + [name for name, setting in SETTINGS.items() if setting["compiled"] == "value"]
)
# Of these numbers, a plan depends only on whether they have their default.
_SWITCHES = {
    name: setting["default"]
    for name, setting in SETTINGS.items()
    if setting["compiled"] == "presence"
}

_MOST_REMEMBERED = 1024
# A call's structs as an array, whose elements are several times faster to set than their fields.
_Words = ctypes.c_uint64 * (ctypes.sizeof(abi.Call) // WORD)
_OPTIONS_OFFSET = abi.Call.options.offset
_SETTINGS, _SAVED, _SHARD = (
    getattr(abi.Args, name).offset // WORD for name in ("settings", "saved", "all_reduce_context")
)
_STREAM, _WORKSPACE, _WORKSPACE_BYTES, _LIMIT = (
    (_OPTIONS_OFFSET + getattr(abi.CallOptions, name).offset) // WORD
    for name in ("stream", "workspace", "workspace_bytes", "workspace_limit")
)


class _Record(NamedTuple):
    """What a backward must know of a saved state, besides its bytes."""

    storage: weakref.ref[Any]
    contents: tuple[int, ...]
    # Equal for states that are sure to be from one route.
    origin: object


_layouts: dict[object, Layout] = {}
# Of the states that no backward has consumed. They are kept here, and not in a tensor, since a
# traced graph would carry that through the device.
_records: dict[object, _Record] = {}


def _remember(memo: dict[object, Any], key: object, value: object) -> None:
    memo[key] = value
    if len(memo) > _MOST_REMEMBERED:
        for old in list(memo)[: _MOST_REMEMBERED // 4]:
            memo.pop(old, None)


def _record_key(state: torch.Tensor, inputs: Tensors) -> object:
    return state.data_ptr(), state.numel(), inputs["hidden"].shape, inputs["weight"].shape


def _take_record(state: torch.Tensor, inputs: Tensors) -> _Record | None:
    """None for a hook's copy of a state, even one that lies where another state once did."""
    record = _records.pop(_record_key(state, inputs), None)
    return record if record and record.storage() is state.untyped_storage() else None


def _take_buffers(
    layout: Layout, words: Any, saved_bytes: int, empty: memory.Allocator
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The workspace and a new saved state. If they cannot be had, it plans for less memory."""
    while True:
        state = workspace = None
        try:
            if saved_bytes:
                state = memory.buffer(
                    layout.saved_bytes if saved_bytes == PLANNED else saved_bytes, empty
                )
            if layout.workspace_bytes:
                workspace = memory.buffer(layout.workspace_bytes, empty)
            return workspace, state
        except torch.cuda.OutOfMemoryError as shortage:
            limit = layout.workspace_limit
            layout.options.workspace_limit = (
                min(limit, layout.workspace_bytes + layout.saved_bytes) * 2 // 3 + 1
            )
            try:
                layout.plan(words, words[_STREAM])
            except abi.ExhaustedError:
                layout.options.workspace_limit = limit
                raise shortage from None
            words[_LIMIT] = layout.options.workspace_limit


def call(
    operation: str,
    inputs: Tensors,
    wanted: Wanted,
    settings: Settings,
    state: torch.Tensor | None = None,
    saved_bytes: int = 0,
    shard: Shard | None = None,
) -> list[torch.Tensor]:
    """Returns the wanted outputs, and after them the new saved state if `saved_bytes` is not 0.

    A backward passes its forward's `state`. Once that is consumed, the scores are computed again.
    It is one long function, because each call of another would show in the time of a small call.
    """
    record = None if state is None else _take_record(state, inputs)
    kind: list[object] = [operation, wanted, saved_bytes != 0, record and record.origin]
    for name, tensor in inputs.items():
        kind += name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    for name, value in settings.items():
        is_planned = name in PLANNED_NUMBERS or isinstance(value, str)
        kind += name, value if is_planned else value == _SWITCHES.get(name)
    if "weight" in inputs:
        # Its alignment decides the route, and with it the workspace.
        kind.append(inputs["weight"].data_ptr() % 16)
    if "process_group" in settings:
        shard = shard_in_group(settings["process_group"])
    if shard:
        kind += shard.ranks, shard.rank
    key = tuple(kind)
    known = _layouts.get(key)
    layout = known or Layout(operation, inputs, wanted, settings, shard)

    words = _Words.from_buffer_copy(layout.call)
    for word, name in layout.inputs:
        words[word] = address = inputs[name].data_ptr()
        if address < FREED_ADDRESSES:
            memory.require_storage(name, inputs[name])
    results = []
    empty = memory.allocator_for(layout.is_cuda, layout.index)
    for word, shape, strides, dtype in layout.outputs:
        results.append(output := empty(shape, strides, dtype))
        words[word] = output.data_ptr()

    try:
        held = layout.idle_settings.pop()
    except IndexError:
        held = LibrarySettings(settings)
    if held.values != settings:
        held.update(settings)
    words[_SETTINGS] = held.address
    saved = status = None
    if saved_bytes or record:
        saved = abi.SavedState(contents=record.contents) if record else abi.SavedState()
        words[_SAVED] = ctypes.addressof(saved)
    if layout.validates:
        status = torch.zeros((), dtype=torch.int64, device=layout.device)
        abi.Args.from_buffer(words).status = abi.Tensor(
            data=status.data_ptr(), dtype=DTYPES.index("int64")
        )
    if layout.is_cuda:
        words[_STREAM] = torch._C._cuda_getCurrentRawStream(layout.index)
    if known is None:
        layout.lifting_default_limit(functools.partial(layout.plan, words, words[_STREAM]))
        words[_LIMIT] = layout.options.workspace_limit
        _remember(_layouts, key, layout)
    try:
        workspace, new_state = _take_buffers(layout, words, saved_bytes, empty)
    except torch.cuda.OutOfMemoryError:
        # A state binds its backward to one route. A rank may not drop it alone.
        if not record or shard:
            raise
        results.clear()
        return call(operation, inputs, wanted, settings)

    state = state if record else new_state
    if workspace is not None:
        words[_WORKSPACE], words[_WORKSPACE_BYTES] = memory.span_of(workspace)
    if saved is not None and state is not None:
        saved.data, saved.bytes = memory.span_of(state)
    if shard:
        shard.buffers += [buffer for buffer in (workspace, state) if buffer is not None]
        words[_SHARD] = id(shard)
    address = ctypes.addressof(words)
    error = abi.run(layout.runtime, layout.operation, address, address + _OPTIONS_OFFSET)
    layout.idle_settings.append(held)
    if error is not None:
        try:
            abi.check(error)
        except RuntimeError as failure:
            raise failure from (shard.failure if shard else None)

    if status is not None:
        abi.decode_status_word(status.item())
    if saved is not None and new_state is not None:
        storage = weakref.ref(new_state.untyped_storage())
        record = _Record(storage, tuple(saved.contents), (layout.plan_id, saved.bytes))
        _remember(_records, _record_key(new_state, inputs), record)
        results.append(new_state)
    return results
