"""From keyword arguments to the library's settings. Nothing here needs PyTorch."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpojit import _abi
from grpojit._schema import DTYPES, SETTINGS

# A call's keywords that are not tensors, under their plain names: text and numbers. While a call is
# traced, a number may also be symbolic, or a tensor that has not been read yet.
Settings = dict[str, Any]

# Each parameter of the surrogate is a setting of its own, with this before its name.
PARAMETER = "surrogate."


def plain_name(name: str) -> str:
    """Names take any letter case, and `-` for `_`. A surrogate's parameters are C++ names."""
    return name if name.startswith(PARAMETER) else name.strip().lower().replace("-", "_")


def unknown_keyword(name: str, known: Iterable[str]) -> ValueError:
    (nearest,) = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0)
    return ValueError(f"unknown option {name!r}; did you mean {nearest!r}?")


def to_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} is {value!r}; wanted a number") from None


def read_surrogate(surrogate: object) -> str:
    if isinstance(surrogate, os.PathLike):
        return Path(surrogate).read_text(encoding="utf-8")
    if not isinstance(surrogate, str):
        raise TypeError(f"surrogate is a {type(surrogate).__name__}; wanted its source or a Path")
    return surrogate


class LibrarySettings:
    """A `grpojit_settings`, which takes the values that it knows and ignores the others."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.handle = _abi.Handle("settings")
        self.address = self.handle.address
        self.values: Settings = {}
        if "surrogate" in values:
            source = read_surrogate(values["surrogate"]).removeprefix("\N{BYTE ORDER MARK}")
            _abi.settings_set_surrogate(self.handle, source.encode())
        self.update(values)

    def update(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if value == self.values.get(name):
                continue
            if name.startswith(PARAMETER):
                parameter = name.removeprefix(PARAMETER).encode()
                _abi.settings_set_parameter(self.handle, parameter, to_number(name, value))
            elif name in SETTINGS and isinstance(value, str):
                _abi.settings_set(self.handle, name.encode(), value.encode())
            elif name in SETTINGS:
                _abi.settings_set_number(self.handle, name.encode(), to_number(name, value))
            self.values[name] = value


def checked_tolerance(value: Any) -> float:
    """For the drop-ins, which take a `gradient_tolerance` long before their first call."""
    tolerance = 0.0 if value is None else to_number("gradient_tolerance", value)
    LibrarySettings({"gradient_tolerance": tolerance})
    return tolerance


def index_of(what: str, value: object, names: Sequence[str]) -> int:
    name = plain_name(str(value))
    if name not in names:
        raise ValueError(f"{what} is {value}; wanted one of {', '.join(names)}")
    return names.index(name)


def dtype_index(what: str, dtype: object) -> int:
    """Of a `torch.dtype`, or of its name in PyTorch or in the library."""
    name = plain_name(str(dtype)).removeprefix("torch.")
    return index_of(what, name.replace("bfloat", "bf").replace("float", "fp"), DTYPES)
