"""Each library's way from hidden states to the DAPO loss. Each imports its library when called."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from verl_modules import import_verl
from workloads import EPSILON, Workload

# The loss, and the log-probs if the library gives them.
Result = tuple[Tensor, Tensor | None]
Contender = Callable[[Workload], Result]


def _through_logprobs(logprobs_of: Callable[[Workload], Tensor]) -> Contender:
    def contender(workload: Workload) -> Result:
        logprobs = logprobs_of(workload)
        return workload.loss_of(logprobs), logprobs

    return contender


def grpojit_loss(w: Workload, **keywords: Any) -> Result:
    import grpojit

    loss, metrics = grpojit.linear_grpo_loss(
        w.hidden,
        w.weight,
        w.token_ids,
        w.advantages,
        mask=w.mask,
        old_logprobs=w.old_logprobs,
        return_logprobs=True,
        **keywords,
    )
    return loss, metrics["logprobs"]


def grpojit_logprobs(w: Workload) -> Tensor:
    import grpojit

    return grpojit.linear_logprobs(w.hidden, w.weight, w.token_ids, mask=w.mask)[0]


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
        ("log_probs",),
        None,
        None,
    )
    return outputs[0]


def trl_selective(w: Workload) -> Tensor:
    from trl.trainer.utils import selective_log_softmax

    return selective_log_softmax(w.hidden @ w.weight.T, w.token_ids)


def _plain(hidden: Tensor, weight: Tensor, token_ids: Tensor) -> Tensor:
    return (hidden @ weight.T).log_softmax(-1).gather(-1, token_ids[..., None])[..., 0].float()


@functools.cache
def _compiled() -> Any:
    return torch.compile(_plain, dynamic=True)


CONTENDERS: dict[str, Contender] = {
    "grpojit loss": grpojit_loss,
    "grpojit log-probs": _through_logprobs(grpojit_logprobs),
    "grpojit loss, 256 MiB": functools.partial(grpojit_loss, workspace_limit=256 << 20),
    "Liger fused": liger_fused,
    "Liger Triton": liger_triton,
    "Liger CuTe": _through_logprobs(liger_cute),
    "quack": _through_logprobs(quack),
    "verl Triton": _through_logprobs(verl_triton),
    "verl chunked": _through_logprobs(verl_chunked),
    "cut-cross-entropy": _through_logprobs(cut_cross_entropy),
    "TRL chunked": _through_logprobs(trl_chunked),
    "TRL selective": _through_logprobs(trl_selective),
    "eager": _through_logprobs(lambda w: _plain(w.hidden, w.weight, w.token_ids)),
    "torch.compile": _through_logprobs(lambda w: _compiled()(w.hidden, w.weight, w.token_ids)),
}
