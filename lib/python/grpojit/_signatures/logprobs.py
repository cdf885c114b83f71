"""The signatures of the operations that give numbers for each token."""

# Written by tools/python_signatures.py; do not edit.
# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from torch import Tensor
from torch.distributed import ProcessGroup

from grpojit import _functions
from grpojit._interfaces import implemented_by
from grpojit._token_stats import TokenStats


@implemented_by(_functions.logprobs)
def logprobs(
    logits: Tensor,
    token_ids: Tensor,
    *,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    support_ids: Tensor | None = None,
    support_offsets: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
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
) -> tuple[Tensor, Tensor]:
    """Each token's log-prob and its position's entropy, in fp32 and differentiable.

    `logits` is [B, T, V] or [N, V], and position t predicts `token_ids[t]`.

    None stands for a keyword's default. docs/objectives.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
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


@implemented_by(_functions.linear_logprobs)
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    support_ids: Tensor | None = None,
    support_offsets: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
    gradient_tolerance: float | Tensor | None = 0.0,
    grad_weight_buffer: Tensor | None = None,
    grad_bias_buffer: Tensor | None = None,
    gradient_work: Tensor | None = None,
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
) -> tuple[Tensor, Tensor]:
    """`logprobs` of `hidden @ weight.T + bias`, within `workspace_limit` bytes.

    None stands for a keyword's default. docs/objectives.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
        gradient_tolerance: The relative error, in norm, that leaving work out may add to each
            gradient. No other result changes. See docs/numerics.md.
        grad_weight_buffer: An fp32 tensor to which the weight's gradient is added, not to `.grad`.
        grad_bias_buffer: The same for the bias.
        gradient_work: Two fp32 numbers. Whenever the gradients are computed, it gets the shares of
            the GEMMs for `hidden` and for `weight` that were done.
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


@implemented_by(_functions.token_stats)
def token_stats(
    logits: Tensor,
    token_ids: Tensor,
    *,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    support_ids: Tensor | None = None,
    support_offsets: Tensor | None = None,
    score_ids: Tensor | None = None,
    score_offsets: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
    outputs: Sequence[str] | None = ("logprobs", "entropy"),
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
) -> TokenStats:
    """Like `logprobs`, with a choice of `outputs`, and the log-probs of `score_ids`.

    None stands for a keyword's default. docs/objectives.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
        outputs: The fields of `TokenStats` to compute.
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


@implemented_by(_functions.linear_token_stats)
def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    *,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    support_ids: Tensor | None = None,
    support_offsets: Tensor | None = None,
    score_ids: Tensor | None = None,
    score_offsets: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
    gradient_tolerance: float | Tensor | None = 0.0,
    outputs: Sequence[str] | None = ("logprobs", "entropy"),
    grad_weight_buffer: Tensor | None = None,
    grad_bias_buffer: Tensor | None = None,
    gradient_work: Tensor | None = None,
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
) -> TokenStats:
    """`token_stats` of `hidden @ weight.T + bias`, within `workspace_limit` bytes.

    None stands for a keyword's default. docs/objectives.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
        gradient_tolerance: The relative error, in norm, that leaving work out may add to each
            gradient. No other result changes. See docs/numerics.md.
        outputs: The fields of `TokenStats` to compute.
        grad_weight_buffer: An fp32 tensor to which the weight's gradient is added, not to `.grad`.
        grad_bias_buffer: The same for the bias.
        gradient_work: Two fp32 numbers. Whenever the gradients are computed, it gets the shares of
            the GEMMs for `hidden` and for `weight` that were done.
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
