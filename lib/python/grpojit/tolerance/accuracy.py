"""A rollout's gradients in float64, and how far others are from them."""

from typing import NamedTuple

import torch
from torch import Tensor

from grpojit.tolerance.rollout import Rollout

_ADAM_EPSILON = 1e-8
_CHUNK_ROWS = 512


class Gradients(NamedTuple):
    hidden: Tensor
    weight: Tensor | None = None


def token_weights(rollout: Rollout) -> Tensor:
    """The derivative of the on-policy, token-mean loss by each token's log-prob."""
    live = rollout.mask != 0
    return -rollout.advantages[:, None] * live / live.sum()


def reference_gradients(rollout: Rollout) -> Gradients:
    live = rollout.mask != 0
    hidden, weight = (
        each.double().requires_grad_() for each in (rollout.hidden[live], rollout.weight)
    )
    rows = hidden, rollout.token_ids[live], token_weights(rollout)[live]
    for states, ids, factors in zip(*(each.split(_CHUNK_ROWS) for each in rows)):
        logprobs = (states @ weight.T).log_softmax(-1).gather(-1, ids[:, None])[:, 0]
        (logprobs * factors).sum().backward()
    grad_hidden = torch.zeros_like(rollout.hidden, dtype=torch.float64)
    grad_hidden[live] = hidden.grad
    return Gradients(grad_hidden, weight.grad)


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())


def first_adam_step(gradient: Tensor) -> Tensor:
    """In units of the learning rate. Every coordinate counts alike, so rare ids weigh fully."""
    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    return gradient / (gradient.abs() + _ADAM_EPSILON)
