"""Importing this module puts `grpojit.verl` under verl's engines. See docs/verl.md."""

import functools
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from verl.utils.device import get_device_name

import grpojit.verl
from grpojit._drop_ins import unserved_name
from grpojit._native.values import to_flag
from grpojit._ops.logprobs import LINEAR_STATS

# verl's fused kernels are chosen to save memory, so by default ours keep to as little.
_DEFAULT_LIMIT = 512 << 20

_log = logging.getLogger(__name__)
# verl sets the root logger to WARNING, which would hide the one line that says we are on.
_log.setLevel(logging.INFO)


def _from_environment(option: str, check: Callable[[str], Any] | None = None) -> Any:
    variable = f"GRPOJIT_VERL_{option.upper()}"
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    try:
        return check(text) if check else LINEAR_STATS.check({option: text}).get(option)
    except ValueError as error:
        raise ValueError(f"{variable} is {text!r}: {error}") from None


def _logprobs_from_logits(logits: Any, labels: Any, inplace_backward: bool = True) -> Any:
    """Never in place: verl allows that even where a distillation loss has saved the logits."""
    return grpojit.verl.logprobs_from_logits(logits, labels, inplace_backward=False)


def _rebind(name: str, stock: object, ours: object) -> None:
    """Reaches the modules that have imported the name too. Later imports get it from its home."""
    for module in list(sys.modules.values()):
        # Through the dict, since a lazy module would import something to answer `getattr`.
        names = getattr(module, "__dict__", {})
        if names.get(name) is stock:
            names[name] = ours


def _install() -> None:
    if device := unserved_name(get_device_name()):
        warnings.warn(f"grpojit has no kernels for {device}, so verl keeps its own", stacklevel=2)
        return
    tolerance, limit = map(_from_environment, ("gradient_tolerance", "workspace_limit"))
    shares = _from_environment("share_prefixes", functools.partial(to_flag, "share_prefixes"))
    # Every name is found before any is replaced, so that a failure leaves verl as it was.
    try:
        from grpojit.verl import _engine, _head

        ours = {
            "utils.torch_functional.logprobs_from_logits": _logprobs_from_logits,
            "utils.experimental.torch_functional.FusedLinearForPPO": grpojit.verl.FusedLinearForPPO,
            "utils.kernel.linear_cross_entropy.linear_cross_entropy": (
                grpojit.verl.linear_cross_entropy
            ),
            "models.transformers.monkey_patch.patch_forward_with_backends": _head.add_fused_forward,
        }
        places = [f"verl.{path}".rsplit(".", 1) for path in ours]
        stock = {name: getattr(importlib.import_module(home), name) for home, name in places}
    except (ImportError, AttributeError) as error:
        raise ImportError(f"grpojit.verl_plugin is written for verl 0.9.1: {error}") from error
    grpojit.verl.gradient_tolerance, grpojit.verl.workspace_limit = tolerance or 0.0, limit
    # A tolerance saves work only where all of the scores are kept.
    grpojit.verl._preferred_limit = None if tolerance else _DEFAULT_LIMIT
    for name, replacement in zip(stock, ours.values(), strict=True):
        _rebind(name, stock[name], replacement)
    _engine.install(shares=shares is not False)
    _log.info("grpojit %s replaced %s", grpojit.__version__, ", ".join(stock))


_install()
