"""GRPO kernels for PyTorch, specialised at run time. See docs/python.md."""

import importlib.util

from grpojit._abi import version as _version
from grpojit._service import Prewarm, counters
from grpojit._signatures.prewarm import prewarm

__version__ = _version()
__all__ = ["Prewarm", "counters", "prewarm"]

_NEEDING_TORCH = [
    "Samples",
    "TokenStats",
    "group_advantages",
    "grpo_loss",
    "linear_grpo_loss",
    "linear_logprobs",
    "linear_sample",
    "linear_token_stats",
    "logprobs",
    "sample",
    "token_stats",
]

if importlib.util.find_spec("torch") is not None:
    from grpojit._samples import Samples as Samples
    from grpojit._signatures.logprobs import linear_logprobs as linear_logprobs
    from grpojit._signatures.logprobs import linear_token_stats as linear_token_stats
    from grpojit._signatures.logprobs import logprobs as logprobs
    from grpojit._signatures.logprobs import token_stats as token_stats
    from grpojit._signatures.losses import group_advantages as group_advantages
    from grpojit._signatures.losses import grpo_loss as grpo_loss
    from grpojit._signatures.losses import linear_grpo_loss as linear_grpo_loss
    from grpojit._signatures.samplers import linear_sample as linear_sample
    from grpojit._signatures.samplers import sample as sample
    from grpojit._token_stats import TokenStats as TokenStats

    __all__ += _NEEDING_TORCH
else:

    def __getattr__(name: str) -> object:
        reason = (
            "needs PyTorch, which is not installed" if name in _NEEDING_TORCH else "does not exist"
        )
        raise AttributeError(f"grpojit.{name} {reason}")
