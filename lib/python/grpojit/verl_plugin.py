"""Importing this module puts `grpojit.verl` under verl's engines. See docs/trainers.md."""

import importlib
import logging
import os
import sys
import warnings
from typing import Any

from verl.utils.device import get_device_name

import grpojit.verl
from grpojit._drop_ins import unserved_name
from grpojit._ops.logprobs import LINEAR_STATS

# Each name that is replaced, and the module of verl that defines it.
_HOMES = {
    "logprobs_from_logits": "verl.utils.torch_functional",
    "FusedLinearForPPO": "verl.utils.experimental.torch_functional",
    "linear_cross_entropy": "verl.utils.kernel.linear_cross_entropy",
}
# verl's fused kernels are chosen to save memory, so by default ours keep to as little.
_DEFAULT_LIMIT = 512 << 20

_log = logging.getLogger(__name__)
# verl sets the root logger to WARNING, which would hide the one line that says we are on.
_log.setLevel(logging.INFO)


def _from_environment(option: str) -> Any:
    variable = f"GRPOJIT_VERL_{option.upper()}"
    text = os.environ.get(variable, "").strip()
    try:
        return LINEAR_STATS.check({option: text or None}).get(option)
    except ValueError as error:
        raise ValueError(f"{variable} is {text!r}: {error}") from None


def _stock(name: str) -> object:
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"grpojit.verl_plugin replaces {_HOMES[name]}.{name}, as verl 0.9.1 has it: {error}"
        ) from error


def _rebind(name: str, stock: object) -> list[str]:
    """Reaches the modules that have imported the name too. Later imports get it from its home."""
    holders = []
    for module_name, module in list(sys.modules.items()):
        # Through the dict, since a lazy module would import something to answer `getattr`.
        names = getattr(module, "__dict__", {})
        if names.get(name) is stock:
            names[name] = getattr(grpojit.verl, name)
            holders.append(module_name)
    return holders


def _install() -> None:
    if device := unserved_name(get_device_name()):
        warnings.warn(f"grpojit has no kernels for {device}, so verl keeps its own", stacklevel=2)
        return
    tolerance, limit = map(_from_environment, ("gradient_tolerance", "workspace_limit"))
    grpojit.verl.gradient_tolerance, grpojit.verl.workspace_limit = tolerance or 0.0, limit
    # A tolerance saves work only where all of the scores are kept.
    grpojit.verl._preferred_limit = None if tolerance else _DEFAULT_LIMIT
    # Every name is found before any is replaced, so that a failure leaves verl as it was.
    stock = {name: _stock(name) for name in _HOMES}
    replaced = [f"{name} in {', '.join(_rebind(name, each))}" for name, each in stock.items()]
    _log.info("grpojit %s replaced %s", grpojit.__version__, "; ".join(replaced))


_install()
