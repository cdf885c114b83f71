"""The declarations of grpojit_c.h, for ctypes. The schema says where each field lies."""

import ctypes
import re
import threading
from ctypes import c_char, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from grpojit._native.schema import LIBRARY, STRUCTS, TENSORS

MAX_RANK = 3
BUFFER_ALIGNMENT = 256


class ExhaustedError(RuntimeError):
    """The workspace, or its limit, is too small."""

    def least_bytes(self) -> int:
        """The limit that would do, which the library's message gives."""
        least = re.search(r"needs at least (\d+)", str(self))
        if least is None:
            raise self
        return int(least[1])


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    """A struct with the fields that Python uses, in groups of one type. The others are padding."""
    size, offsets = STRUCTS[name]["size"], STRUCTS[name]["fields"]
    types = {field: kind for kind, fields in groups for field in fields.split()}
    fields: list[tuple[str, Any]] = []
    end = 0
    for field in sorted(types, key=offsets.__getitem__):
        if offsets[field] != end:
            fields.append((f"_before_{field}", c_char * (offsets[field] - end)))
        fields.append((field, types[field]))
        end = offsets[field] + ctypes.sizeof(types[field])
    return type(
        name, (ctypes.Structure,), {"_fields_": [*fields, ("_rest", c_char * (size - end))]}
    )


def new(struct: Any, **values: object) -> Any:
    """One of the structs that start with their size."""
    return struct(struct_size=ctypes.sizeof(struct), **values)


Tensor = _struct(
    "grpojit_tensor",
    (c_void_p, "data"),
    (c_int32, "dtype rank"),
    (c_int64 * MAX_RANK, "shape strides"),
    (c_int64, "has_strides"),
)
SavedState = _struct(
    "grpojit_saved_state", (c_void_p, "data"), (c_size_t, "bytes"), (c_uint64 * 4, "contents")
)
SavedBound = _struct(
    "grpojit_saved_bound",
    (c_size_t, "struct_size fixed_bytes bytes_per_token"),
    (c_int64, "min_tokens max_tokens"),
)
AllReduce = ctypes.CFUNCTYPE(c_int32, ctypes.py_object, c_void_p, c_size_t, c_void_p)
Args = _struct(
    "grpojit_args",
    (c_size_t, "struct_size"),
    (Tensor, " ".join(TENSORS)),
    (c_void_p, "settings saved all_reduce all_reduce_context"),
    (c_int32, "accumulate keep_grad_hidden_local ranks rank"),
    (c_int64, "max_seqlen vocab_offset vocab_size frozen_head"),
)
CallOptions = _struct(
    "grpojit_call_options",
    (c_size_t, "struct_size workspace_bytes workspace_limit"),
    (c_int32, "device_kind device_index route autotune"),
    (c_void_p, "stream workspace"),
    (c_int64, "allow_tf32"),
)
COUNTS = "compiles disk_hits memory_hits tunings tuning_hits"
SECONDS = "compile_seconds tuning_seconds"
Counters = _struct(
    "grpojit_counters",
    (c_size_t, "struct_size"),
    (c_int64, COUNTS),
    (c_double, SECONDS),
    (c_int64 * 16, "calls_by_route"),
)
PlanInfo = _struct(
    "grpojit_plan_info", (c_size_t, "struct_size workspace_bytes saved_bytes workspace_limit")
)
PrewarmProgress = _struct(
    "grpojit_prewarm_progress",
    (c_size_t, "struct_size"),
    (c_int64, "total compiled cached failed done"),
)


class Call(ctypes.Structure):
    """Both of a call's structs, so that one copy makes them."""

    _fields_ = (("args", Args), ("options", CallOptions))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(LIBRARY, f"grpojit_{name}")
    function.restype = result
    function.argtypes = arguments
    return function


_error_code = _bind("error_code", c_int32, c_void_p)
_error_message = _bind("error_message", c_char_p, c_void_p)
_error_free = _bind("error_free", None, c_void_p)


def check(error: int | None) -> None:
    if error is None:
        return
    kind = {1: ValueError, 2: ExhaustedError}.get(_error_code(error), RuntimeError)
    message = _error_message(error).decode(errors="replace")
    _error_free(error)
    raise kind(message)


def _bind_checked(name: str, *arguments: Any) -> Any:
    function = _bind(name, c_void_p, *arguments)
    function.errcheck = lambda error, *_: check(error)
    return function


version = _bind("version", c_char_p)
tree_index_size = _bind("tree_index_size", c_int64, c_int64)
run = _bind("run", c_void_p, c_void_p, c_int32, c_void_p, c_void_p)
decode_status_word = _bind_checked("decode_status_word", c_int64)
settings_set = _bind_checked("settings_set", c_void_p, c_char_p, c_char_p)
settings_set_number = _bind_checked("settings_set_number", c_void_p, c_char_p, c_double)
settings_set_surrogate = _bind_checked("settings_set_surrogate", c_void_p, c_char_p)
settings_set_parameter = _bind_checked("settings_set_parameter", c_void_p, c_char_p, c_double)
runtime_counters = _bind_checked("runtime_counters", c_void_p, c_void_p)
plan_describe = _bind_checked("plan_describe", c_void_p, c_void_p)
saved_state_bound = _bind_checked(
    "saved_state_bound", c_void_p, c_int32, c_void_p, c_void_p, c_void_p
)
manifest_add_arch = _bind_checked("manifest_add_arch", c_void_p, c_char_p)
manifest_add_file = _bind_checked("manifest_add_file", c_void_p, c_char_p)
manifest_add_head = _bind_checked(
    "manifest_add_head", c_void_p, c_char_p, c_int64, c_int64, c_int32, c_int32, c_int32, c_void_p
)
manifest_notes = _bind("manifest_notes", c_char_p, c_void_p)
prewarm_poll = _bind_checked("prewarm_poll", c_void_p, c_void_p)
prewarm_wait = _bind_checked("prewarm_wait", c_void_p)
prewarm_cancel = _bind("prewarm_cancel", None, c_void_p)
prefix_tree_size = _bind("prefix_tree_size", c_int64, c_void_p)
prefix_tree_read = _bind_checked("prefix_tree_read", *[c_void_p] * 5)
prefix_tree_micro_batches = _bind_checked(
    "prefix_tree_micro_batches", c_void_p, c_int64, c_int64, c_void_p, c_int64, c_void_p, c_void_p
)

_CREATE = {
    "settings": _bind_checked("settings_create", c_void_p),
    "manifest": _bind_checked("manifest_create", c_void_p),
    "plan": _bind_checked("plan_create", c_void_p, c_int32, c_void_p, c_void_p, c_void_p),
    "prefix_tree": _bind_checked("prefix_tree_create", *[c_void_p] * 5),
    "prewarm": _bind_checked("prewarm_start", c_void_p, c_void_p, c_int32, c_void_p),
}
_DESTROY = {kind: _bind(f"{kind}_destroy", None, c_void_p) for kind in _CREATE}


class Handle:
    """Owns one of the library's objects, and stands for it in a call."""

    def __init__(self, kind: str, *arguments: object) -> None:
        self._as_parameter_ = c_void_p()
        self._destroy = _DESTROY[kind]
        _CREATE[kind](*arguments, ctypes.byref(self._as_parameter_))

    @property
    def address(self) -> int:
        return self._as_parameter_.value or 0

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)


_runtime = c_void_p()
_runtime_lock = threading.Lock()


def runtime() -> int | None:
    """The process's one runtime. It is never destroyed, as a CUDA graph may outlive any owner."""
    with _runtime_lock:
        if not _runtime:
            _bind_checked("runtime_create", c_void_p, c_void_p)(None, ctypes.byref(_runtime))
    return _runtime.value
