"""Times log-probs and their backward as trainers call them: ours, TRL's head, and the floor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from contenders import trl_chunked
from timing import interleaved
from torch import Tensor
from workloads import Workload, make_workload

import grpojit

Work = Callable[[], object]
Logprobs = Callable[[Workload], Tensor]


def ours(**settings: Any) -> Logprobs:
    return lambda w: grpojit.linear_logprobs(w.hidden, w.weight, w.token_ids, **settings)[0]


def sequence_of(w: Workload, index: int) -> Workload:
    hidden, *rest = (
        tensor[index : index + 1].detach()
        for tensor in (w.hidden, w.token_ids, w.mask, w.advantages, w.old_logprobs)
    )
    return Workload(hidden.requires_grad_(), w.weight, *rest)


def step(logprobs_of: Logprobs, batches: list[Workload], *, autocast: bool = False) -> Work:
    def work() -> None:
        for w in batches:
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                logprobs = logprobs_of(w)
            w.loss_of(logprobs).backward()
            w.hidden.grad = None
        batches[0].weight.grad = None

    return work


def gemms(w: Workload, count: int) -> Work:
    hidden, weight = w.hidden.detach().flatten(0, 1), w.weight.detach()

    def work() -> None:
        logits = hidden @ weight.T
        logits @ weight
        if count == 3:
            logits.T @ hidden

    return work


def setups(w: Workload) -> dict[str, dict[str, Work]]:
    """Each one's first work is its floor."""
    frozen = [dataclasses.replace(w, weight=w.weight.detach())]
    master = dataclasses.replace(w, weight=w.weight.detach().float().requires_grad_())
    main_grad = torch.zeros_like(master.weight)
    found = {
        "frozen": {
            "two GEMMs": gemms(w, 2),
            "grpojit in 384 MiB": step(ours(workspace_limit=384 << 20), frozen),
            "TRL": step(trl_chunked, frozen),
        }
    }
    for name, whole in {"micro-batches": w, "the same, fp32 weight under autocast": master}.items():
        parts = [sequence_of(whole, index) for index in range(len(w.mask))]
        cast = whole is master
        found[name] = {
            "three GEMMs": gemms(w, 3),
            "grpojit, grad_weight_buffer": step(
                ours(grad_weight_buffer=main_grad), parts, autocast=cast
            ),
            "grpojit": step(ours(), parts, autocast=cast),
            "TRL": step(trl_chunked, parts, autocast=cast),
        }
    return found


def main() -> None:
    print(torch.cuda.get_device_name())
    for setup, works in setups(make_workload(8192, 4096, 128256)).items():
        for work in works.values():
            work()
        seconds = interleaved(works, rounds=3)
        floor = next(iter(seconds.values()))
        for name, taken in seconds.items():
            print(f"{setup:38} {name:28} {taken * 1e3:7.2f} ms {taken / floor:6.3f}")


if __name__ == "__main__":
    main()
