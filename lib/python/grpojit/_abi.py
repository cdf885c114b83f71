"""The declarations of grpojit_c.h, for ctypes."""

import contextlib
import ctypes
import functools
import os
import threading
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import _grpojit

# Each is in the order of its enum's values.
DTYPES = (
    "float32",
    "bfloat16",
    "float16",
    "float64",
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
)
ROUTES = ("auto", "direct", "fused", "lean", "portable", "portable_lean")
AUTOTUNE_MODES = ("default", "on", "cached", "off")
MAX_RANK = 3
BUFFER_ALIGNMENT = 256


class Operation:
    """Plain numbers, as an enum's members are slow to look up and to hash."""

    LOGPROBS = 0
    LOGPROBS_BACKWARD = 1
    GRPO_LOSS = 2
    LINEAR_LOGPROBS = 3
    LINEAR_LOGPROBS_BACKWARD = 4
    LINEAR_GRPO_LOSS = 5
    GROUP_ADVANTAGES = 6
    SCALE_GRADIENT = 7


class ExhaustedError(RuntimeError):
    """The workspace, or its limit, is too small."""


def fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Sized(ctypes.Structure):
    _fields_ = fields(c_size_t, "struct_size")

    def __init__(self, **values: object) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **values)


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int32, "dtype rank"),
        *fields(c_int64 * MAX_RANK, "shape strides"),
        ("has_strides", c_int64),
    )


class SavedState(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), ("contents", c_uint64 * 4))


AllReduce = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_size_t, c_void_p)


class Args(Sized):
    _fields_ = (
        ("settings", c_void_p),
        *fields(
            Tensor,
            """logits hidden weight bias token_ids mask cu_seqlens advantages
            old_logprobs ref_logprobs importance_weights sampling_logprobs token_weights
            loss_scale num_items_in_batch num_sequences grad_logprobs grad_entropy
            rewards group_offsets gradient factor logprobs entropy
            loss kl mean_entropy clip_ratio clip_ratio_low clip_ratio_high
            grad_logits grad_hidden grad_weight grad_bias status""",
        ),
        ("saved", c_void_p),
        ("max_seqlen", c_int64),
        *fields(c_int32, "accumulate keep_grad_hidden_local ranks rank"),
        *fields(c_int64, "vocab_offset vocab_size"),
        *fields(c_void_p, "all_reduce all_reduce_context"),
    )


class CallOptions(Sized):
    _fields_ = (
        *fields(c_int32, "device_kind device_index"),
        *fields(c_void_p, "stream workspace"),
        *fields(c_size_t, "workspace_bytes workspace_limit"),
        *fields(c_int32, "route autotune"),
        ("allow_tf32", c_int64),
    )


class Call(ctypes.Structure):
    """Both of a call's structs, so that one copy makes them."""

    _fields_ = (("args", Args), ("options", CallOptions))


class Counters(Sized):
    _fields_ = (
        *fields(c_int64, "compiles disk_hits memory_hits tunings tuning_hits"),
        *fields(c_double, "compile_seconds tuning_seconds"),
        ("calls_by_route", c_int64 * 16),
    )


class PlanInfo(Sized):
    _fields_ = (
        *fields(c_size_t, "workspace_bytes saved_bytes"),
        *fields(c_int64, "max_tokens route"),
        ("explanation", c_char_p),
    )


class PrewarmProgress(Sized):
    _fields_ = fields(c_int64, "total compiled cached failed done")


_library = ctypes.CDLL(str(_grpojit.ROOT / "lib/libgrpojit.so"))


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_library, f"grpojit_{name}")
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


run = _bind("run", c_void_p, c_void_p, c_int32, c_void_p, c_void_p)
decode_status_word = _bind_checked("decode_status_word", c_int64)
settings_set = _bind_checked("settings_set", c_void_p, c_char_p, c_char_p)
settings_set_number = _bind_checked("settings_set_number", c_void_p, c_char_p, c_double)
settings_set_surrogate = _bind_checked("settings_set_surrogate", c_void_p, c_char_p)
settings_set_parameter = _bind_checked("settings_set_parameter", c_void_p, c_char_p, c_double)
runtime_counters = _bind_checked("runtime_counters", c_void_p, c_void_p)
plan_describe = _bind_checked("plan_describe", c_void_p, c_void_p)
manifest_add_arch = _bind_checked("manifest_add_arch", c_void_p, c_char_p)
manifest_add_file = _bind_checked("manifest_add_file", c_void_p, c_char_p)
manifest_add_problem = _bind_checked(
    "manifest_add_problem", c_void_p, c_int64, c_int64, c_int32, c_int32, c_void_p
)
manifest_add_model = _bind_checked("manifest_add_model", c_void_p, c_char_p, c_int32, c_void_p)
prewarm_poll = _bind_checked("prewarm_poll", c_void_p, c_void_p)
prewarm_wait = _bind_checked("prewarm_wait", c_void_p)
prewarm_cancel = _bind("prewarm_cancel", None, c_void_p)

_CREATE = {
    "settings": _bind_checked("settings_create", c_void_p),
    "manifest": _bind_checked("manifest_create", c_void_p),
    "plan": _bind_checked("plan_create", c_void_p, c_int32, c_void_p, c_void_p, c_void_p),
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
    def address(self) -> int | None:
        return self._as_parameter_.value

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)


def version() -> str:
    return str(_bind("version", c_char_p)().decode())


_runtime = c_void_p()
_runtime_lock = threading.Lock()


def runtime() -> c_void_p:
    """The process's one runtime. It is never destroyed, as a CUDA graph may outlive any owner."""
    with _runtime_lock:
        if not _runtime:
            _bind_checked("runtime_create", c_void_p, c_void_p)(None, ctypes.byref(_runtime))
    return _runtime


@functools.cache
def load_cuda_wheels() -> None:
    """The library prefers a copy that the process has loaded, so this gives it PyTorch's."""
    if os.environ.get("GRPOJIT_CUDA_LIB_DIR"):
        return
    for stem in ["nvrtc", "cublasLt"]:
        directories = _grpojit.cuda_wheel_directories()
        found = [
            path for directory in directories for path in directory.glob(f"lib{stem}.so.1[23]")
        ]
        if found and not any(_is_loaded(f"lib{stem}.so.{major}") for major in [12, 13]):
            # If it is needed, the library will say why it does not load.
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(found[0]))


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
