"""The signatures of the samplers."""

# Written by tools/python_signatures.py; do not edit.
# mypy: disable-error-code="empty-body"

from torch import Tensor

from grpojit import _functions
from grpojit._interfaces import implemented_by
from grpojit._samples import Samples


@implemented_by(_functions.sample)
def sample(
    logits: Tensor,
    seeds: Tensor,
    *,
    positions: Tensor | None = None,
    allowed: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
    top_k: float | Tensor | None = 0.0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    max_support: int | None = None,
    top_logprobs: int | None = None,
    workspace_limit: int | Tensor | None = None,
    route: str | None = "auto",
    autotune: str | None = "default",
    allow_tf32: bool | None = False,
    validate: bool | None = False,
) -> Samples:
    """Draws a token for each row, with a log-prob that `logprobs` reproduces.

    `logits` is [N, V] or [B, T, V], and `seeds` has an int64 for each row.

    None stands for a keyword's default. docs/sampling.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
        max_support: Also returns each row's support, in this many places.
        top_logprobs: Also returns this many best ids, with their log-probs.
        workspace_limit: The most bytes of workspace and saved state.
        route: One of auto, direct, fused, lean, portable, portable_lean, sparse.
        autotune: One of default, on, cached, off, background.
        allow_tf32: Lets a GPU round fp32 operands to TF32.
        validate: Waits for the device, and raises on a bad id or offset.
    """


@implemented_by(_functions.linear_sample)
def linear_sample(
    hidden: Tensor,
    weight: Tensor,
    seeds: Tensor,
    *,
    bias: Tensor | None = None,
    positions: Tensor | None = None,
    allowed: Tensor | None = None,
    temperature: float | Tensor | None = 1.0,
    logit_scale: float | Tensor | None = 1.0,
    logit_softcap: float | Tensor | None = None,
    entropy_over: str | None = "vocabulary",
    top_k: float | Tensor | None = 0.0,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    max_support: int | None = None,
    top_logprobs: int | None = None,
    workspace_limit: int | Tensor | None = None,
    route: str | None = "auto",
    autotune: str | None = "default",
    allow_tf32: bool | None = False,
    validate: bool | None = False,
) -> Samples:
    """`sample` of `hidden @ weight.T + bias`, within `workspace_limit` bytes.

    None stands for a keyword's default. docs/sampling.md defines those not below.

    Keyword Args:
        entropy_over: One of vocabulary, support.
        max_support: Also returns each row's support, in this many places.
        top_logprobs: Also returns this many best ids, with their log-probs.
        workspace_limit: The most bytes of workspace and saved state.
        route: One of auto, direct, fused, lean, portable, portable_lean, sparse.
        autotune: One of default, on, cached, off, background.
        allow_tf32: Lets a GPU round fp32 operands to TF32.
        validate: Waits for the device, and raises on a bad id or offset.
    """
