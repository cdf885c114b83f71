"""verl's log-prob functions, with its signatures. A label of -100 gives 0."""

from typing import Any

import torch
from torch import Tensor

from grpojit import linear_logprobs, logprobs
from grpojit._drop_ins import drop_in_autotune, whole

_IGNORED = -100

# Options of `linear_logprobs`, for the two fused heads. `verl_plugin` sets the first two.
workspace_limit: int | None = None
gradient_tolerance: float = 0.0
gradient_work: Tensor | None = None
# It stands for a missing `workspace_limit`, and rises for a call that cannot run in it.
_preferred_limit: int | None = None


def _head_options() -> dict[str, Any]:
    return {
        "workspace_limit": workspace_limit,
        "_preferred_limit": _preferred_limit,
        "gradient_tolerance": gradient_tolerance,
        "gradient_work": gradient_work,
        "autotune": drop_in_autotune(),
    }


def _whole(weight: Tensor, hidden: Tensor) -> Tensor:
    """A head that is its own FSDP2 unit is still sharded when verl reads it without a call."""
    if not hasattr(weight, "device_mesh"):
        return weight
    return whole(weight.to(hidden.device)).to(hidden.dtype)


class FusedLinearForPPO(torch.nn.Module):
    """Its arguments are taken and have no effect, as the planner picks the chunks."""

    def __init__(self, chunk_size: int = 512, impl_backend: str = "torch") -> None:
        super().__init__()
        self.chunk_size = chunk_size
        self.impl_backend = impl_backend

    def forward(
        self,
        hidden_states: Tensor,
        vocab_weights: Tensor,
        input_ids: Tensor,
        temperature: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = linear_logprobs(
            hidden_states,
            _whole(vocab_weights, hidden_states),
            input_ids.long(),
            mask=input_ids != _IGNORED,
            temperature=temperature,
            **_head_options(),
        )
        return chosen, entropy.to(hidden_states.dtype)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Flat log-probs, reduced if asked, and flat entropy.

    As in verl, a group's shards are even, and the caller sums the hidden gradient over them.
    """
    reducers = {"none": lambda values: values, "sum": torch.sum, "mean": torch.mean}
    if reduction.lower() not in reducers:
        raise ValueError(f"reduction is {reduction!r}; wanted none, sum or mean")
    shard: dict[str, Any] = {}
    if dist_process_group is not None:
        shard = {
            "process_group": dist_process_group,
            "vocab_offset": dist_process_group.rank() * len(weight),
            "vocab_size": dist_process_group.size() * len(weight),
            "sum_grad_hidden": False,
        }
    labels = labels.reshape(-1)
    chosen, entropy = linear_logprobs(
        hidden.flatten(0, -2),
        _whole(weight, hidden),
        labels,
        mask=labels != _IGNORED,
        temperature=temperature,
        **_head_options(),
        **shard,
    )
    return reducers[reduction.lower()](chosen), entropy


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """In fp32, for logits with any leading axes."""
    shape = logits.shape[:-1]
    if logits.ndim not in (2, 3):
        logits = logits.reshape(-1, logits.shape[-1])
    labels = labels.reshape(logits.shape[:-1])
    chosen, _ = logprobs(
        logits,
        labels,
        mask=labels != _IGNORED,
        inplace=inplace_backward,
        autotune=drop_in_autotune(),
    )
    return chosen.view(shape)
