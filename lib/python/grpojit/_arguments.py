"""Sorts a call's keywords into tensors and settings, under their plain names.

Every call comes through here first, so nothing further in meets another spelling or a None.
"""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpojit._interfaces import FLAGS, OPTIONS, Interface
from grpojit._layout import Tensors
from grpojit._memory import require_storage
from grpojit._schema import SETTINGS, TENSORS
from grpojit._settings import (
    PARAMETER,
    Settings,
    plain_name,
    read_surrogate,
    to_number,
    unknown_keyword,
)
from grpojit._tracing import is_tracing

_PLAIN_TYPES = (float, str, bool, int)
# Options whose values are neither text nor numbers. `_functions` takes them out of the settings.
_OBJECTS = (
    "process_group",
    "data_parallel_group",
    "gather_head",
    "grad_weight_buffer",
    "grad_bias_buffer",
    "gradient_work",
)
_SAMPLERS_ALONE = ("top_k", "top_p", "min_p", "max_support", "top_logprobs")
# What `_functions` adds to the settings, and a traced call brings through here a second time.
_ADDED = ("compute_dtype", "_metrics", "_outputs")


def sort_keywords(interface: Interface, inputs: Tensors, keywords: dict[str, Any]) -> Settings:
    """Adds the tensors to `inputs`, which holds the required ones, and returns the rest."""
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            raise _not_a_tensor(name, value)
    settings: Settings = {}
    for name, value in keywords.items():
        if value is None:
            continue
        if name in interface.plain_tensors and isinstance(value, Tensor):
            inputs[name] = value
        elif name in interface.plain_settings and type(value) in _PLAIN_TYPES:
            settings[name] = value
        else:
            _take(interface, plain_name(name), value, inputs, settings)
    return settings


def _not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} is a {type(value).__name__}; wanted a tensor")


def _take(interface: Interface, name: str, value: Any, inputs: Tensors, settings: Settings) -> None:
    if name in FLAGS and isinstance(value, str):
        value = _parse_flag(name, value)
    has_surrogate = "surrogate" in interface.keywords
    if name in _ADDED:
        settings[name] = value
    elif name == "_surrogate_file" and has_surrogate:
        settings["surrogate"] = read_surrogate(Path(value))
    elif name.startswith(PARAMETER) and has_surrogate:
        settings[name] = _number(name, value)
    elif name not in interface.keywords:
        _refuse_or_ignore(interface, name, value, settings)
    elif name in interface.plain_tensors:
        if not isinstance(value, Tensor):
            raise _not_a_tensor(name, value)
        inputs[name] = value
    elif name in interface.optional and isinstance(value, Tensor):
        _take_tensor_setting(name, value, inputs, settings)
    elif name == "surrogate":
        if isinstance(value, os.PathLike) and torch.compiler.is_dynamo_compiling():
            # Dynamo cannot open a file, but the operator that it calls can.
            settings["_surrogate_file"] = str(value)
        else:
            settings[name] = read_surrogate(value)
    elif name == "surrogate_parameters":
        if not isinstance(value, Mapping):
            raise TypeError(f"surrogate_parameters is a {type(value).__name__}; wanted a dict")
        for parameter, number in value.items():
            settings[PARAMETER + parameter] = _number(PARAMETER + parameter, number)
    elif name == "outputs":
        settings["_outputs"] = value if isinstance(value, str) else " ".join(value)
    else:
        settings[name] = value if name in _OBJECTS else _number(name, value)


def _parse_flag(name: str, text: str) -> bool | str:
    """To Python, the text "false" would be true."""
    word = plain_name(text)
    if word == "backward" and name == "inplace":
        return word
    if word not in ("true", "yes", "1", "false", "no", "0"):
        raise ValueError(f"{name} is {text!r}; wanted true or false")
    return word in ("true", "yes", "1")


def _take_tensor_setting(name: str, value: Tensor, inputs: Tensors, settings: Settings) -> None:
    """A setting that the library can also read from a tensor, without waiting for the device."""
    token_ids = inputs["seeds" if "seeds" in inputs else "token_ids"]
    if TENSORS[name]["shape"] == "scalar":
        if value.is_cpu and not token_ids.is_cpu:
            settings[name] = _number(name, value)
        else:
            inputs[name] = value.reshape(()) if value.ndim > 1 and value.numel() == 1 else value
    elif value.numel() == 1 and value.is_cpu:
        settings[name] = _number(name, value)
    else:
        _refuse_gradient(name, value)
        inputs[name] = value.reshape(()).expand(token_ids.shape) if value.numel() == 1 else value


def _refuse_gradient(name: str, value: Tensor) -> None:
    # A tensor setting of the loss has always been taken for a constant.
    is_constant = name in TENSORS and TENSORS[name]["shape"] == "scalar"
    if value.requires_grad and torch.is_grad_enabled() and not is_constant:
        raise ValueError(f"{name} requires a gradient, and would get none; detach it")


def _number(name: str, value: Any) -> Any:
    """Text stays text, for the library to parse."""
    if isinstance(value, torch.SymFloat):
        # Of all that a graph can do with a symbolic float, only arithmetic keeps it symbolic.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, (str, int, float, torch.SymInt)):
        return value
    if not isinstance(value, Tensor):
        return to_number(name, value)
    if value.numel() != 1:
        raise TypeError(f"{name} has shape {list(value.shape)}; wanted a number or one element")
    _refuse_gradient(name, value)
    if is_tracing():
        return value.detach().reshape(())
    require_storage(name, value)
    return value.item()


def _refuse_or_ignore(interface: Interface, name: str, value: Any, settings: Settings) -> None:
    """For a keyword that this function does not have."""
    if name in _SAMPLERS_ALONE:
        raise ValueError(f"{name} is for the samplers; pass the support_ids that they return")
    if "seeds" in interface.required and (name in SETTINGS or name in OPTIONS):
        advice = "; with a split vocabulary, gather the logits" if name == "process_group" else ""
        raise TypeError(f"{interface.name} does not take {name}{advice}")
    if name in ("gradient_tolerance", "gradient_work"):
        raise TypeError(f"{name} is for the operations on hidden states, which do the GEMMs")
    if isinstance(value, Tensor) and name not in SETTINGS:
        tensors = ", ".join(interface.required + interface.optional)
        raise TypeError(f"{interface.name} has no tensor {name}; it has {tensors}")
    if name.startswith(PARAMETER):
        name = "surrogate"
    if name not in SETTINGS and name not in OPTIONS:
        raise unknown_keyword(name, interface.keywords)
    if name in OPTIONS and isinstance(value, (int, dict)) and not value:
        return
    if name == "inplace":
        raise TypeError("inplace is for the operations on logits")
    if interface.operation.endswith("logprobs") and (name in SETTINGS or "surrogate" in name):
        raise TypeError(f"{name} is a setting of the loss, and log-probs have no use for it")
    if name in _OBJECTS or name == "outputs":
        raise TypeError(f"{interface.name} does not take {name}")
    if torch.compiler.is_dynamo_compiling():
        # Dynamo cannot warn, but the operator that it calls can.
        settings[name] = _number(name, value)
        return
    advice = "; pass it to group_advantages" if name in SETTINGS else ""
    warnings.warn(f"{interface.name} ignores {name}{advice}", stacklevel=6)
