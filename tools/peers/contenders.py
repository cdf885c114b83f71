"""Each library's way from hidden states to the DAPO loss. A peer is imported when it is called."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from answers import Outcome
from torch import Tensor
from verl_modules import import_verl
from workloads import EPSILON, Workload, support_logprobs

import grpojit

# The loss, and the log-probs if the library gives them.
Result = tuple[Tensor, Tensor | None]
Loss = Callable[..., Result]
Work = Callable[[], Outcome]
# Makes ready what a training loop would have at hand, and returns the work to time.
Contender = Callable[[Workload], Work]

TOLERANCE = 2e-3


def _step(loss_of: Loss, calls: list[Workload]) -> Outcome:
    weight = calls[0].weight
    logprobs, gradients = [], []
    for w in calls:
        with torch.autocast(weight.device.type, torch.bfloat16, weight.dtype == torch.float32):
            loss, chosen = loss_of(w)
        loss.backward()
        logprobs += [] if chosen is None else [chosen.detach().flatten()]
        gradients.append(w.hidden.grad)
        w.hidden.grad = None
    grad_weight, weight.grad = weight.grad, None
    # Joining the micro-batches' results is a thousandth of their time.
    join = torch.cat if len(calls) > 1 else operator.itemgetter(0)
    return Outcome(join(logprobs) if logprobs else None, join(gradients), grad_weight)


def by_loss(loss_of: Loss, **keywords: Any) -> Contender:
    return lambda w: functools.partial(_step, functools.partial(loss_of, **keywords), w.calls())


def _through(logprobs_of: Callable[..., Tensor], w: Workload, **keywords: Any) -> Result:
    logprobs = logprobs_of(w, **keywords)
    return w.loss_of(logprobs), logprobs


def by_logprobs(logprobs_of: Callable[..., Tensor], **keywords: Any) -> Contender:
    return by_loss(functools.partial(_through, logprobs_of), **keywords)


def bare_gemms(w: Workload) -> Work:
    """The floor: cuBLAS on the whole batch in bf16, with nothing between the GEMMs."""
    hidden, weight = w.hidden.detach().flatten(0, 1), w.weight.detach().bfloat16()

    def work() -> Outcome:
        logits = hidden @ weight.T
        logits @ weight
        if w.weight.requires_grad:
            logits.T @ hidden
        return Outcome()

    return work


def grpojit_loss(w: Workload, **keywords: Any) -> Result:
    loss, metrics = grpojit.linear_grpo_loss(
        w.hidden,
        w.weight,
        w.token_ids,
        w.advantages,
        mask=w.mask,
        old_logprobs=w.old_logprobs,
        support_ids=w.support_ids,
        return_logprobs=True,
        **keywords,
    )
    return loss, metrics["logprobs"]


def grpojit_logprobs(w: Workload, **keywords: Any) -> Tensor:
    return grpojit.linear_logprobs(
        w.hidden, w.weight, w.token_ids, mask=w.mask, support_ids=w.support_ids, **keywords
    )[0]


def grpojit_fp32_sums(w: Workload, *, cast_once: bool = False) -> Work:
    """Into a `grad_weight_buffer`. Zeroing that is left out, as the optimizer does it."""
    total, calls = torch.zeros_like(w.weight, dtype=torch.float32), w.calls()
    loss_of = functools.partial(_through, grpojit_logprobs, grad_weight_buffer=total)

    def work() -> Outcome:
        weight = w.weight.detach().bfloat16().requires_grad_() if cast_once else w.weight
        outcome = _step(loss_of, [dataclasses.replace(call, weight=weight) for call in calls])
        return outcome._replace(grad_weight=total)

    return work


def liger_fused(w: Workload) -> Result:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    function = LigerFusedLinearGRPOLoss(beta=0, use_ref_model=False)
    return function(
        w.hidden,
        w.weight,
        w.token_ids,
        w.mask,
        w.advantages[:, 0],
        old_per_token_logps=w.old_logprobs,
    )[0], None


def liger_triton(w: Workload) -> Result:
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    # It wants one more position than it scores.
    logits = torch.nn.functional.pad(w.hidden, (0, 0, 0, 1)) @ w.weight.T
    settings = {"temperature": 1.0, "beta": 0.0, "eps_high": EPSILON, "reduce": True}
    return triton_grpo_loss(
        logits, w.old_logprobs, None, w.token_ids, w.advantages[:, 0], w.mask.int(), **settings
    )[0], None


def liger_cute(w: Workload) -> Tensor:
    from liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90 import (
        LigerFusedScaledCrossEntropySM90Function,
    )

    return -LigerFusedScaledCrossEntropySM90Function.apply(
        w.hidden.flatten(0, 1), w.weight, w.token_ids.flatten()
    )


def liger_cross_entropy(w: Workload) -> Work:
    """A bound, and no peer: it gives the mean cross-entropy, and cannot weigh the tokens."""
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import (
        liger_fused_linear_cross_entropy_sm90 as cross_entropy,
    )

    def work() -> Outcome:
        loss = cross_entropy(w.hidden.flatten(0, 1), w.weight, w.token_ids.flatten())
        torch.autograd.grad(loss, [w.hidden, w.weight])
        return Outcome()

    return work


def quack(w: Workload) -> Tensor:
    """Its chunked and fused heads give only a mean or a sum, so they cannot weigh the tokens."""
    from quack.cross_entropy import cross_entropy

    logits = w.hidden.flatten(0, 1) @ w.weight.T
    return -cross_entropy(logits, w.token_ids.flatten(), reduction="none", inplace_backward=True)


def verl_triton(w: Workload) -> Tensor:
    return import_verl("utils.kernel.linear_cross_entropy").linear_cross_entropy(
        w.hidden, w.weight, w.token_ids
    )[0]


def verl_chunked(w: Workload) -> Tensor:
    return import_verl("utils.experimental.torch_functional").FusedLinearForPPO()(
        w.hidden, w.weight, w.token_ids
    )[0]


def cut_cross_entropy(w: Workload) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return -linear_cross_entropy(w.hidden, w.weight, w.token_ids, reduction="none")


def trl_chunked(w: Workload) -> Tensor:
    from trl.trainer import utils

    outputs = utils._ChunkedLogProbFunction.apply(
        w.hidden.flatten(0, 1),
        w.weight,
        None,
        w.token_ids.flatten(),
        1.0,
        utils._CHUNKED_LOGPROB_CHUNK_SIZE,
        None,
        1.0,
        # Under a support the whole vocabulary's entropy is extra work, which grpojit does too.
        ("log_probs",) if w.support_ids is None else ("entropy",),
        None if w.support_ids is None else w.support_ids.flatten(0, 1),
        None,
    )
    return outputs[0]


def trl_selective(w: Workload) -> Tensor:
    from trl.trainer.utils import selective_log_softmax

    return selective_log_softmax(w.hidden @ w.weight.T, w.token_ids)


def _plain(hidden: Tensor, weight: Tensor, token_ids: Tensor) -> Tensor:
    return (hidden @ weight.T).log_softmax(-1).gather(-1, token_ids[..., None])[..., 0].float()


def eager(w: Workload) -> Tensor:
    if w.support_ids is None:
        return _plain(w.hidden, w.weight, w.token_ids)
    return support_logprobs(w.hidden @ w.weight.T, w.token_ids, w.support_ids)


@functools.cache
def _compiled() -> Any:
    return torch.compile(_plain, dynamic=True)


OURS: dict[str, Contender] = {
    "grpojit loss": by_loss(grpojit_loss),
    "grpojit log-probs": by_logprobs(grpojit_logprobs),
}
PEERS: dict[str, Contender] = {
    "Liger fused": by_loss(liger_fused),
    "Liger Triton": by_loss(liger_triton),
    "Liger CuTe": by_logprobs(liger_cute),
    "quack": by_logprobs(quack),
    "verl Triton": by_logprobs(verl_triton),
    "verl chunked": by_logprobs(verl_chunked),
    "cut-cross-entropy": by_logprobs(cut_cross_entropy),
    "TRL chunked": by_logprobs(trl_chunked),
    "TRL selective": by_logprobs(trl_selective),
    "eager": by_logprobs(eager),
    "torch.compile": by_logprobs(lambda w: _compiled()(w.hidden, w.weight, w.token_ids)),
}
# These each enter only some races.
LEAN = {"grpojit loss, 256 MiB": by_loss(grpojit_loss, workspace_limit=256 << 20)}
LEAN_FROZEN = {
    "grpojit log-probs, 384 MiB": by_logprobs(grpojit_logprobs, workspace_limit=384 << 20)
}
BOUND = {"Liger cross-entropy, a bound": liger_cross_entropy}
WITH_TOLERANCE = {
    f"grpojit loss, tolerance {TOLERANCE}": by_loss(grpojit_loss, gradient_tolerance=TOLERANCE),
    f"grpojit log-probs, tolerance {TOLERANCE}": by_logprobs(
        grpojit_logprobs, gradient_tolerance=TOLERANCE
    ),
}
FP32_SUMS = {"grpojit log-probs, fp32 sums": grpojit_fp32_sums}
CAST_ONCE = {
    "grpojit log-probs, fp32 sums, cast once": functools.partial(grpojit_fp32_sums, cast_once=True)
}
UNDER_SUPPORTS = {
    "grpojit loss, the support's entropy": by_loss(grpojit_loss, entropy_over="support"),
    **{name: PEERS[name] for name in ("TRL chunked", "eager")},
}
SUPPORT_ROUTES = {
    f"grpojit loss, {route} route": by_loss(grpojit_loss, route=route)
    for route in ("sparse", "portable")
}
