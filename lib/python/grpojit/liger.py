"""Liger's GRPO and distillation losses, with its arguments, defaults and return values."""

import math
from typing import Any

import torch
from torch import Tensor

from grpojit import (
    grpo_loss,
    linear_cross_entropy,
    linear_divergence,
    linear_divergence_loss,
    linear_grpo_loss,
    linear_logprobs,
    logprobs,
)
from grpojit._drop_ins import (
    divergence_of_beta,
    drop_in_autotune,
    with_head_like_hidden,
    with_heads_like_hidden,
)
from grpojit._ops.loss import LINEAR_LOSS
from grpojit._torch.tracing import require

_CHOICES = {
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "importance_sampling_level": ("token", "sequence"),
}
_BY_GLOBAL_TOKENS = ("dapo", "cispo", "vespo")
# Liger does not clamp a log-ratio.
_UNCLAMPED: dict[str, Any] = {"log_ratio_min": -math.inf, "log_ratio_max": math.inf}


def _check_choices(settings: dict[str, Any]) -> None:
    for name, choices in _CHOICES.items():
        if settings[name] not in choices:
            raise ValueError(f"{name} is {settings[name]!r}; wanted one of {', '.join(choices)}")
    if settings["loss_type"] == "cispo" and (high := settings["epsilon_high"]) < 1:
        raise ValueError(
            f"epsilon_high is {high}, and under cispo it is the bound on the ratio itself, so it"
            " would cut every on-policy weight; pass 1 or more, such as TRL's 5"
        )


def _refuse_weights(name: str, mask: Tensor | None) -> None:
    """Liger weighs each token by its mask, and here all that is not 0 would count as 1."""
    if mask is not None and mask.dtype != torch.bool:
        require(
            ((mask == 0) | (mask == 1)).all(),
            ValueError,
            f"{name} holds values other than 0 and 1; to weigh tokens, pass token_weights to"
            " grpojit's own loss",
        )


def _tokens_per_rank(mask: Tensor, num_items_in_batch: Any) -> Any:
    """Liger counts over the default process group whenever there is one."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = torch.distributed.get_world_size() if distributed else 1
    if num_items_in_batch is not None:
        return num_items_in_batch / ranks
    if ranks == 1:
        return None
    count = (mask != 0).sum()
    torch.distributed.all_reduce(count)
    return count / ranks


def _normalisers(
    loss_type: str, mask: Tensor, positions: int, num_items_in_batch: Any, *, luspo_by_token: bool
) -> dict[str, Any]:
    if loss_type in _BY_GLOBAL_TOKENS:
        return {"num_items_in_batch": _tokens_per_rank(mask, num_items_in_batch)}
    if loss_type == "luspo" and luspo_by_token:
        lengths = (mask != 0).sum(1, keepdim=True)
        return {"token_weights": (lengths / (len(mask) * positions)).expand(mask.shape)}
    return {}


class LigerFusedLinearGRPOLoss(torch.nn.Module):
    """`compiled` and `chunk_size` are taken and have no effect.

    Liger lacks the last two arguments, which are those of `linear_grpo_loss`.
    """

    def __init__(
        self,
        beta: float = 0.04,
        compiled: bool = True,
        use_ref_model: bool = True,
        chunk_size: int = 1,
        epsilon_low: float = 0.2,
        epsilon_high: float = 0.2,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        sapo_temperature_pos: float = 1.0,
        sapo_temperature_neg: float = 1.05,
        temperature: float = 1.0,
        delta: float | None = None,
        use_bias_correction_kl: bool = False,
        vespo_k_pos: float = 2.0,
        vespo_lambda_pos: float = 3.0,
        vespo_k_neg: float = 3.0,
        vespo_lambda_neg: float = 2.0,
        *,
        gradient_tolerance: float = 0.0,
        gradient_work: Tensor | None = None,
    ) -> None:
        given = dict(locals())
        super().__init__()
        # Liger's names for these are ours.
        self._setting_names = [name for name in given if name in LINEAR_LOSS.kinds]
        settings = {name: given[name] for name in self._setting_names}
        settings |= LINEAR_LOSS.check(settings)
        _check_choices(settings)
        if loss_type == "dr_grpo" and max_completion_length is None:
            raise ValueError("dr_grpo needs max_completion_length")
        if settings["temperature"] == 0:
            raise ValueError("temperature is 0; wanted a number above 0")
        for name, value in settings.items():
            setattr(self, name, value)
        self.compiled, self.use_ref_model, self.chunk_size = compiled, use_ref_model, chunk_size

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Any = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.use_ref_model and ref_per_token_logps is None and ref_input is None:
            raise ValueError("use_ref_model is set, so ref_per_token_logps or ref_input is needed")
        _refuse_weights("attention_mask", attention_mask)
        has_kl = self.use_ref_model and self.beta != 0
        if has_kl and ref_per_token_logps is None:
            with torch.no_grad():
                ref_per_token_logps, _ = with_head_like_hidden(
                    linear_logprobs,
                    ref_input,
                    ref_weight,
                    selected_token_ids,
                    bias=ref_bias,
                    mask=attention_mask,
                    temperature=self.temperature,
                    autotune=drop_in_autotune(),
                )
        varies_by_token = (
            self.importance_sampling_level == "token"
            or self.beta != 0
            or (vllm_is_ratio is not None and vllm_is_ratio.numel() > len(vllm_is_ratio))
        )
        settings = {name: getattr(self, name) for name in self._setting_names}
        loss, metrics = with_head_like_hidden(
            linear_grpo_loss,
            _input,
            lin_weight,
            selected_token_ids,
            advantages,
            bias=bias,
            mask=attention_mask,
            old_logprobs=old_per_token_logps,
            ref_logprobs=ref_per_token_logps if has_kl else None,
            importance_weights=vllm_is_ratio,
            autotune=drop_in_autotune(),
            **_UNCLAMPED,
            **settings | {"beta": self.beta if has_kl else 0},
            **_normalisers(
                self.loss_type,
                attention_mask,
                attention_mask.shape[1],
                num_items_in_batch,
                luspo_by_token=varies_by_token,
            ),
        )
        if self.beta == 0:
            return loss, (metrics["clip_ratio"],)
        return loss, (metrics["kl"] if has_kl else loss.new_zeros(()), metrics["clip_ratio"])


class LigerFusedLinearJSD(torch.nn.Module):
    """`accum_dtype` is taken and has no effect, since all sums are in fp32."""

    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
        *,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index, self.temperature = jsd_beta, ignore_index, temperature
        self.accum_dtype, self.vocab_size = accum_dtype, vocab_size

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Any:
        return with_heads_like_hidden(
            linear_divergence_loss,
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            **divergence_of_beta(self.jsd_beta),
            mask=None if shift_labels is None else shift_labels != self.ignore_index,
            temperature=self.temperature,
            vocab_size=self.vocab_size,
        )[0]


class LigerFusedLinearJSDLoss(torch.nn.Module):
    """`compiled` and `chunk_size` are taken and have no effect.

    Liger lacks `vocab_size`, which is for heads that differ in their padding.
    """

    def __init__(
        self,
        weight_hard_loss: float = 0.5,
        weight_soft_loss: float = 0.5,
        beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        compiled: bool = True,
        chunk_size: int = 1024,
        return_soft_hard_loss: bool = False,
        *,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__()
        self.weight_hard_loss, self.weight_soft_loss = weight_hard_loss, weight_soft_loss
        self.beta, self.ignore_index, self.temperature = beta, ignore_index, temperature
        self.compiled, self.chunk_size = compiled, chunk_size
        self.return_soft_hard_loss, self.vocab_size = return_soft_hard_loss, vocab_size

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        heads = student_input, student_weight, teacher_input, teacher_weight
        mask = true_labels != self.ignore_index
        keywords = divergence_of_beta(self.beta) | {
            "bias": student_bias,
            "teacher_bias": teacher_bias,
            "mask": mask,
            "temperature": self.temperature,
            "vocab_size": self.vocab_size,
        }
        has_hard = self.weight_hard_loss != 0 or self.return_soft_hard_loss
        # Liger's cross-entropy has no temperature, so only at 1 are the log-probs the same.
        if has_hard and self.temperature == 1:
            each, _, chosen = with_heads_like_hidden(
                linear_divergence, *heads, token_ids=true_labels, **keywords
            )
            count = mask.sum().clamp(min=1)
            soft, hard = each.sum() / count, -chosen.sum() / count
        else:
            soft, _ = with_heads_like_hidden(linear_divergence_loss, *heads, **keywords)
            hard = self._cross_entropy(*heads[:2], true_labels, student_bias) if has_hard else 0
        loss = self.weight_soft_loss * soft + self.weight_hard_loss * hard
        return (loss, soft.detach(), hard.detach()) if self.return_soft_hard_loss else loss

    def _cross_entropy(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None
    ) -> Any:
        if self.vocab_size is not None:
            weight, bias = (
                weight[: self.vocab_size],
                bias if bias is None else bias[: self.vocab_size],
            )
        return with_head_like_hidden(
            linear_cross_entropy,
            hidden,
            weight,
            labels,
            bias=bias,
            ignore_index=self.ignore_index,
            autotune=drop_in_autotune(),
        )


def _with_last_position(tensor: Tensor | None) -> Tensor | None:
    """Masking the logits' extra position spares the copy that slicing costs their gradient."""
    return None if tensor is None else torch.nn.functional.pad(tensor, (0, 1))


def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    """From [B, T + 1, V] logits, the log-probs of the last T ids. It has no gradient."""
    first = input_ids.shape[1] - (logits.shape[1] - 1)
    if mask is not None:
        mask = mask[:, mask.shape[1] - (logits.shape[1] - 1) :]
    return logprobs(
        logits.detach()[:, :-1],
        input_ids[:, first:],
        mask=mask,
        temperature=temperature,
        autotune=drop_in_autotune(),
    )[0]


def _vespo_weight(
    log_ratio: Tensor,
    live: Tensor,
    advantages: Tensor,
    weights: Tensor | None,
    settings: dict[str, Any],
) -> Tensor:
    floor = math.log(1e-8)
    total = log_ratio.clamp(-20, 20).sum(1, keepdim=True)
    if weights is not None:
        log_weights = weights.log().clamp(floor, 20)
        total = total + (
            log_weights
            if weights.shape[1] == 1
            else log_weights.where(live, 0).sum(1, keepdim=True)
        )
    total = total.clamp(floor, 20)
    power = torch.where(advantages >= 0, settings["vespo_k_pos"], settings["vespo_k_neg"])
    rate = torch.where(
        advantages >= 0, settings["vespo_lambda_pos"], settings["vespo_lambda_neg"]
    ).clamp(min=1e-4)
    return (power * total - rate * total.expm1()).exp()


def _unreduced(
    chosen: Tensor,
    live: Tensor,
    advantages: Tensor,
    rollout: dict[str, Any],
    settings: dict[str, Any],
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each token's loss, KL and whether it was clipped. The kernels give only their sums."""
    old, weights = rollout["old_logprobs"], rollout["importance_weights"]
    advantages = advantages.float().view(-1, 1)
    if weights is not None:
        weights = weights.float().reshape(len(live), -1)
    log_ratio = (chosen - (chosen.detach() if old is None else old)).where(live, 0)
    if settings["importance_sampling_level"] == "sequence":
        ratio = (log_ratio.sum(1, keepdim=True) / live.sum(1, keepdim=True).clamp(min=1)).exp()
    else:
        ratio = log_ratio.exp()

    loss_type, high = settings["loss_type"], settings["epsilon_high"]
    clipped = torch.zeros_like(live)
    if loss_type == "cispo":
        gain = ratio.detach().clamp(max=high) * chosen * advantages
        clipped = (ratio > high) & (advantages > 0)
    elif loss_type == "sapo":
        sharpness = torch.where(
            advantages > 0, settings["sapo_temperature_pos"], settings["sapo_temperature_neg"]
        )
        gain = 4 / sharpness * torch.sigmoid(sharpness * (ratio - 1)) * advantages
    elif loss_type == "vespo":
        gain = (
            _vespo_weight(log_ratio.detach(), live, advantages, weights, settings)
            * chosen
            * advantages
        )
        weights = None
    else:
        least, most = 1 - settings["epsilon_low"], 1 + high
        capped = ratio.clamp(max=settings["delta"] or math.inf)
        gain = torch.minimum(capped * advantages, ratio.clamp(least, most) * advantages)
        clipped = ((ratio < least) & (advantages < 0)) | ((ratio > most) & (advantages > 0))
    loss = -gain if weights is None else -gain * weights.where(live, 0)

    kl = None
    if settings["beta"] != 0:
        excess = (rollout["ref_logprobs"] - chosen).where(live, 0)
        kl = (excess.expm1() - excess) * (ratio if settings["use_bias_correction_kl"] else 1)
        loss = loss + settings["beta"] * kl
    return loss.where(live, 0), None if kl is None else kl.detach(), (clipped & live).float()


def triton_grpo_loss(
    logits: Tensor,
    old_logp: Tensor | None,
    ref_logp: Tensor | None,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None = None,
    temperature: float = 0.9,
    beta: float = 0.04,
    eps_low: float = 0.2,
    eps_high: float = 0.4,
    inplace: bool = True,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    reduce: bool = False,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    num_items_in_batch: Any = None,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> tuple[Any, ...]:
    """From [B, T + 1, V] logits: (loss, metrics) if `reduce`, else (loss, KL, clipped) by token."""
    settings = {name: value for name, value in locals().items() if name in LINEAR_LOSS.kinds}
    settings |= {"epsilon_low": eps_low, "epsilon_high": eps_high, **_UNCLAMPED}
    # Only some losses divide by it.
    del settings["num_items_in_batch"]
    _check_choices(settings)
    if beta != 0 and ref_logp is None:
        raise ValueError(f"beta is {beta}, so ref_logp is needed")
    positions = completion_ids.shape[1]
    if logits.ndim != 3 or logits.shape[1] != positions + 1:
        raise ValueError(f"logits has shape {list(logits.shape)}; wanted [B, {positions + 1}, V]")
    if reduce or importance_sampling_level == "sequence" or loss_type == "vespo":
        _refuse_weights("completion_mask", completion_mask)
    live = (
        torch.ones_like(completion_ids, dtype=torch.bool)
        if completion_mask is None
        else completion_mask != 0
    )
    settings["max_completion_length"] = max_completion_length or positions
    token_ids, mask = _with_last_position(completion_ids), _with_last_position(live)
    rollout = {
        "old_logprobs": old_logp,
        "ref_logprobs": ref_logp if beta != 0 else None,
        "importance_weights": vllm_is_ratio,
    }

    if not reduce:
        chosen, _ = logprobs(
            logits,
            token_ids,
            mask=mask,
            temperature=temperature,
            inplace=inplace,
            autotune=drop_in_autotune(),
        )
        constants = {
            name: None if value is None else value.detach() for name, value in rollout.items()
        }
        return _unreduced(chosen[:, :-1], live, advantages, constants, settings)
    loss, metrics = grpo_loss(
        logits,
        token_ids,
        advantages,
        mask=mask,
        inplace=inplace and "backward",
        autotune=drop_in_autotune(),
        **{
            name: _with_last_position(value)
            if value is not None and value.shape == live.shape
            else value
            for name, value in rollout.items()
        },
        **settings,
        **_normalisers(loss_type, mask, positions, num_items_in_batch, luspo_by_token=True),
    )
    return loss, [metrics[name] for name in ("kl", "clip_ratio") if name in metrics]
