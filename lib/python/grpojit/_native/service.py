"""Prewarming and counters."""

from __future__ import annotations

import ctypes
import inspect
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from _grpojit.hub import model_path
from grpojit._keywords import Objective, kinds_of, spelled_out
from grpojit._native import abi, values
from grpojit._native.schema import ROUTES
from grpojit._native.settings import LibrarySettings, Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Prewarm:
    """A prewarm under way. Dropping it does not stop the work."""

    def __init__(self, handle: abi.Handle) -> None:
        self._handle = handle

    def _poll(self) -> Any:
        progress = abi.new(abi.PrewarmProgress)
        abi.prewarm_poll(self._handle, ctypes.byref(progress))
        return progress

    def progress(self) -> dict[str, int]:
        """How many modules there are in `total`, and are `compiled`, `cached` and `failed`."""
        progress = self._poll()
        return {name: getattr(progress, name) for name in ["total", "compiled", "cached", "failed"]}

    def done(self) -> bool:
        return bool(self._poll().done)

    def wait(self) -> dict[str, int]:
        """Returns the final progress, or raises the first failure."""
        abi.prewarm_wait(self._handle)
        return self.progress()

    def cancel(self) -> None:
        abi.prewarm_cancel(self._handle)


def _settings_of(keywords: Mapping[str, Any]) -> Settings:
    kinds, settings = kinds_of(Objective), {}
    for name, value in keywords.items():
        if value is None:
            continue
        if name not in kinds:
            near = values.hint(name, inspect.signature(prewarm).parameters)
            raise ValueError(f"unknown option {name!r}{near}")
        if name == "surrogate_parameters":
            for each, number in values.surrogate_parameters(value).items():
                settings[each] = values.to_plain(each, "float", number)
        elif name == "surrogate":
            settings[name] = values.to_surrogate(value)
        else:
            settings[name] = values.to_plain(name, kinds[name], value)
    return settings


@spelled_out(Objective)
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
    **keywords: Unpack[Objective],
) -> Prewarm:
    """Compiles all that a manifest, a Hugging Face model or a head of these sizes can launch.

    `vocab`, `hidden`, `dtype` and `bias` override the model's config. The other keywords are the
    settings of the loss.

    Args:
        model: A config.json, its folder, or a Hub id.
        vocab: The rows of the head.
        hidden: Its columns; 0 for only the operations on logits.
        dtype: A `torch.dtype` or its name; the model's, or bf16.
        bias: Whether the head has one.
        tensor_parallel: The ranks that split the vocabulary.
        arch: Such as sm_90 or host; this machine's.
        jobs: Compiles at once; 0 for one to each processor.
        wait: Without it, the work goes on in the background.
    """
    settings, listed = _settings_of(keywords), abi.Handle("manifest")
    waits = wait is None or values.to_flag("wait", wait)
    head = (
        values.to_whole("hidden", hidden or 0),
        -1 if dtype is None else values.dtype_index("dtype", dtype),
        values.to_flag("bias", bias or False),
        values.to_whole("tensor_parallel", 1 if tensor_parallel is None else tensor_parallel),
    )
    if manifest is not None:
        abi.manifest_add_file(listed, os.fsencode(manifest))
    if model is not None or vocab is not None:
        path = None if model is None else os.fsencode(model_path(model))
        rows = values.to_whole("vocab", vocab or 0)
        abi.manifest_add_head(listed, path, rows, *head, LibrarySettings(settings).handle)
    elif manifest is None:
        raise TypeError("prewarm needs a manifest, a model or a vocab")
    elif settings or head != (0, -1, False, 1):
        raise TypeError(
            "a manifest lists its own heads and losses, so hidden, dtype, bias, tensor_parallel and"
            " each setting of the loss needs a model or a vocab"
        )
    for note in os.fsdecode(abi.manifest_notes(listed)).splitlines():
        warnings.warn(note, stacklevel=2)
    for name in arch.split(",") if isinstance(arch, str) else arch or ():
        abi.manifest_add_arch(listed, name.encode())
    handle = abi.Handle("prewarm", abi.runtime(), listed, values.to_whole("jobs", jobs or 0))
    started = Prewarm(handle)
    if waits:
        started.wait()
    return started


def counters() -> dict[str, Any]:
    """This process's compiles, hits, tunings and calls by route."""
    totals = abi.new(abi.Counters)
    abi.runtime_counters(abi.runtime(), ctypes.byref(totals))
    result = {name: getattr(totals, name) for name in f"{abi.COUNTS} {abi.SECONDS}".split()}
    by_route = list(zip(ROUTES, totals.calls_by_route))
    return result | {"calls_by_route": dict(by_route[1:])}
