"""Times the loss and both gradients over the sampler's supports: ours, TRL's head, and the floor.

It also times wider supports on the sparse and the portable route, to find where the dense way wins.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from timing import interleaved
from torch import Tensor
from trl.trainer import utils
from workloads import Workload, make_workload

import grpojit

_WIDTH = 128
_ALONE = 0.47
_MEAN_MORE = 13


@torch.no_grad()
def top_ids(w: Workload, count: int) -> Tensor:
    parts = w.hidden.flatten(0, 1).split(1024)
    return torch.cat([(part @ w.weight.T).topk(count).indices for part in parts])


def replay_supports(w: Workload) -> Tensor:
    """Each token's own id, and for 53% of them the most probable others. Padded with -1."""
    own, top = w.token_ids.view(-1, 1), top_ids(w, _WIDTH)
    others = top.gather(1, (top == own).byte().argsort(stable=True))[:, :-1]
    sizes = 2 + torch.empty_like(own, dtype=torch.float32).exponential_(1 / _MEAN_MORE).long()
    sizes[torch.rand_like(own, dtype=torch.float32) < _ALONE] = 1
    places = torch.arange(_WIDTH, device=own.device)
    return torch.cat([own, others], 1).masked_fill(places >= sizes, -1)


def ours(w: Workload, supports: Tensor, **settings: Any) -> Tensor:
    return grpojit.linear_grpo_loss(
        w.hidden,
        w.weight,
        w.token_ids,
        w.advantages,
        old_logprobs=w.old_logprobs,
        support_ids=supports.view(*w.token_ids.shape, -1),
        **settings,
    )[0]


def trls(w: Workload, supports: Tensor) -> Tensor:
    rows = w.hidden.flatten(0, 1), w.weight, None, w.token_ids.flatten()
    settings = 1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy",)
    return w.loss_of(utils._ChunkedLogProbFunction.apply(*rows, *settings, supports, None)[0])


@torch.no_grad()
def three_gemms(w: Workload) -> None:
    hidden = w.hidden.flatten(0, 1)
    logits = hidden @ w.weight.T
    logits @ w.weight
    logits.T @ hidden


def main() -> None:
    w = make_workload(8192, 4096, 128256)
    supports = replay_supports(w)
    with torch.no_grad():
        old, _ = grpojit.linear_logprobs(
            w.hidden, w.weight, w.token_ids, support_ids=supports.view(8, 1024, -1)
        )
    w = dataclasses.replace(w, old_logprobs=old)

    def step(loss: Callable[..., Tensor], ids: Tensor, **settings: Any) -> Callable[[], object]:
        return lambda: torch.autograd.grad(loss(w, ids, **settings), [w.hidden, w.weight])

    works = {
        "three GEMMs": lambda: three_gemms(w),
        "TRL": step(trls, supports),
        "grpojit": step(ours, supports),
        "grpojit, entropy over the support": step(ours, supports, entropy_over="support"),
    }
    for width in (256, 1024):
        for route in ("sparse", "portable"):
            works[f"top {width}, {route}"] = step(ours, top_ids(w, width), route=route)
    for work in works.values():
        work()
    seconds = interleaved(works, rounds=3)
    print(torch.cuda.get_device_name(), f"mean support {(supports >= 0).sum() / len(supports):.1f}")
    for name, taken in seconds.items():
        print(f"{name:36} {taken * 1e3:7.2f} ms {taken / seconds['three GEMMs']:6.3f}")


if __name__ == "__main__":
    main()
