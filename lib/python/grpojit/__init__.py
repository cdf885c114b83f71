"""GRPO kernels for PyTorch, specialised at run time. See docs/python.md."""

import importlib.util

from grpojit._native import abi as _abi
from grpojit._native.service import Prewarm, counters, prewarm

__version__: str = _abi.version().decode()
__all__ = ["Prewarm", "counters", "prewarm"]

if importlib.util.find_spec("torch") is not None:
    from grpojit._models.share import share_prefixes
    from grpojit._ops.advantages import group_advantages
    from grpojit._ops.attention import tree_attention
    from grpojit._ops.cross_entropy import cross_entropy, linear_cross_entropy
    from grpojit._ops.divergence import divergence, linear_divergence, linear_divergence_loss
    from grpojit._ops.logprobs import (
        TokenStats,
        linear_logprobs,
        linear_token_stats,
        logprobs,
        token_stats,
    )
    from grpojit._ops.loss import grpo_loss, linear_grpo_loss
    from grpojit._ops.sample import WHOLE_VOCABULARY, Samples, linear_sample, sample
    from grpojit._ops.tree import PrefixTree, micro_batches, prefix_tree

    __all__ += ["group_advantages", "grpo_loss", "linear_grpo_loss"]
    __all__ += ["cross_entropy", "linear_cross_entropy"]
    __all__ += ["divergence", "linear_divergence", "linear_divergence_loss"]
    __all__ += ["TokenStats", "linear_logprobs", "linear_token_stats", "logprobs", "token_stats"]
    __all__ += ["WHOLE_VOCABULARY", "Samples", "linear_sample", "sample"]
    __all__ += ["PrefixTree", "micro_batches", "prefix_tree"]
    __all__ += ["share_prefixes"]
    __all__ += ["tree_attention"]
else:

    def __getattr__(name: str) -> object:
        raise AttributeError(f"grpojit has no {name} while PyTorch is not installed")
