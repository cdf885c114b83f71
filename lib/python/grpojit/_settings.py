"""From keyword arguments to the library's settings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from grpojit import _abi

# A call's keywords that are not tensors. Unlike a dict, it can be a key.
Options = tuple[tuple[str, Any], ...]

_PARAMETER = "surrogate."


def flatten(keywords: Mapping[str, Any]) -> Options:
    """Drops what is None, and gives each of the surrogate's parameters a place of its own."""
    options = []
    for name, value in keywords.items():
        if value is not None and name != "surrogate_parameters":
            options.append((name, value))
    for name, value in (keywords.get("surrogate_parameters") or {}).items():
        options.append((_PARAMETER + name, value))
    return tuple(options)


def make_settings(options: Iterable[tuple[str, Any]]) -> _abi.Handle:
    settings = _abi.Handle("settings")
    # The source must come before its parameters, and `flatten` sees to that.
    for name, value in options:
        if name == "surrogate":
            _abi.settings_set_surrogate(settings, value.encode())
        elif name.startswith(_PARAMETER):
            _abi.settings_set_parameter(
                settings, name.removeprefix(_PARAMETER).encode(), _number(name, value)
            )
        elif isinstance(value, str):
            _abi.settings_set(settings, name.encode(), value.encode())
        else:
            _abi.settings_set_number(settings, name.encode(), _number(name, value))
    return settings


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {value!r}; wanted a number") from None


def index_of(what: str, value: object, names: Sequence[str]) -> int:
    name = str(value).strip().lower().replace("-", "_").removeprefix("torch.")
    if name not in names:
        raise ValueError(f"{what} is {value}; wanted one of {', '.join(names)}")
    return names.index(name)


def dtype_index(what: str, dtype: object) -> int:
    short = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    return index_of(what, short.get(str(dtype).lower(), dtype), _abi.DTYPES)
