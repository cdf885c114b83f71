"""The signatures of the losses, and of the advantages."""

# Written by tools/python_signatures.py; do not edit.
# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from typing import Literal

from torch import Tensor
from torch.distributed import ProcessGroup

from grpojit import _functions
from grpojit._interfaces import implemented_by


@implemented_by(_functions.grpo_loss)
def grpo_loss(
    logits: Tensor,
    token_ids: Tensor,
    advantages: Tensor,
    *,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    importance_weights: Tensor | None = None,
    sampling_logprobs: Tensor | None = None,
    token_weights: Tensor | None = None,
    support_ids: Tensor | None = None,
    support_offsets: Tensor | None = None,
    surrogate_input: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
    loss_type: str | None = "dapo",
    aggregation: str | None = None,
    importance_sampling_level: str | None = "token",
    epsilon_low: float | Tensor | None = 0.2,
    epsilon_high: float | Tensor | None = 0.2,
    delta: float | Tensor | None = None,
    beta: float | Tensor | None = 0.0,
    kl_estimator: str | None = "k3",
    use_bias_correction_kl: bool | None = False,
    entropy_coef: float | Tensor | None = 0.0,
    top_entropy_quantile: float | Tensor | None = 1.0,
    off_policy_mask_threshold: float | Tensor | None = None,
    loss_scale: float | Tensor | None = 1.0,
    num_items_in_batch: float | Tensor | None = None,
    num_sequences: float | Tensor | None = None,
    world_size: float | Tensor | None = 1.0,
    max_completion_length: float | Tensor | None = None,
    cispo_floor: float | Tensor | None = 0.0,
    sapo_temperature_pos: float | Tensor | None = 1.0,
    sapo_temperature_neg: float | Tensor | None = 1.05,
    vespo_k_pos: float | Tensor | None = 2.0,
    vespo_lambda_pos: float | Tensor | None = 3.0,
    vespo_k_neg: float | Tensor | None = 3.0,
    vespo_lambda_neg: float | Tensor | None = 2.0,
    log_ratio_min: float | Tensor | None = -20.0,
    log_ratio_max: float | Tensor | None = 20.0,
    kl_aggregation: str | None = None,
    entropy_aggregation: str | None = None,
    count_empty_sequences: bool | None = True,
    token_level_kl_correction: bool | None = False,
    vespo_drop_zero_weights: bool | None = False,
    geo_mean_weight_epsilon: float | Tensor | None = 0.0,
    sampler_correction: str | None = "none",
    sampler_level: str | None = "token",
    sampler_ratio_min: float | Tensor | None = None,
    sampler_ratio_max: float | Tensor | None = None,
    surrogate: str | PathLike[str] | None = None,
    surrogate_parameters: Mapping[str, float | Tensor] | None = None,
    return_logprobs: bool | None = False,
    data_parallel_group: ProcessGroup | None = None,
    inplace: bool | Literal["backward"] | None = False,
    process_group: ProcessGroup | None = None,
    vocab_offset: int | Tensor | None = None,
    vocab_size: int | Tensor | None = None,
    sum_grad_hidden: bool | None = True,
    max_seqlen: int | Tensor | None = None,
    workspace_limit: int | Tensor | None = None,
    route: str | None = "auto",
    autotune: str | None = "default",
    allow_tf32: bool | None = False,
    validate: bool | None = False,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy loss, and a dict of its metrics. Only `logits` gets a gradient.

    None stands for a keyword's default. docs/objectives.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
        loss_type: One of dapo, bnpo, grpo, dr_grpo, luspo, cispo, vespo, dppo, reinforce, sapo,
            geo_mean.
        aggregation: One of token_mean, sequence_mean, sequence_sum, fixed_length, token_sum,
            micro_batch_token_mean, micro_batch_sequence_mean.
        importance_sampling_level: One of token, sequence, sequence_token.
        kl_estimator: One of k3, k3_clamped, k1, k2, abs, k3+, k3_clamped+, k1+, k2+, abs+.
        kl_aggregation: One of token_mean, sequence_mean, sequence_sum, fixed_length, token_sum,
            micro_batch_token_mean, micro_batch_sequence_mean.
        entropy_aggregation: One of token_mean, sequence_mean, sequence_sum, fixed_length,
            token_sum, micro_batch_token_mean, micro_batch_sequence_mean.
        sampler_correction: One of none, truncate, mask.
        sampler_level: One of token, sequence, geometric.
        surrogate: Your own surrogate: its C++ source, or the Path of a file.
        surrogate_parameters: The numbers that the surrogate reads, by name.
        return_logprobs: Adds `logprobs` and `entropy` to the metrics.
        data_parallel_group: Counts the batch's tokens and sequences over this group.
        inplace: Lets the gradient overwrite the logits; with "backward", not before the backward.
        process_group: The ranks that split the vocabulary.
        vocab_offset: The id of this rank's first column.
        vocab_size: Of the whole vocabulary, without its padding.
        sum_grad_hidden: Whether the ranks sum the hidden gradient.
        max_seqlen: With `cu_seqlens`: no sequence is longer.
        workspace_limit: The most bytes of workspace and saved state.
        route: One of auto, direct, fused, lean, portable, portable_lean, sparse.
        autotune: One of default, on, cached, off, background.
        allow_tf32: Lets a GPU round fp32 operands to TF32.
        validate: Waits for the device, and raises on a bad id or offset.
    """


@implemented_by(_functions.linear_grpo_loss)
def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    advantages: Tensor,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    importance_weights: Tensor | None = None,
    sampling_logprobs: Tensor | None = None,
    token_weights: Tensor | None = None,
    support_ids: Tensor | None = None,
    support_offsets: Tensor | None = None,
    surrogate_input: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
    loss_type: str | None = "dapo",
    aggregation: str | None = None,
    importance_sampling_level: str | None = "token",
    epsilon_low: float | Tensor | None = 0.2,
    epsilon_high: float | Tensor | None = 0.2,
    delta: float | Tensor | None = None,
    beta: float | Tensor | None = 0.0,
    kl_estimator: str | None = "k3",
    use_bias_correction_kl: bool | None = False,
    entropy_coef: float | Tensor | None = 0.0,
    top_entropy_quantile: float | Tensor | None = 1.0,
    off_policy_mask_threshold: float | Tensor | None = None,
    loss_scale: float | Tensor | None = 1.0,
    num_items_in_batch: float | Tensor | None = None,
    num_sequences: float | Tensor | None = None,
    world_size: float | Tensor | None = 1.0,
    max_completion_length: float | Tensor | None = None,
    cispo_floor: float | Tensor | None = 0.0,
    sapo_temperature_pos: float | Tensor | None = 1.0,
    sapo_temperature_neg: float | Tensor | None = 1.05,
    vespo_k_pos: float | Tensor | None = 2.0,
    vespo_lambda_pos: float | Tensor | None = 3.0,
    vespo_k_neg: float | Tensor | None = 3.0,
    vespo_lambda_neg: float | Tensor | None = 2.0,
    log_ratio_min: float | Tensor | None = -20.0,
    log_ratio_max: float | Tensor | None = 20.0,
    kl_aggregation: str | None = None,
    entropy_aggregation: str | None = None,
    count_empty_sequences: bool | None = True,
    token_level_kl_correction: bool | None = False,
    vespo_drop_zero_weights: bool | None = False,
    geo_mean_weight_epsilon: float | Tensor | None = 0.0,
    sampler_correction: str | None = "none",
    sampler_level: str | None = "token",
    sampler_ratio_min: float | Tensor | None = None,
    sampler_ratio_max: float | Tensor | None = None,
    gradient_tolerance: float | Tensor | None = 0.0,
    surrogate: str | PathLike[str] | None = None,
    surrogate_parameters: Mapping[str, float | Tensor] | None = None,
    return_logprobs: bool | None = False,
    data_parallel_group: ProcessGroup | None = None,
    grad_weight_buffer: Tensor | None = None,
    grad_bias_buffer: Tensor | None = None,
    gradient_work: Tensor | None = None,
    accumulate_in_forward: bool | None = False,
    gather_head: Callable[[], AbstractContextManager[object]] | None = None,
    process_group: ProcessGroup | None = None,
    vocab_offset: int | Tensor | None = None,
    vocab_size: int | Tensor | None = None,
    sum_grad_hidden: bool | None = True,
    max_seqlen: int | Tensor | None = None,
    workspace_limit: int | Tensor | None = None,
    route: str | None = "auto",
    autotune: str | None = "default",
    allow_tf32: bool | None = False,
    validate: bool | None = False,
) -> tuple[Tensor, dict[str, Tensor]]:
    """`grpo_loss` of `hidden @ weight.T + bias`, within `workspace_limit` bytes.

    None stands for a keyword's default. docs/objectives.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
        loss_type: One of dapo, bnpo, grpo, dr_grpo, luspo, cispo, vespo, dppo, reinforce, sapo,
            geo_mean.
        aggregation: One of token_mean, sequence_mean, sequence_sum, fixed_length, token_sum,
            micro_batch_token_mean, micro_batch_sequence_mean.
        importance_sampling_level: One of token, sequence, sequence_token.
        kl_estimator: One of k3, k3_clamped, k1, k2, abs, k3+, k3_clamped+, k1+, k2+, abs+.
        kl_aggregation: One of token_mean, sequence_mean, sequence_sum, fixed_length, token_sum,
            micro_batch_token_mean, micro_batch_sequence_mean.
        entropy_aggregation: One of token_mean, sequence_mean, sequence_sum, fixed_length,
            token_sum, micro_batch_token_mean, micro_batch_sequence_mean.
        sampler_correction: One of none, truncate, mask.
        sampler_level: One of token, sequence, geometric.
        gradient_tolerance: The relative error, in norm, that leaving work out may add to each
            gradient. No other result changes. See docs/numerics.md.
        surrogate: Your own surrogate: its C++ source, or the Path of a file.
        surrogate_parameters: The numbers that the surrogate reads, by name.
        return_logprobs: Adds `logprobs` and `entropy` to the metrics.
        data_parallel_group: Counts the batch's tokens and sequences over this group.
        grad_weight_buffer: An fp32 tensor to which the weight's gradient is added, not to `.grad`.
        grad_bias_buffer: The same for the bias.
        gradient_work: Two fp32 numbers. Whenever the gradients are computed, it gets the shares of
            the GEMMs for `hidden` and for `weight` that were done.
        accumulate_in_forward: Adds to those buffers in the forward, which is faster. One backward
            must follow, with an upstream gradient of 1.
        gather_head: Gives a context in which `weight` and `bias` are whole, for the forward and the
            backward.
        process_group: The ranks that split the vocabulary.
        vocab_offset: The id of this rank's first column.
        vocab_size: Of the whole vocabulary, without its padding.
        sum_grad_hidden: Whether the ranks sum the hidden gradient.
        max_seqlen: With `cu_seqlens`: no sequence is longer.
        workspace_limit: The most bytes of workspace and saved state.
        route: One of auto, direct, fused, lean, portable, portable_lean, sparse.
        autotune: One of default, on, cached, off, background.
        allow_tf32: Lets a GPU round fp32 operands to TF32.
        validate: Waits for the device, and raises on a bad id or offset.
    """


@implemented_by(_functions.group_advantages)
def group_advantages(
    rewards: Tensor,
    group_size: int | Tensor | None = None,
    *,
    group_offsets: Tensor | None = None,
    estimator: str | None = "grpo",
    epsilon: float | Tensor | None = 0.0001,
    keep_lone_rewards: bool | None = False,
    validate: bool | None = False,
) -> Tensor:
    """Advantages in fp32, from rewards whose groups lie one after another.

    Give `group_size`, or `group_offsets` for uneven groups.

    Keyword Args:
        estimator: One of grpo, dr_grpo, batch_scaled, leave_one_out, gpg, pass_at_k,
            unscaled_pass_at_k.
        validate: Waits for the device, and raises on a bad id or offset.
    """
