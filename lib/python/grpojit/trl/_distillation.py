"""The loss and shared prefixes under TRL's DistillationTrainer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from trl.trainer import distillation_trainer, utils

from grpojit import linear_divergence_loss
from grpojit._drop_ins import (
    divergence_of_beta,
    drop_in_autotune,
    unserved_name,
    whole,
    with_heads_like_hidden,
)
from grpojit.trl._head import pytorch_allows_tf32
from grpojit.trl._sharing import shared_and_logged

_NAME = "_chunked_divergence_loss"
_STOCK: Any = getattr(distillation_trainer, _NAME, None)
# TRL holds a tile of this many rows, with both sides' logits and the gradient of 32768 ids.
_TILE_ROWS, _TILE_ROW_BYTES = 4096, 32768 * 10
# The matrix library's workspace, which PyTorch holds for TRL's GEMMs too.
_LEAST_LIMIT = 4 << 20


def _stock_memory(tokens: int, weight: Tensor) -> int:
    has_sums = torch.is_grad_enabled() and weight.requires_grad and weight.dtype != torch.float32
    sums: int = weight.numel() * torch.float32.itemsize * has_sums
    return max(min(tokens, _TILE_ROWS) * _TILE_ROW_BYTES + sums, _LEAST_LIMIT)


def _loss(
    options: dict[str, Any],
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
) -> Any:
    """TRL's three results: the loss, the sum of the entropies and the number of tokens."""
    arguments = {name: value for name, value in locals().items() if name != "options"}
    hidden, teacher_hidden = student_hidden_states, teacher_hidden_states
    is_wide = torch.float64 in (hidden.dtype, teacher_hidden.dtype)
    # The library takes no mixture this near one side.
    if is_wide or 0 < min(beta, 1 - beta) < 1e-6 or unserved_name(hidden.device.type):
        return _STOCK(**arguments)
    tokens = (completion_mask != 0).sum()
    count = tokens.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    # ZeRO-3 may partition the heads again after this, since the backward only scales.
    with (
        utils.maybe_gather_lm_head_ctx(student_lm_head_weight, student_lm_head_bias),
        utils.maybe_gather_lm_head_ctx(teacher_lm_head_weight, teacher_lm_head_bias),
    ):
        weight = whole(student_lm_head_weight)
        loss, metrics = with_heads_like_hidden(
            linear_divergence_loss,
            hidden,
            weight,
            teacher_hidden,
            whole(teacher_lm_head_weight),
            **divergence_of_beta(beta),
            bias=whole(student_lm_head_bias),
            teacher_bias=whole(teacher_lm_head_bias),
            mask=completion_mask,
            temperature=temperature,
            logit_scale=student_logit_scale,
            teacher_logit_scale=teacher_logit_scale,
            logit_softcap=student_final_logit_softcapping,
            teacher_logit_softcap=teacher_final_logit_softcapping,
            aggregation="token_sum",
            loss_scale=1 / torch.as_tensor(count, device=hidden.device),
            workspace_limit=options.get("workspace_limit"),
            _preferred_limit=_stock_memory(completion_mask.numel(), weight),
            allow_tf32=options.get("allow_tf32", pytorch_allows_tf32()),
            autotune=options.get("autotune") or drop_in_autotune(),
        )
    return loss, metrics["mean_entropy"] * tokens, tokens


def set_loss(options: dict[str, Any] | None) -> None:
    """With None, and in a TRL whose function takes other arguments, TRL's own stays."""
    if (
        _STOCK
        and [*inspect.signature(_STOCK).parameters] == [*inspect.signature(_loss).parameters][1:]
    ):
        ours = functools.partial(_loss, options or {})
        setattr(distillation_trainer, _NAME, _STOCK if options is None else ours)


def compute_loss(trainer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The student and every teacher share prefixes, in micro-batches that stay as they are."""
    # TRL 1.17 has only one teacher.
    teachers = getattr(trainer, "teacher_models", None) or {
        None: getattr(trainer, "teacher_model", None)
    }
    with shared_and_logged(trainer, *teachers.values()):
        return stock(*arguments, **keywords)
