"""Numbers for each token: its log-prob, the entropy, and further statistics of the head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from grpojit._keywords import Batch, FromHidden, FromLogits, Transform, spelled_out
from grpojit._native.settings import Settings
from grpojit._native.values import plain_name
from grpojit._torch import autograd, calls
from grpojit._torch.autograd import Gradients
from grpojit._torch.layout import Wanted
from grpojit._torch.memory import Tensors
from grpojit._torch.operation import DIFFERENTIABLE_OUTPUTS, Operation, by_name
from grpojit._torch.request import Request


class _Logprobs(Batch, Transform, total=False):
    entropy_over: str | None


class _Stats(_Logprobs, total=False):
    score_ids: Tensor | None
    score_offsets: Tensor | None
    outputs: Sequence[str] | None


class LogprobsKeywords(_Logprobs, FromLogits): ...


class LinearLogprobsKeywords(_Logprobs, FromHidden): ...


class StatsKeywords(_Stats, FromLogits): ...


class LinearStatsKeywords(_Stats, FromHidden): ...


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


DEFAULT_STATS: Wanted = (("logprobs", torch.float32), ("entropy", torch.float32))


def _wanted(inputs: Tensors, settings: Settings) -> Wanted:
    """In the order of `TokenStats`. To give `score_ids` is to ask for their log-probs."""
    if "outputs" not in settings and "score_ids" not in inputs:
        return DEFAULT_STATS
    fields = TokenStats._fields
    names = [plain_name(name) for name in settings.get("outputs", "logprobs entropy").split()]
    for name in names:
        if name not in fields:
            raise ValueError(f"outputs has {name!r}; wanted some of {', '.join(fields)}")
    if "score_ids" in inputs:
        names.append("score_logprobs")
    elif "score_logprobs" in names:
        raise ValueError("outputs has 'score_logprobs', so score_ids is needed")
    if not names:
        raise ValueError(f"outputs is empty; wanted some of {', '.join(fields)}")
    return tuple(
        (name, torch.bool if name == "is_top1" else torch.float32)
        for name in fields
        if name in names
    )


class _TokenStats(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *_leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients_wanted = request.gradients_wanted(before_factor=False)
        if request.differentiable == ["hidden"]:
            request.settings = request.settings | {"_frozen_head": True}
        results, wanted = request.forward(calls.PLANNED if request.linear else 0), request.wanted
        outputs, state = results[: len(wanted)], results[len(wanted) :]
        if wanted is not DEFAULT_STATS:
            named = zip(wanted, outputs)
            ctx.mark_non_differentiable(
                *(output for (name, _), output in named if name not in DIFFERENTIABLE_OUTPUTS)
            )
        return *outputs, autograd.save(ctx, request, *state)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, upstream: Gradients) -> tuple[Tensor | None, Gradients]:
        request = ctx.request
        given = {
            f"grad_{name}": gradient
            for (name, _), gradient in zip(request.wanted, upstream)
            if gradient is not None and name in DIFFERENTIABLE_OUTPUTS
        }
        if not given:
            return None, [None] * len(ctx.gradients_wanted)
        return autograd.run_backward(ctx, given)


_LOGPROBS = Operation("logprobs", "logprobs", LogprobsKeywords, _wanted, _TokenStats)
_STATS = Operation("token_stats", "logprobs", StatsKeywords, _wanted, _TokenStats)
_LINEAR_LOGPROBS = Operation(
    "linear_logprobs", "linear_logprobs", LinearLogprobsKeywords, _wanted, _TokenStats
)
LINEAR_STATS = Operation(
    "linear_token_stats", "linear_logprobs", LinearStatsKeywords, _wanted, _TokenStats
)


@spelled_out(LogprobsKeywords)
def logprobs(
    logits: Tensor, token_ids: Tensor, **keywords: Unpack[LogprobsKeywords]
) -> tuple[Tensor, Tensor]:
    """Each token's log-prob and its position's entropy, in fp32 and differentiable.

    `logits` is [B, T, V] or [N, V], and position t predicts `token_ids[t]`. None stands for a
    keyword's default, and docs/objectives.md has the formulas.
    """
    (chosen, entropy), _ = _LOGPROBS.run({"logits": logits, "token_ids": token_ids}, keywords)
    return chosen, entropy


@spelled_out(LinearLogprobsKeywords)
def linear_logprobs(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, **keywords: Unpack[LinearLogprobsKeywords]
) -> tuple[Tensor, Tensor]:
    """`logprobs` of `hidden @ weight.T + bias`, within `workspace_limit` bytes."""
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids}
    (chosen, entropy), _ = _LINEAR_LOGPROBS.run(inputs, keywords)
    return chosen, entropy


@spelled_out(StatsKeywords)
def token_stats(logits: Tensor, token_ids: Tensor, **keywords: Unpack[StatsKeywords]) -> TokenStats:
    """Like `logprobs`, with a choice of `outputs`, and the log-probs of `score_ids`."""
    return TokenStats(**by_name(*_STATS.run({"logits": logits, "token_ids": token_ids}, keywords)))


@spelled_out(LinearStatsKeywords)
def linear_token_stats(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, **keywords: Unpack[LinearStatsKeywords]
) -> TokenStats:
    """`token_stats` of `hidden @ weight.T + bias`, within `workspace_limit` bytes."""
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids}
    return TokenStats(**by_name(*LINEAR_STATS.run(inputs, keywords)))
