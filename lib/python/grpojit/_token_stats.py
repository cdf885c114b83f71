"""What the operations on tokens can give, and which of that a call asks for."""

from typing import NamedTuple

import torch
from torch import Tensor

from grpojit._layout import Tensors, Wanted
from grpojit._schema import TENSORS
from grpojit._settings import Settings, plain_name


class TokenStats(NamedTuple):
    """Numbers for each token, in fp32 unless noted. One that was not asked for is None.

    Attributes:
        logprobs: The log-prob of the token's id. Differentiable.
        entropy: The entropy at its position. Differentiable.
        log_sum_sq_probs: The log of the sum of the squared probabilities.
        mean_logits: The mean of the logits, after scale, softcap and temperature.
        is_top1: Whether the token's id is the argmax, as a bool.
        score_logprobs: The log-probs of `score_ids`, in its shape. Differentiable.
    """

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    score_logprobs: Tensor | None = None


_FIELDS = TokenStats._fields
DEFAULT_STATS: Wanted = (("logprobs", torch.float32), ("entropy", torch.float32))


def has_gradient(name: str) -> bool:
    return f"grad_{name}" in TENSORS


def wanted_stats(inputs: Tensors, settings: Settings) -> Wanted:
    """In the order of `TokenStats`. To give `score_ids` is to ask for their log-probs."""
    if "_outputs" not in settings and "score_ids" not in inputs:
        return DEFAULT_STATS
    names = [plain_name(name) for name in settings.get("_outputs", "logprobs entropy").split()]
    for name in names:
        if name not in _FIELDS:
            raise ValueError(f"outputs has {name!r}; wanted some of {', '.join(_FIELDS)}")
    if "score_ids" in inputs:
        names.append("score_logprobs")
    elif "score_logprobs" in names:
        raise ValueError("outputs has 'score_logprobs', so score_ids is needed")
    if not names:
        raise ValueError(f"outputs is empty; wanted some of {', '.join(_FIELDS)}")
    return tuple(
        (name, torch.bool if name == "is_top1" else torch.float32)
        for name in _FIELDS
        if name in names
    )
