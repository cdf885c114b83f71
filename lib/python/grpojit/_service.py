"""Prewarming and counters. Neither needs PyTorch."""

import ctypes
import inspect
import os
import warnings
from collections.abc import Iterable
from typing import Any

from _grpojit.hub import model_path
from grpojit import _abi
from grpojit._schema import ROUTES, SETTINGS
from grpojit._settings import PARAMETER, LibrarySettings, dtype_index, plain_name, unknown_keyword


class Prewarm:
    """A prewarm under way. Dropping it does not stop the work."""

    def __init__(self, handle: _abi.Handle) -> None:
        self._handle = handle

    def _poll(self) -> Any:
        progress = _abi.new(_abi.PrewarmProgress)
        _abi.prewarm_poll(self._handle, ctypes.byref(progress))
        return progress

    def progress(self) -> dict[str, int]:
        """How many modules there are in `total`, and are `compiled`, `cached` and `failed`."""
        progress = self._poll()
        return {name: getattr(progress, name) for name in ["total", "compiled", "cached", "failed"]}

    def done(self) -> bool:
        return bool(self._poll().done)

    def wait(self) -> dict[str, int]:
        """Returns the final progress, or raises the first failure."""
        _abi.prewarm_wait(self._handle)
        return self.progress()

    def cancel(self) -> None:
        _abi.prewarm_cancel(self._handle)


def _settings_of(keywords: dict[str, Any]) -> LibrarySettings:
    values = {plain_name(name): value for name, value in keywords.items() if value is not None}
    for parameter, number in values.pop("surrogate_parameters", {}).items():
        values[PARAMETER + parameter] = number
    for name in values:
        if name not in SETTINGS and name != "surrogate" and not name.startswith(PARAMETER):
            raise unknown_keyword(name, [*SETTINGS, *inspect.signature(prewarm).parameters])
    return LibrarySettings(values)


def prewarm(
    manifest: str | os.PathLike[str] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    vocab: int | None = None,
    hidden: int = 0,
    dtype: object = None,
    bias: bool = False,
    tensor_parallel: int = 1,
    arch: str | Iterable[str] = (),
    jobs: int = 0,
    wait: bool = True,
    **settings: Any,
) -> Prewarm:
    if manifest is None and model is None and vocab is None:
        raise TypeError("prewarm needs a manifest, a model or a vocab")
    listed = _abi.Handle("manifest")
    loss = _settings_of(settings).handle
    if manifest is not None:
        _abi.manifest_add_file(listed, os.fsencode(manifest))
    if model is not None or vocab is not None:
        _abi.manifest_add_head(
            listed,
            None if model is None else os.fsencode(model_path(model)),
            vocab or 0,
            hidden or 0,
            -1 if dtype is None else dtype_index("dtype", dtype),
            bool(bias),
            tensor_parallel,
            loss,
        )
    elif tensor_parallel != 1:
        raise TypeError("tensor_parallel needs a model or a vocab; a manifest lists its own shards")
    for note in os.fsdecode(_abi.manifest_notes(listed)).splitlines():
        warnings.warn(note, stacklevel=2)
    for name in arch.split(",") if isinstance(arch, str) else arch:
        _abi.manifest_add_arch(listed, name.encode())
    started = Prewarm(_abi.Handle("prewarm", _abi.runtime(), listed, jobs))
    if wait:
        started.wait()
    return started


def counters() -> dict[str, Any]:
    """This process's compiles, hits, tunings and calls by route."""
    totals = _abi.new(_abi.Counters)
    _abi.runtime_counters(_abi.runtime(), ctypes.byref(totals))
    result = {name: getattr(totals, name) for name in f"{_abi.COUNTS} {_abi.SECONDS}".split()}
    by_route = list(zip(ROUTES, totals.calls_by_route, strict=False))
    return result | {"calls_by_route": dict(by_route[1:])}
