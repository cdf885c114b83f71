"""Plain cross-entropy, which is REINFORCE with an advantage of 1."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from grpojit._keywords import FromHidden, FromLogits, Normalisers, Transform, spelled_out
from grpojit._native.values import hint, index_of, to_whole
from grpojit._ops.logprobs import linear_logprobs, logprobs
from grpojit._ops.loss import grpo_loss, linear_grpo_loss


class _CrossEntropy(Transform, Normalisers, total=False):
    data_parallel_group: ProcessGroup | None


class Keywords(_CrossEntropy, FromLogits): ...


class LinearKeywords(_CrossEntropy, FromHidden, total=False):
    accumulate_in_forward: bool | None


_REDUCTIONS = ("none", "mean", "sum")
_KNOWN = frozenset([*Keywords.__annotations__, *LinearKeywords.__annotations__])


def _cross_entropy(
    logprobs_of: Callable[..., Any],
    loss_of: Callable[..., Any],
    arguments: tuple[Tensor, ...],
    ignore_index: int,
    reduction: str,
    keywords: Mapping[str, Any],
) -> Tensor:
    for name in keywords:
        if name not in _KNOWN:
            raise TypeError(f"cross-entropy does not take {name}{hint(name, _KNOWN)}")
    target = arguments[-1]
    if not isinstance(target, Tensor) or target.is_floating_point():
        raise TypeError("target must be a tensor of ids; there are no soft targets")
    mask = target != to_whole("ignore_index", ignore_index)
    reduction = _REDUCTIONS[index_of("reduction", reduction, _REDUCTIONS)]
    if reduction == "none":
        return -logprobs_of(*arguments, mask=mask, **keywords)[0]
    if reduction == "sum" and keywords.get("num_items_in_batch") is not None:
        raise ValueError('num_items_in_batch divides the loss, so it needs reduction="mean"')
    # Tokens along one axis are one packed sequence.
    offsets = torch.arange(2, device=target.device) * len(target) if target.ndim == 1 else None
    return loss_of(
        *arguments,
        torch.ones((), dtype=torch.float32, device=target.device).expand(target.shape),
        mask=mask,
        cu_seqlens=offsets,
        loss_type="reinforce",
        aggregation=f"token_{reduction}",
        **keywords,
    )[0]


@spelled_out(Keywords)
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **keywords: Unpack[Keywords],
) -> Tensor:
    """`torch.nn.functional.cross_entropy` in fp32, for logits of shape [B, T, V] or [N, V].

    `reduction` is "mean", "sum" or "none". Nothing is shifted, and a mean of no tokens is 0.
    """
    return _cross_entropy(logprobs, grpo_loss, (logits, target), ignore_index, reduction, keywords)


@spelled_out(LinearKeywords)
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **keywords: Unpack[LinearKeywords],
) -> Tensor:
    """`cross_entropy` of `hidden @ weight.T + bias`, within `workspace_limit` bytes."""
    functions = linear_logprobs, linear_grpo_loss
    return _cross_entropy(*functions, (hidden, weight, target), ignore_index, reduction, keywords)
