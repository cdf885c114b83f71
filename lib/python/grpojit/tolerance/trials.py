"""The ways to compute a rollout's gradients that are compared, and their measurement."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import grpojit
from grpojit.tolerance import accuracy
from grpojit.tolerance.accuracy import Gradients, first_adam_step, relative_error
from grpojit.tolerance.rollout import Rollout
from grpojit.tolerance.timing import interleaved, seconds_of, seconds_on_cpu


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    # Against the bare GEMMs.
    ratio: float
    # By gradient: `hidden`, and `weight` unless the head is frozen.
    work: dict[str, float]
    # The same, and `adam`.
    errors: dict[str, float]


class Trial:
    """One way to call the head, with any of the ways to do its GEMMs."""

    def __init__(self, rollout: Rollout, *, fused_loss: bool, frozen: bool) -> None:
        self._rollout = rollout
        self._fused_loss = fused_loss
        self._hidden = rollout.hidden.detach().requires_grad_()
        self._weight = rollout.weight.detach().requires_grad_(not frozen)
        self._leaves = [self._hidden] if frozen else [self._hidden, self._weight]
        self._token_weights = accuracy.token_weights(rollout)

    def bare_gemms(self) -> None:
        hidden, weight = self._rollout.hidden.flatten(0, 1), self._rollout.weight
        logits = hidden @ weight.T
        logits @ weight
        if self._weight.requires_grad:
            logits.T @ hidden

    def from_hidden(self, **keywords: Any) -> Gradients:
        functions = grpojit.linear_grpo_loss, grpojit.linear_logprobs
        return self._gradients(*functions, self._hidden, self._weight, **keywords)

    def from_bf16_logits(self) -> Gradients:
        logits = self._hidden @ self._weight.T
        return self._gradients(grpojit.grpo_loss, grpojit.logprobs, logits, inplace=True)

    def _gradients(
        self,
        loss_of: Callable[..., Any],
        logprobs_of: Callable[..., Any],
        *inputs: Tensor,
        **keywords: Any,
    ) -> Gradients:
        rollout = self._rollout
        if self._fused_loss:
            loss, _ = loss_of(
                *inputs, rollout.token_ids, rollout.advantages, mask=rollout.mask, **keywords
            )
            return Gradients(*torch.autograd.grad(loss, self._leaves))
        logprobs, _ = logprobs_of(*inputs, rollout.token_ids, mask=rollout.mask, **keywords)
        return Gradients(*torch.autograd.grad(logprobs, self._leaves, self._token_weights))

    def work_done(self, tolerance: float | None) -> dict[str, float]:
        shares = torch.ones(2, device=self._hidden.device)
        if tolerance is not None:
            self.from_hidden(gradient_tolerance=tolerance, gradient_work=shares)
        return dict(zip(Gradients._fields[: len(self._leaves)], shares.tolist()))


def _errors(got: Gradients, want: Gradients) -> dict[str, float]:
    errors = {"hidden": relative_error(got.hidden, want.hidden)}
    if got.weight is not None:
        errors["weight"] = relative_error(got.weight, want.weight)
        errors["adam"] = relative_error(first_adam_step(got.weight), first_adam_step(want.weight))
    return errors


def _compare(
    trial: Trial, tolerances: Sequence[float], want: Gradients, rounds: int
) -> list[Result]:
    ways: list[tuple[str, float | None, Callable[[], Gradients]]] = [
        (
            f"tolerance {each:g}" if each else "exact",
            each,
            functools.partial(trial.from_hidden, gradient_tolerance=each),
        )
        for each in (0.0, *tolerances)
    ]
    ways.append(("bf16 logits", None, trial.from_bf16_logits))
    errors = [_errors(run(), want) for _, _, run in ways]
    trial.bare_gemms()
    timer = seconds_of if want.hidden.is_cuda else seconds_on_cpu
    works = [trial.bare_gemms, *(run for _, _, run in ways)]
    timers = {str(i): functools.partial(timer, work) for i, work in enumerate(works)}
    floor, *times = interleaved(timers, rounds).values()
    return [
        Result(name, seconds, seconds / floor, trial.work_done(tolerance), error)
        for (name, tolerance, _), seconds, error in zip(ways, times, errors)
    ]


def measure(
    rollout: Rollout, tolerances: Sequence[float], rounds: int
) -> Iterator[tuple[str, list[Result]]]:
    """For each way to call the head, its title and its results."""
    want = accuracy.reference_gradients(rollout)
    for title, fused_loss, frozen in (
        ("the loss and both gradients, against 3 GEMMs", True, False),
        ("log-probs and their backward, against 3 GEMMs", False, False),
        ("the loss with a frozen head, against 2 GEMMs", True, True),
        ("log-probs with a frozen head, against 2 GEMMs", False, True),
    ):
        trial = Trial(rollout, fused_loss=fused_loss, frozen=frozen)
        yield title, _compare(trial, tolerances, want, rounds)
