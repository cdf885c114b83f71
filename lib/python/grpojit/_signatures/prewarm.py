"""The signature of `prewarm`."""

# Written by tools/python_signatures.py; do not edit.
# mypy: disable-error-code="empty-body"

from collections.abc import Iterable, Mapping
from os import PathLike

from grpojit import _service
from grpojit._interfaces import implemented_by
from grpojit._service import Prewarm


@implemented_by(_service.prewarm)
def prewarm(
    manifest: str | PathLike[str] | None = None,
    *,
    model: str | PathLike[str] | None = None,
    vocab: int | None = None,
    hidden: int = 0,
    dtype: object = None,
    bias: bool = False,
    tensor_parallel: int = 1,
    arch: str | Iterable[str] = (),
    jobs: int = 0,
    wait: bool = True,
    temperature: float | None = 1.0,
    logit_scale: float | None = 1.0,
    logit_softcap: float | None = None,
    entropy_over: str | None = "vocabulary",
    loss_type: str | None = "dapo",
    aggregation: str | None = None,
    importance_sampling_level: str | None = "token",
    epsilon_low: float | None = 0.2,
    epsilon_high: float | None = 0.2,
    delta: float | None = None,
    beta: float | None = 0.0,
    kl_estimator: str | None = "k3",
    use_bias_correction_kl: bool | None = False,
    entropy_coef: float | None = 0.0,
    top_entropy_quantile: float | None = 1.0,
    off_policy_mask_threshold: float | None = None,
    loss_scale: float | None = 1.0,
    num_items_in_batch: float | None = None,
    num_sequences: float | None = None,
    world_size: float | None = 1.0,
    max_completion_length: float | None = None,
    cispo_floor: float | None = 0.0,
    sapo_temperature_pos: float | None = 1.0,
    sapo_temperature_neg: float | None = 1.05,
    vespo_k_pos: float | None = 2.0,
    vespo_lambda_pos: float | None = 3.0,
    vespo_k_neg: float | None = 3.0,
    vespo_lambda_neg: float | None = 2.0,
    log_ratio_min: float | None = -20.0,
    log_ratio_max: float | None = 20.0,
    kl_aggregation: str | None = None,
    entropy_aggregation: str | None = None,
    count_empty_sequences: bool | None = True,
    token_level_kl_correction: bool | None = False,
    vespo_drop_zero_weights: bool | None = False,
    geo_mean_weight_epsilon: float | None = 0.0,
    sampler_correction: str | None = "none",
    sampler_level: str | None = "token",
    sampler_ratio_min: float | None = None,
    sampler_ratio_max: float | None = None,
    surrogate: str | PathLike[str] | None = None,
    surrogate_parameters: Mapping[str, float] | None = None,
) -> Prewarm:
    """Compiles all that a manifest, a Hugging Face model or a head of these sizes can launch.

    `vocab`, `hidden`, `dtype` and `bias` override the model's config. The settings are those of the
    loss, and do not apply to a manifest.

    Keyword Args:
        model: A config.json, its folder, or a Hub id.
        vocab: The rows of the head.
        hidden: Its columns; 0 for only the operations on logits.
        dtype: A `torch.dtype` or its name; the model's, or bf16.
        bias: Whether the head has one.
        tensor_parallel: The ranks that split the vocabulary.
        arch: Such as sm_90 or host; this machine's.
        jobs: Compiles at once; 0 for one to each processor.
        wait: Without it, the work goes on in the background.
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
    """
