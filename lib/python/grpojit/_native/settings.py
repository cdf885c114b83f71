"""From a call's plain values to the library's settings and options."""

from typing import Any

from grpojit._native import abi
from grpojit._native.schema import AUTOTUNE_MODES, ROUTES, SETTINGS
from grpojit._native.values import PARAMETER, index_of

# A call's keywords that are not tensors: text, flags and numbers. While a call is traced, a number
# may also be symbolic, or a tensor that has not been read yet.
Settings = dict[str, Any]


class LibrarySettings:
    """A `grpojit_settings`, which takes the values that it knows and ignores the others."""

    def __init__(self, values: Settings) -> None:
        self.handle = abi.Handle("settings")
        self.address = self.handle.address
        self.values: Settings = {}
        if "surrogate" in values:
            source = values["surrogate"].removeprefix("\N{BYTE ORDER MARK}")
            abi.settings_set_surrogate(self.handle, source.encode())
        self.update(values)

    def update(self, values: Settings) -> None:
        for name, value in values.items():
            if value == self.values.get(name):
                continue
            if name.startswith(PARAMETER):
                parameter = name.removeprefix(PARAMETER).encode()
                abi.settings_set_parameter(self.handle, parameter, value)
            elif name in SETTINGS and isinstance(value, str):
                abi.settings_set(self.handle, name.encode(), value.encode())
            elif name in SETTINGS:
                abi.settings_set_number(self.handle, name.encode(), value)
            self.values[name] = value


def call_options(settings: Settings) -> Any:
    """A `grpojit_call_options`. A drop-in's `_preferred_limit` stands for the library's default."""
    limit = settings.get("workspace_limit", settings.get("_preferred_limit"))
    if limit is not None and not 1 <= limit < 2**63:
        raise ValueError(f"workspace_limit is {limit!r}; wanted a number of bytes above 0")
    return abi.new(
        abi.CallOptions,
        workspace_limit=limit or 0,
        route=index_of("route", settings.get("route", "auto"), ROUTES),
        autotune=index_of("autotune", settings.get("autotune", "default"), AUTOTUNE_MODES),
        allow_tf32=bool(settings.get("allow_tf32")),
    )
