"""What regrouping must know of verl's PPO loss, which verl's own code computes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo import core_algos
from verl.utils import tensordict_utils
from verl.workers.utils.losses import ppo_loss

# What the loss reads for each token of a response.
_FIELDS = ("response_mask", "old_log_probs", "advantages", "rollout_is_weights", "ref_log_prob")
_COUNTS = ("dp_size", "batch_num_tokens", "global_batch_size")
# These are sums over sequences, and divide only by counts of the whole mini-batch.
_SUMS = {"vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "cispo", "dro", "bypass_mode"}

OUTPUTS = ("log_probs", "entropy")

Fields = dict[str, Any]


class Evaluated(NamedTuple):
    loss: Tensor
    metrics: dict[str, Any]
    # By the log-probs, and by the entropies if it has a bonus for them. None unless asked for.
    gradient: Any


def setting(data: Any, name: str, default: Any = False) -> Any:
    return tensordict_utils.get_non_tensor_data(data, name, default)


def _config_of(loss_function: Any) -> Any:
    if not isinstance(loss_function, functools.partial) or loss_function.func is not ppo_loss:
        return None
    return loss_function.keywords.get("config", next(iter(loss_function.args), None))


def why_not_a_sum(loss_function: Any, data: Any) -> str | None:
    """None if a sequence's gradient is the same in any micro-batch."""
    config = _config_of(loss_function)
    if config is None:
        return "its loss is not verl's ppo_loss"
    mode = config.policy_loss.get("loss_mode", "vanilla")
    if mode not in _SUMS or core_algos.get_policy_loss_fn(mode).__module__ != core_algos.__name__:
        return f"the loss {mode} is not known to be a sum over sequences"
    correction = config.policy_loss.get("rollout_correction", None) or {}
    if mode == "bypass_mode" and correction.get("rollout_is_batch_normalize", False):
        return "rollout_is_batch_normalize divides by a micro-batch's mean"
    by_width = config.loss_agg_mode == "seq-mean-token-sum-norm" and not config.loss_scale_factor
    if by_width and data["response_mask"].is_nested:
        return "without a loss_scale_factor, its loss divides by a micro-batch's longest response"
    if setting(data, "global_batch_size", None) is None:
        return "it has no global_batch_size"
    return None


class Loss:
    """verl's loss for one mini-batch, on any of its sequences."""

    def __init__(self, loss_function: Any, data: Any, group: Any) -> None:
        self._function, self._group = loss_function, group
        self._counts = {name: setting(data, name) for name in _COUNTS}
        mask = data["response_mask"]
        # One aggregation divides by it.
        self._padded_width = 0 if mask.is_nested else mask.shape[1]
        config = _config_of(loss_function)
        has_bonus = bool(config.entropy_coeff and setting(data, "calculate_entropy"))
        # A zero gradient for the entropy would cost the head some work.
        self._differentiated = 1 + has_bonus
        self._always_learns = (
            has_bonus
            or bool(config.use_kl_loss and config.kl_loss_coef)
            or config.policy_loss.get("loss_mode", "vanilla") == "dro"
        )

    @staticmethod
    def fields_of(batch: Any) -> list[Fields]:
        """For each sequence, without padding."""
        responses = batch["responses"]
        if responses.is_nested:
            lengths = responses.offsets().diff()
        else:
            lengths = batch["attention_mask"][:, -responses.shape[1] :].sum(1)
        rows: list[Fields] = [{} for _ in lengths]
        for name in (name for name in _FIELDS if name in batch):
            field = batch[name]
            values = (field.values() if field.is_nested else field).detach().float().cpu().numpy()
            lines = np.split(values, field.offsets()[1:-1].tolist()) if field.is_nested else values
            for row, line, length in zip(rows, lines, lengths.tolist(), strict=True):
                row[name] = line[:length]
        return rows

    def learns(self, row: Fields) -> bool:
        counted = row["response_mask"] != 0
        return bool((counted if self._always_learns else row["advantages"][counted]).any())

    def __call__(self, rows: Sequence[Fields], scores: Tensor, differentiate: bool) -> Evaluated:
        """`scores` is [outputs, tokens], with the rows' responses end to end."""
        lengths = np.array([len(row["advantages"]) for row in rows])
        width = max(self._padded_width, int(lengths.max()))
        live = np.arange(width) < lengths[:, None]
        fields = {name: np.zeros(live.shape, np.float32) for name in rows[0]}
        for name, padded in fields.items():
            padded[live] = np.concatenate([row[name] for row in rows])
        # The loss finds the responses by these. On the host, they make it wait for nothing.
        ones = torch.ones(len(rows), 1 + width, dtype=torch.bool)
        batch = TensorDict(
            {name: torch.from_numpy(padded).to(scores.device) for name, padded in fields.items()}
            | {"attention_mask": ones, "prompts": ones[:, :1], "responses": ones[:, 1:]},
            batch_size=[len(rows)],
        )
        tensordict_utils.assign_non_tensor(batch, **self._counts)
        leaves = scores.detach().requires_grad_(differentiate)
        places = torch.from_numpy(np.flatnonzero(np.pad(live, ((0, 0), (0, 1))))).to(scores.device)
        spread = leaves.new_zeros(len(leaves), ones.numel()).index_copy(1, places, leaves)
        output = dict(zip(OUTPUTS, spread))
        loss, metrics = self._function(model_output=output, data=batch, dp_group=self._group)
        if not differentiate:
            return Evaluated(loss, metrics, None)
        return Evaluated(
            loss, metrics, torch.autograd.grad(loss, leaves)[0][: self._differentiated]
        )
