"""What the samplers give, and which of that a call asks for."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from grpojit._layout import LIST_LENGTHS, Wanted
from grpojit._request import Request
from grpojit._settings import Settings


class Samples(NamedTuple):
    """Each row's draw. All describe the distribution that was drawn from, and have no gradient.

    Attributes:
        token_ids: The drawn id, as int64.
        logprobs: Its log-prob, in fp32.
        entropy: The entropy, in fp32.
        support_ids: With `max_support`: the ids that could be drawn, as int32, best first and
            padded with -1.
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


def wanted_samples(settings: Settings) -> Wanted:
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


def draw(request: Request) -> Sequence[Tensor]:
    request.cast_head()
    operation = "linear_sample" if request.linear else "sample"
    inputs = request.inputs
    if not request.eager:
        inputs = {name: tensor.detach() for name, tensor in inputs.items()}
    return request.call(operation, inputs, wanted_samples(request.settings), request.settings)
