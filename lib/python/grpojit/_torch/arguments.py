"""Sorts a call's keywords into tensors and plain settings. Nothing further in meets a None."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpojit._keywords import OPTIONS, kinds_of
from grpojit._native import values
from grpojit._native.schema import OPERATIONS, SETTINGS, TENSORS
from grpojit._native.settings import Settings
from grpojit._torch.memory import Tensors, require_storage, token_shape
from grpojit._torch.tracing import is_tracing

# By a keyword's kind, the types of value that need no conversion.
_PLAIN_TYPES = {"float": (float, int), "int": (int,), "bool": (bool,), "str": (str,)}
# Every loss takes these for constants, so one that was not detached is no mistake.
_CONSTANTS = (
    "old_logprobs",
    "ref_logprobs",
    "sampling_logprobs",
    "importance_weights",
    "teacher_bias",
)
_SAMPLERS_ALONE = ("top_k", "top_p", "min_p", "max_support", "top_logprobs")
_SCALARS = [name for name, tensor in TENSORS.items() if tensor["shape"] == "scalar"]
# Only the drop-ins pass these: a limit that may rise, and a stand-in for `calls.call`.
_INTERNAL = ("_preferred_limit", "_caller")


class Interface:
    """The arguments of one public function, which runs one of the library's operations."""

    def __init__(self, name: str, operation: str, keywords: Any) -> None:
        self.name, self.operation = name, operation
        self.kinds = kinds_of(keywords)
        entry = OPERATIONS[operation]
        tensors = [each for each in entry["tensors"] if each not in entry["outputs"]]
        self.required = [each for each in tensors if each in entry["required"]]
        self.optional = [each for each in tensors if each in self.kinds]
        self.differentiable = [each for each in tensors if f"grad_{each}" in TENSORS]
        self._plain_tensors = frozenset(self.optional) - frozenset(SETTINGS)
        self._plain_types = {name: _PLAIN_TYPES.get(kind, ()) for name, kind in self.kinds.items()}

    def sort(self, inputs: Tensors, keywords: Mapping[str, Any]) -> Settings:
        """Adds the tensors to `inputs`, which holds the required ones, and returns the rest."""
        for name, value in inputs.items():
            if not isinstance(value, Tensor):
                raise _not_a_tensor(name, value)
        settings: Settings = {}
        for name, value in keywords.items():
            if value is None:
                continue
            if name in self._plain_tensors:
                if not isinstance(value, Tensor):
                    raise _not_a_tensor(name, value)
                if value.requires_grad and name not in (*self.differentiable, *_CONSTANTS):
                    _refuse_gradient(name)
                inputs[name] = value
            elif type(value) in self._plain_types.get(name, ()):
                settings[name] = value
            elif name in self.optional and isinstance(value, Tensor) and _stays_on_device(value):
                inputs[name] = _tensor_setting(name, self.kinds[name], value, inputs)
            else:
                settings.update(self._converted(name, value))
        return settings

    def _converted(self, name: str, value: Any) -> Settings:
        """The settings that one keyword gives."""
        kind = self.kinds.get(name)
        if name == "_surrogate_file":
            return {"surrogate": values.to_surrogate(Path(value))}
        if name.startswith(values.PARAMETER) and "surrogate" in self.kinds:
            kind = "float"
        elif kind is None and name not in _INTERNAL:
            raise self._refusal(name, value)
        if name == "surrogate":
            # Dynamo cannot open a file, but the operator that it calls can.
            if isinstance(value, os.PathLike) and torch.compiler.is_dynamo_compiling():
                return {"_surrogate_file": str(value)}
            return {name: values.to_surrogate(value)}
        if name == "surrogate_parameters":
            return self.sort({}, values.surrogate_parameters(value))
        if name == "outputs":
            return {name: value if isinstance(value, str) else " ".join(value)}
        if name == "inplace" and isinstance(value, str) and values.plain_name(value) == "backward":
            return {name: "backward"}
        plain = _plain(name, kind, value) if kind in _PLAIN_TYPES else value
        return {} if plain is None else {name: plain}

    def _refusal(self, name: str, value: Any) -> Exception:
        """For a keyword that this function does not have."""
        if name in _SAMPLERS_ALONE:
            return ValueError(f"{name} is for the samplers; pass the support_ids that they return")
        if name not in SETTINGS and name not in OPTIONS:
            near = values.hint(name, self.kinds)
            if isinstance(value, Tensor):
                return TypeError(f"{self.name} has no tensor {name}{near}")
            return ValueError(f"unknown option {name!r}{near}")
        group = SETTINGS[name]["group"] if name in SETTINGS else None
        if "seeds" in self.required:
            advice = {
                "process_group": "; with a split vocabulary, gather the logits",
                "entropy_over": "; its entropy is that of the distribution that it draws from",
            }.get(name, "")
        elif group == "advantages":
            advice = "; pass it to group_advantages"
        elif self.operation.endswith("logprobs") and (group == "objective" or "surrogate" in name):
            return TypeError(f"{name} is a setting of the loss, and log-probs have no use for it")
        else:
            needs_head = "gradient_" in name and "logits" in self.required
            advice = "; it is for the operations on hidden states" if needs_head else ""
        return TypeError(f"{self.name} does not take {name}{advice}")


def _not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} is a {type(value).__name__}; wanted a tensor")


def _refuse_gradient(name: str) -> None:
    if torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and would get none; detach it")


def _stays_on_device(setting: Tensor) -> bool:
    """One number on the CPU is read at once, and so is checked like any number."""
    return not setting.is_cpu or setting.numel() != 1


def _tensor_setting(name: str, kind: str, value: Tensor, inputs: Tensors) -> Tensor:
    """A setting that the library can also read from a tensor, without waiting for the device."""
    if value.requires_grad:
        _refuse_gradient(name)
    if kind == "int":
        # The library takes a row's -2 for a setting out of range, as a fraction is.
        value = value.where(value.frac() == 0, -2) if value.is_floating_point() else value
        value = value if value.dtype == torch.int32 else value.long()
    elif not value.is_floating_point() and (value.dtype.itemsize < 4 or name not in _SCALARS):
        value = value.float()
    if value.numel() != 1:
        return value
    rows = token_shape(inputs)
    return value.reshape(()) if name in _SCALARS else value.reshape(()).expand(rows)


def _plain(name: str, kind: Any, value: Any) -> Any:
    """A traced number stays symbolic, or a tensor, until the call runs."""
    if isinstance(value, torch.SymFloat):
        # Of all that a graph can do with a symbolic float, only arithmetic keeps it symbolic.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise TypeError(f"{name} has shape {list(value.shape)}; wanted a number or one element")
        if value.requires_grad:
            _refuse_gradient(name)
        if is_tracing():
            return value.detach().reshape(())
        require_storage(name, value)
        value = value.item()
    if type(value) in _PLAIN_TYPES[kind]:
        return value
    return values.to_plain(name, kind, value)
