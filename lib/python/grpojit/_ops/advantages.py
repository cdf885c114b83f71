"""From rewards to advantages."""

from __future__ import annotations

from typing import TypedDict

import torch
from torch import Tensor

from grpojit._torch.operation import Operation


class _Keywords(TypedDict):
    group_size: int | Tensor | None
    group_offsets: Tensor | None
    advantage_estimator: str | None
    advantage_epsilon: float | Tensor | None
    keep_lone_rewards: bool | None
    validate: bool | None


_ADVANTAGES = Operation(
    "group_advantages", "group_advantages", _Keywords, lambda *_: (("advantages", torch.float32),)
)


def group_advantages(
    rewards: Tensor,
    group_size: int | Tensor | None = None,
    *,
    group_offsets: Tensor | None = None,
    estimator: str | None = "grpo",
    epsilon: float | Tensor | None = 1e-4,
    keep_lone_rewards: bool | None = False,
    validate: bool | None = False,
) -> Tensor:
    """Advantages in fp32, from rewards whose groups lie one after another.

    Give `group_size`, or `group_offsets` for uneven groups. docs/objectives.md has the estimators.
    """
    keywords: _Keywords = {
        "group_size": group_size,
        "group_offsets": group_offsets,
        "advantage_estimator": estimator,
        "advantage_epsilon": epsilon,
        "keep_lone_rewards": keep_lone_rewards,
        "validate": validate,
    }
    (advantages,), _ = _ADVANTAGES.run({"rewards": rewards}, keywords)
    return advantages
