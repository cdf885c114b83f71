"""What regrouping must know of the losses of GRPO and RLOO, which TRL's own code computes."""

import collections
import copy
from collections.abc import Sequence
from typing import Any

import torch
import trl
from torch import Tensor

from grpojit._models.head import replaced

Batch = dict[str, Any]

# Any other input, such as an image, keeps stock's micro-batches.
KNOWN_INPUTS = {
    *("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask"),
    *("old_logps", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    *("advantages", "num_items_in_batch", "sampling_mask"),
}
# What each loss divides a micro-batch's sum by, beyond numbers that the whole step shares.
_DIVIDES_BY = {
    **dict.fromkeys(["rloo", "grpo", "sapo", "dr_grpo", "luspo"], "sequences"),
    **dict.fromkeys(["dapo", "cispo", "vespo"], "nothing"),
    "bnpo": "tokens",
}
_LOSS_METHODS = ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies")


def _loss_type(trainer: Any) -> str:
    return "rloo" if isinstance(trainer, trl.RLOOTrainer) else str(trainer.loss_type)


def is_sum_over_sequences(trainer: Any) -> bool:
    """Only TRL's own losses are known to be, and an MoE's balancing loss is not."""
    return (
        any(
            isinstance(trainer, kind)
            and all(
                getattr(getattr(trainer, name), "__func__", None) is getattr(kind, name)
                for name in _LOSS_METHODS
            )
            for kind in (trl.GRPOTrainer, trl.RLOOTrainer)
        )
        and _loss_type(trainer) in _DIVIDES_BY
        and not trainer.aux_loss_enabled
    )


def has_entropy_quantile(trainer: Any) -> bool:
    """Its threshold comes from all the tokens of one of stock's micro-batches."""
    return bool(getattr(trainer, "top_entropy_quantile", 1) < 1)


def learns_without_advantage(trainer: Any) -> bool:
    # RLOO's KL is part of the reward.
    return _loss_type(trainer) != "rloo" and bool(trainer.beta or trainer._entropy_bonus_enabled)


def denominators(trainer: Any, tokens: Sequence[int]) -> tuple[int, int]:
    """Of the policy's term and the entropy bonus, in a batch whose rows count these tokens."""
    counts = {"sequences": len(tokens), "tokens": max(sum(tokens), 1), "nothing": 1}
    return counts[_DIVIDES_BY[_loss_type(trainer)]], counts["tokens"]


def loss_of_scores(trainer: Any, batch: Batch, logps: Tensor, entropies: Tensor) -> Tensor:
    """TRL's loss, with its metrics, from scores that are known already."""
    with replaced(
        trainer, _get_per_token_logps_and_entropies=lambda *_, **__: (logps, entropies, None)
    ):
        loss: Tensor = trainer._compute_loss(None, batch)
    return loss


class _NoMetrics:
    """An accelerator that gathers zeros on the host, and so waits for no device and no rank."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, tensor: Tensor, **_: Any) -> Tensor:
        return torch.zeros_like(tensor, device="cpu")

    reduce = gather


def without_side_effects(trainer: Any) -> Any:
    """A copy whose loss logs nothing, and leaves the adaptive entropy bonus as it is."""
    silent = copy.copy(trainer)
    silent._metrics = collections.defaultdict(lambda: collections.defaultdict(list))
    silent.accelerator = _NoMetrics(trainer.accelerator)
    if has_entropy_quantile(trainer):
        silent.get_high_entropy_mask = trainer.get_high_entropy_mask
    return silent
