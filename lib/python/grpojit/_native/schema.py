"""The library, and its own account of its structs, tensors, settings, metrics and operations."""

import ctypes
import json
from typing import Any

import _grpojit

_grpojit.offer_cuda_wheels()
LIBRARY = ctypes.CDLL(str(_grpojit.ROOT / "lib/libgrpojit.so"))
LIBRARY.grpojit_schema.restype = ctypes.c_char_p
_SCHEMA = json.loads(LIBRARY.grpojit_schema())


def _by_name(table: str) -> dict[str, dict[str, Any]]:
    return {entry["name"]: entry for entry in _SCHEMA[table]}


STRUCTS: dict[str, dict[str, Any]] = _SCHEMA["structs"]
TENSORS = _by_name("tensors")
METRICS = _by_name("metrics")
SETTINGS = _by_name("settings")
OPERATIONS = _by_name("operations")

# Each is in the order of its enum's values.
DTYPES: list[str] = _SCHEMA["enums"]["dtype"]
ROUTES: list[str] = _SCHEMA["enums"]["route"]
AUTOTUNE_MODES: list[str] = _SCHEMA["enums"]["autotune"]
