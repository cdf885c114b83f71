"""The divergence between a student and a teacher, over the whole vocabulary."""

from __future__ import annotations

from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from grpojit._keywords import FromLogits, Head, Normalisers, Transform, spelled_out
from grpojit._native.settings import Settings
from grpojit._ops.loss import LossWithGradients, check_buffers
from grpojit._torch import autograd, calls
from grpojit._torch.autograd import Gradients
from grpojit._torch.layout import Wanted
from grpojit._torch.memory import Tensors
from grpojit._torch.operation import Operation, by_name
from grpojit._torch.request import Request


class _Distillation(Transform, total=False):
    jsd_beta: float | Tensor | None
    teacher_logit_scale: float | Tensor | None
    teacher_logit_softcap: float | Tensor | None
    mask: Tensor | None
    cu_seqlens: Tensor | None
    max_seqlen: int | Tensor | None


class _Heads(_Distillation, Head, total=False):
    teacher_bias: Tensor | None


class Keywords(_Distillation, FromLogits, total=False):
    token_ids: Tensor | None


class LinearKeywords(_Heads, total=False):
    token_ids: Tensor | None


class LossKeywords(_Heads, Normalisers, total=False):
    aggregation: str | None
    num_sequences: float | Tensor | None
    max_completion_length: float | Tensor | None
    count_empty_sequences: bool | None
    token_weights: Tensor | None
    data_parallel_group: ProcessGroup | None
    accumulate_in_forward: bool | None


class _Kind(TypedDict, total=False):
    divergence_kind: str | None


class _OfLogits(Keywords, _Kind): ...


class _OfHeads(LinearKeywords, _Kind): ...


class _OfLoss(LossKeywords, _Kind): ...


def _in_fp32(*names: str) -> Wanted:
    return tuple((name, torch.float32) for name in names)


def _per_token(inputs: Tensors, _settings: Settings) -> Wanted:
    return _in_fp32("divergence", "entropy", *["logprobs"] * ("token_ids" in inputs))


def _loss_and_metrics(_inputs: Tensors, settings: Settings) -> Wanted:
    check_buffers(settings)
    return _in_fp32("loss", "mean_divergence", "mean_entropy")


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *_leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients_wanted = request.gradients_wanted(before_factor=False)
        # Under a frozen head, a row's gradient is the upstream one times a vector, which is far
        # smaller than the logits' gradient.
        ctx.only_scales = request.differentiable == ["hidden"] and "token_ids" not in request.inputs
        if ctx.only_scales:
            if request.compute_dtype:
                request.cast_head()
            wanted = request.wanted + _in_fp32("grad_hidden")
            settings = request.settings | {"aggregation": "token_sum"}
            results = request.call("linear_divergence_loss", request.inputs, wanted, settings)
            request.inputs = {
                name: request.inputs[name] for name in request.inputs.keys() & {"mask"}
            }
        else:
            results = request.forward(calls.PLANNED if request.linear else 0)
        outputs, state = results[: len(request.wanted)], results[len(request.wanted) :]
        ctx.mark_non_differentiable(outputs[1])
        return *outputs, autograd.save(ctx, request, *state)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, upstream: Gradients) -> tuple[Tensor | None, Gradients]:
        request = ctx.request
        given = {
            f"grad_{name}": gradient
            for (name, _), gradient in zip(request.wanted, upstream)
            if gradient is not None and name != "entropy"
        }
        if not given:
            return None, [None] * len(ctx.gradients_wanted)
        if ctx.only_scales:
            marker, inputs, (vectors,) = autograd.restore(ctx)
            factors = given["grad_divergence"]
            if "mask" in inputs:
                factors = factors.where(inputs["mask"] != 0, 0)
            gradient = (vectors * factors[..., None]).masked_fill_(factors[..., None] == 0, 0)
            return marker, [gradient.to(ctx.gradients_wanted[0][1])]
        return autograd.run_backward(ctx, given)


_DIRECT = Operation("divergence", "divergence", _OfLogits, _per_token, _Divergence)
_LINEAR = Operation("linear_divergence", "linear_divergence", _OfHeads, _per_token, _Divergence)
_LOSS = Operation(
    "linear_divergence_loss",
    "linear_divergence_loss",
    _OfLoss,
    _loss_and_metrics,
    LossWithGradients,
)


def _with_kind(kind: str, keywords: Any) -> dict[str, Any]:
    if not isinstance(kind, str):
        raise TypeError(f'kind is {kind!r}; wanted "forward_kl", "reverse_kl" or "jsd"')
    return {**keywords, "divergence_kind": kind}


def _heads(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor
) -> Tensors:
    student = {"hidden": hidden, "weight": weight}
    # PyTorch 2.6 cannot trace the | of two dicts.
    return {**student, "teacher_hidden": teacher_hidden, "teacher_weight": teacher_weight}


@spelled_out(Keywords)
def divergence(
    logits: Tensor, teacher_logits: Tensor, *, kind: str, **keywords: Unpack[Keywords]
) -> tuple[Tensor, ...]:
    """Each token's divergence and the student's entropy; with `token_ids`, their log-probs too.

    `kind` is "forward_kl", "reverse_kl" or "jsd". The entropy has no gradient, and the teacher gets
    none. None stands for a keyword's default, and docs/distillation.md has the formulas.
    """
    inputs = {"logits": logits, "teacher_logits": teacher_logits}
    return tuple(_DIRECT.run(inputs, _with_kind(kind, keywords))[0])


@spelled_out(LinearKeywords)
def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    kind: str,
    **keywords: Unpack[LinearKeywords],
) -> tuple[Tensor, ...]:
    """`divergence` of the two heads' logits, within `workspace_limit` bytes."""
    inputs = _heads(hidden, weight, teacher_hidden, teacher_weight)
    return tuple(_LINEAR.run(inputs, _with_kind(kind, keywords))[0])


@spelled_out(LossKeywords)
def linear_divergence_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    kind: str,
    **keywords: Unpack[LossKeywords],
) -> tuple[Tensor, dict[str, Tensor]]:
    """`linear_divergence`, aggregated as in `linear_grpo_loss`, and a dict of its metrics.

    The forward computes the gradients, so no logits are kept for the backward.
    """
    inputs = _heads(hidden, weight, teacher_hidden, teacher_weight)
    outputs = by_name(*_LOSS.run(inputs, _with_kind(kind, keywords)))
    return outputs.pop("loss"), outputs
