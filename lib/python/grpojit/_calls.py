"""Runs one operation on real tensors, on the current stream and in PyTorch's memory."""

import ctypes
import weakref
from typing import Any

import torch

from grpojit import _abi, _device
from grpojit._layout import WORD, Layout, Tensors, Wanted
from grpojit._settings import Options

# As `saved_bytes`: keep a state for the backward, of whatever size the plan wants.
PLANNED = -1

_MOST_REMEMBERED = 1024
_Words = ctypes.c_uint64 * (ctypes.sizeof(_abi.Call) // WORD)
_OPTIONS_OFFSET = _abi.Call.options.offset
_STREAM, _WORKSPACE, _WORKSPACE_BYTES = (
    (_OPTIONS_OFFSET + getattr(_abi.CallOptions, name).offset) // WORD
    for name in ("stream", "workspace", "workspace_bytes")
)
_LIMIT = (_OPTIONS_OFFSET + _abi.CallOptions.workspace_limit.offset) // WORD
_layouts: dict[object, Layout] = {}
# The library's record of each saved state that no backward has consumed. It is kept here, and not
# in a tensor, since a traced graph would carry that through the device.
_records: dict[object, tuple[weakref.ref[Any], tuple[int, ...]]] = {}


def _remember(memo: dict[object, Any], key: object, value: object) -> None:
    memo[key] = value
    if len(memo) > _MOST_REMEMBERED:
        for old in list(memo)[: _MOST_REMEMBERED // 4]:
            memo.pop(old, None)


def _record_key(state: torch.Tensor, inputs: Tensors, options: Options) -> object:
    return state.data_ptr(), state.numel(), inputs["hidden"].shape, inputs["weight"].shape, options


def _take_record(state: torch.Tensor, inputs: Tensors, options: Options) -> tuple[int, ...] | None:
    """None for a hook's copy of a state, even one that lies where another state once did."""
    storage, record = _records.pop(_record_key(state, inputs, options), (None, None))
    return record if storage is not None and storage() is state.untyped_storage() else None


class _Collective:
    """The library's all-reduce, over the buffers that PyTorch gave the call."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.buffers: list[torch.Tensor] = []
        self.failures: list[BaseException] = []
        # A bound method would make a cycle, which would keep the buffers alive.
        buffers, failures = self.buffers, self.failures

        def all_reduce(_context: int, address: int, count: int, _stream: int) -> int:
            try:
                (buffer,) = (
                    each for each in buffers if 0 <= address - each.data_ptr() < each.numel()
                )
                start = address - buffer.data_ptr()
                # Through `data`, so that a saved state's version stays as it is.
                floats = buffer.data[start : start + count * torch.float32.itemsize].view(
                    torch.float32
                )
                torch.distributed.all_reduce(floats, group=group)
            except BaseException as failure:
                failures.append(failure)
                return 1
            return 0

        self.callback = _abi.AllReduce(all_reduce)


def _take_buffers(
    layout: Layout, words: Any, saved_bytes: int, empty: _device.Allocator
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The workspace and a new saved state. If they cannot be had, it plans for less memory."""
    while True:
        state = workspace = None
        try:
            if saved_bytes:
                state = _device.buffer(
                    layout.saved_bytes if saved_bytes == PLANNED else saved_bytes, empty
                )
            if layout.workspace_bytes:
                workspace = _device.buffer(layout.workspace_bytes, empty)
            return workspace, state
        except torch.cuda.OutOfMemoryError as shortage:
            limit = layout.options.workspace_limit
            layout.options.workspace_limit = (
                min(limit, layout.workspace_bytes + layout.saved_bytes) * 2 // 3 + 1
            )
            try:
                layout.plan(words, words[_STREAM])
            except _abi.ExhaustedError:
                layout.options.workspace_limit = limit
                raise shortage from None
            words[_LIMIT] = layout.options.workspace_limit


def call(
    operation: int,
    inputs: Tensors,
    wanted: Wanted,
    options: Options,
    state: torch.Tensor | None = None,
    saved_bytes: int = 0,
) -> list[torch.Tensor]:
    """Returns the wanted outputs, and after them the new saved state if `saved_bytes` is not 0.

    A backward passes its forward's `state`. Once that is consumed, the scores are computed again.
    """
    record = None if state is None else _take_record(state, inputs, options)
    weight = inputs.get("weight")
    # The weight's alignment decides the route, and with it the workspace.
    kind: list[object] = [
        operation,
        wanted,
        options,
        saved_bytes != 0,
        record,
        weight is not None and weight.data_ptr() % 16,
    ]
    for name, tensor in inputs.items():
        kind += name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    key = tuple(kind)
    known = _layouts.get(key)
    layout = known or Layout(operation, inputs, wanted, options)

    words = _Words.from_buffer_copy(layout.call)
    for word, tensor in zip(layout.input_words, inputs.values()):
        words[word] = tensor.data_ptr()
    results = []
    empty = _device.allocator_for(layout.is_cuda, layout.index)
    for shape, strides, dtype, places in layout.outputs:
        results.append(output := empty(shape, strides, dtype))
        address = output.data_ptr()
        for word, offset in places:
            words[word] = address + offset

    saved = collective = status = None
    if saved_bytes or record or layout.group is not None or layout.validates:
        args = _abi.Args.from_buffer(words)
        if saved_bytes or record:
            saved = _abi.SavedState(contents=record or ())
            args.saved = ctypes.addressof(saved)
        if layout.group is not None:
            collective = _Collective(layout.group)
            args.all_reduce = ctypes.cast(collective.callback, ctypes.c_void_p).value
        if layout.validates:
            status = torch.zeros((), dtype=torch.int64, device=layout.device)
            args.status = _abi.Tensor(status.data_ptr(), _abi.DTYPES.index("int64"))

    if layout.is_cuda:
        words[_STREAM] = _device.current_stream(layout.index)
    if known is None:
        layout.plan(words, words[_STREAM])
        _remember(_layouts, key, layout)
    try:
        workspace, new_state = _take_buffers(layout, words, saved_bytes, empty)
    except torch.cuda.OutOfMemoryError:
        # A state binds its backward to one route. A rank may not drop it alone.
        if not record or collective:
            raise
        results.clear()
        return call(operation, inputs, wanted, options)

    state = state if record else new_state
    if workspace is not None:
        words[_WORKSPACE], words[_WORKSPACE_BYTES] = _device.span_of(workspace)
    if saved is not None and state is not None:
        saved.data, saved.bytes = _device.span_of(state)
    if collective:
        collective.buffers += [buffer for buffer in (workspace, state) if buffer is not None]
    error = _abi.run(layout.runtime, operation, words, ctypes.byref(words, _OPTIONS_OFFSET))
    if error is not None:
        try:
            _abi.check(error)
        except RuntimeError as failure:
            raise failure from (
                collective.failures[0] if collective and collective.failures else None
            )

    if status is not None:
        _abi.decode_status_word(status.item())
    if saved is not None and new_state is not None:
        entry = weakref.ref(new_state.untyped_storage()), tuple(saved.contents)
        _remember(_records, _record_key(new_state, inputs, options), entry)
        results.append(new_state)
    return results
