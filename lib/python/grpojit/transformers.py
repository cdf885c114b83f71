"""grpojit's sampler inside transformers' `model.generate`. See docs/python.md."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers import LogitsProcessor
from typing_extensions import Unpack

from grpojit._keywords import spelled_out
from grpojit._ops.sample import SAMPLE, Filters, Samples, sample

__all__ = ["SamplingProcessor"]


class SamplingProcessor(LogitsProcessor):
    """Draws each token of one `generate`, and leaves that id as the only one to choose."""

    @spelled_out(Filters)
    def __init__(self, seeds: Tensor | None = None, **filters: Unpack[Filters]) -> None:
        """`seeds` has an int64 for each row, by default from PyTorch's generator.

        The keywords are those of `grpojit.sample`.
        """
        if "positions" in filters:
            raise TypeError("the processor counts the positions itself")
        SAMPLE.check(filters)
        self._seeds, self._filters = seeds, filters
        self._prompt_length = 0
        self._steps: list[Samples] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rows, length = input_ids.shape
        if not self._steps:
            self._prompt_length = length
            seeds = torch.randint(1 << 62, (rows,)) if self._seeds is None else self._seeds
            self._seeds = torch.as_tensor(seeds, device=scores.device)
        if length != self._prompt_length + len(self._steps):
            raise RuntimeError(
                "a SamplingProcessor draws one token at a time, for one call of generate; make a"
                " new one for each call, and use no assistant model"
            )
        positions = torch.full_like(self._seeds, len(self._steps))
        drawn = sample(scores, self._seeds, positions=positions, **self._filters)
        self._steps.append(drawn)
        return torch.full_like(scores, -torch.inf).scatter_(1, drawn.token_ids[:, None], 0.0)

    def samples(self, sequences: Tensor) -> Samples:
        """The draws, as [B, T, ...], of the T new tokens in the `sequences` that `generate` gave.

        After the end of a row its ids are `generate`'s padding, and the other fields mean nothing.
        """
        token_ids = sequences[:, self._prompt_length :]
        # `generate` may run a step more than it returns.
        steps = self._steps[: token_ids.shape[1]]
        if steps and token_ids.shape == (len(steps[0].token_ids), len(steps)):
            fields = [None if each[0] is None else torch.stack(each, 1) for each in zip(*steps)]
            drawn = Samples._make(fields)
            # From the first id that was not drawn, a row may hold nothing but its padding.
            ended = (drawn.token_ids != token_ids).cumsum(1) > 0
            if (~ended | (token_ids == token_ids[:, -1:])).all():
                return drawn._replace(token_ids=token_ids)
        raise ValueError(
            "these sequences are not what this processor drew; it must be the last of the"
            " logits_processor list, and cannot serve a beam search"
        )
