"""The samplers."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from grpojit._keywords import Planning, Transform, spelled_out
from grpojit._native.settings import Settings
from grpojit._torch.layout import LIST_LENGTHS, Wanted
from grpojit._torch.memory import Tensors
from grpojit._torch.operation import Operation, by_name

# In a row of `support_ids`, it makes every operation take that row over the whole vocabulary.
WHOLE_VOCABULARY = 2**31 - 1


class Filters(Transform, Planning, total=False):
    allowed: Tensor | None
    top_k: int | Tensor | None
    top_p: float | Tensor | None
    min_p: float | Tensor | None
    max_support: int | None
    top_logprobs: int | None


class SampleKeywords(Filters, total=False):
    positions: Tensor | None


class LinearSampleKeywords(SampleKeywords, total=False):
    bias: Tensor | None


class Samples(NamedTuple):
    """Each row's draw. All describe the distribution that was drawn from, and have no gradient.

    Attributes:
        token_ids: The drawn id, as int64.
        logprobs: Its log-prob, in fp32.
        entropy: The entropy, in fp32.
        support_ids: With `max_support`: the ids that could be drawn, as int32, best first and
            padded with -1. If they do not fit, the last place holds `WHOLE_VOCABULARY`.
        support_sizes: With `max_support`: how many there were, even if that is more than it.
        top_ids: With `top_logprobs`: the best ids, as int64, padded with -1.
        top_logprobs: Their log-probs, and -inf at the padding.
    """

    token_ids: Tensor
    logprobs: Tensor
    entropy: Tensor
    support_ids: Tensor | None = None
    support_sizes: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None


def _wanted(_inputs: Tensors, settings: Settings) -> Wanted:
    wanted: Wanted = (
        ("token_ids", torch.int64),
        ("logprobs", torch.float32),
        ("entropy", torch.float32),
    )
    for keyword in LIST_LENGTHS.values():
        length = settings.get(keyword, 0)
        if not isinstance(length, (int, torch.SymInt)) or length < 0:
            raise ValueError(f"{keyword} is {length!r}; wanted a whole number, 0 or more")
    if "max_support" in settings:
        wanted += (("support_ids", torch.int32), ("support_sizes", torch.int32))
    if "top_logprobs" in settings:
        wanted += (("top_ids", torch.int64), ("top_logprobs", torch.float32))
    return wanted


SAMPLE = Operation("sample", "sample", SampleKeywords, _wanted)
_LINEAR_SAMPLE = Operation("linear_sample", "linear_sample", LinearSampleKeywords, _wanted)


@spelled_out(SampleKeywords)
def sample(logits: Tensor, seeds: Tensor, **keywords: Unpack[SampleKeywords]) -> Samples:
    """Draws a token for each row, with a log-prob that `logprobs` reproduces.

    `logits` is [N, V] or [B, T, V], and `seeds` has an int64 for each row. None stands for a
    keyword's default, and docs/sampling.md has the details.
    """
    return Samples(**by_name(*SAMPLE.run({"logits": logits, "seeds": seeds}, keywords)))


@spelled_out(LinearSampleKeywords)
def linear_sample(
    hidden: Tensor, weight: Tensor, seeds: Tensor, **keywords: Unpack[LinearSampleKeywords]
) -> Samples:
    """`sample` of `hidden @ weight.T + bias`, within `workspace_limit` bytes."""
    inputs = {"hidden": hidden, "weight": weight, "seeds": seeds}
    return Samples(**by_name(*_LINEAR_SAMPLE.run(inputs, keywords)))
