"""A workload's answers in float64, and how far an entrant's are from them."""

from typing import NamedTuple

import torch
from torch import Tensor
from workloads import Decoding, Workload, support_logprobs

from grpojit.tolerance.accuracy import first_adam_step, relative_error

# A larger batch has only this many checked, and so not its weight gradient.
_MOST_CHECKED_TOKENS = 8192


class Outcome(NamedTuple):
    """With a row for each token. What an entrant does not give is None."""

    logprobs: Tensor | None = None
    grad_hidden: Tensor | None = None
    grad_weight: Tensor | None = None
    # A sampler's draws. The answers then have the log-probs of every id.
    token_ids: Tensor | None = None


def _nucleus_logprobs(d: Decoding) -> Outcome:
    every = (d.hidden.double() @ d.weight.double().T).log_softmax(-1)
    ordered = every.exp().sort(descending=True).values
    kept = ordered.where(ordered.cumsum(-1) - ordered < d.top_p, 0).sum(-1, keepdim=True)
    return Outcome(every - kept.log())


def answers(w: Workload | Decoding) -> Outcome:
    if isinstance(w, Decoding):
        return _nucleus_logprobs(w)
    count = min(len(w.mask), _MOST_CHECKED_TOKENS // w.mask.shape[1])
    whole = count == len(w.mask) and w.weight.requires_grad
    weight = w.weight.detach().double().requires_grad_(whole)
    logprobs, grad_hidden = [], []
    for index in range(count):
        part = w.sequences(index, index + 1)
        hidden = part.hidden.detach().double().requires_grad_()
        logits = hidden @ weight.T
        if part.support_ids is None:
            chosen = logits.log_softmax(-1).gather(-1, part.token_ids[..., None])
        else:
            chosen = support_logprobs(logits, part.token_ids, part.support_ids)
        # Each micro-batch takes the mean of its own tokens.
        share = 1 if w.in_micro_batches else part.mask.sum().double() / w.mask.sum()
        if part.mask.any():
            (part.loss_of(chosen) * share).backward()
        logprobs.append(chosen.detach().flatten().where(part.mask[0], torch.nan))
        grad_hidden.append(hidden.grad[0] if part.mask.any() else torch.zeros_like(hidden[0]))
    grad_weight = weight.grad.float() if whole else None
    return Outcome(torch.cat(logprobs), torch.cat(grad_hidden), grad_weight)


def of_live_rows(want: Outcome, mask: Tensor) -> Outcome:
    assert want.logprobs is not None and want.grad_hidden is not None
    live = mask.flatten()
    return want._replace(logprobs=want.logprobs[live], grad_hidden=want.grad_hidden[live])


def errors(got: Outcome, want: Outcome) -> dict[str, float]:
    """That of the log-probs is the largest absolute one. The others are relative, in norm."""
    found = {}
    if got.logprobs is not None and want.logprobs is not None:
        true = want.logprobs
        if got.token_ids is not None:
            true = true.gather(1, got.token_ids.long().view(-1, 1))[:, 0]
        # A masked token's answer is NaN.
        differences = (got.logprobs.flatten()[: len(true)] - true)[~true.isnan()]
        found["logprob_error"] = float(differences.abs().max())
    if got.grad_hidden is not None and want.grad_hidden is not None:
        rows = got.grad_hidden.flatten(0, -2)[: len(want.grad_hidden)]
        found["grad_hidden_error"] = relative_error(rows, want.grad_hidden)
    if got.grad_weight is not None and want.grad_weight is not None:
        pair = got.grad_weight, want.grad_weight
        found["grad_weight_error"] = relative_error(*pair)
        found["adam_step_error"] = relative_error(*map(first_adam_step, pair))
    return found
