"""Turns values as people hand them over, such as numpy's or a config file's, into plain ones."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from configparser import ConfigParser
from pathlib import Path
from typing import Any

from grpojit._native.schema import DTYPES

# Each parameter of the surrogate is a setting of its own, with this before its name.
PARAMETER = "surrogate."


def plain_name(name: str) -> str:
    """A choice takes any letter case, and `-` for `_`."""
    return name.strip().lower().replace("-", "_")


def hint(name: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(plain_name(name), sorted(known), n=1, cutoff=0.75)
    return f"; did you mean {near[0]!r}?" if near else ""


def to_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} is {value!r}; wanted a number") from None


def to_whole(name: str, value: Any) -> int:
    number = to_number(name, value)
    if isinstance(value, bool) or not abs(number) < 2**63 or number != int(number):
        raise ValueError(f"{name} is {value!r}; wanted a whole number")
    return int(number)


def to_flag(name: str, value: Any) -> bool:
    is_text = isinstance(value, str)
    flag = ConfigParser.BOOLEAN_STATES.get(plain_name(value)) if is_text else to_number(name, value)
    if flag not in (False, True):
        raise ValueError(f"{name} is {value!r}; wanted true or false")
    return bool(flag)


def to_surrogate(value: object) -> str:
    if isinstance(value, os.PathLike):
        return Path(value).read_text(encoding="utf-8")
    if not isinstance(value, str):
        raise TypeError(f"surrogate is a {type(value).__name__}; wanted its source or a Path")
    return value


def surrogate_parameters(value: object) -> dict[str, Any]:
    """Each under the name of its setting."""
    if not isinstance(value, Mapping):
        raise TypeError(f"surrogate_parameters is a {type(value).__name__}; wanted a dict")
    return {PARAMETER + name: number for name, number in value.items()}


def to_plain(name: str, kind: str, value: Any) -> Any:
    """`kind` is the first word of the keyword's type. None stands for the default."""
    if kind == "str":
        if not isinstance(value, str):
            raise TypeError(f"{name} is a {type(value).__name__}; wanted the name of a choice")
        return value
    if isinstance(value, str) and plain_name(value) in ("none", "null"):
        return None
    return {"float": to_number, "int": to_whole, "bool": to_flag}[kind](name, value)


def index_of(what: str, value: object, names: Sequence[str]) -> int:
    name = plain_name(str(value))
    if name not in names:
        raise ValueError(f"{what} is {value}; wanted one of {', '.join(names)}")
    return names.index(name)


def dtype_index(what: str, dtype: object) -> int:
    """Of a `torch.dtype`, or of its name in PyTorch or in the library."""
    name = plain_name(str(dtype)).removeprefix("torch.")
    return index_of(what, name.replace("bfloat", "bf").replace("float", "fp"), DTYPES)
