"""The races of each group: their workloads, and who enters them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import decoders
import torch
from contenders import OURS, PEERS, Work
from workloads import Decoding, Workload, make_workload, real_workload, with_supports

# Tokens, H and V.
DENSE = (8192, 4096, 128256)


class Inputs:
    """What several groups share, made when one first asks."""

    def __init__(self, rollouts: list[Path]) -> None:
        self.rollouts = rollouts

    @functools.cached_property
    def dense(self) -> Workload:
        return make_workload(*DENSE)

    @functools.cached_property
    def real(self) -> dict[str, Workload]:
        if not self.rollouts:
            raise SystemExit("the groups real and real-frozen need --rollout")
        return {path.stem: real_workload(path) for path in self.rollouts}

    def decoding(self, rows: int, top_p: float) -> Decoding:
        return Decoding(self.dense.hidden[0, :rows].detach(), self.dense.weight.detach(), top_p)


class Group(NamedTuple):
    # By what tells them apart, which is "" for a group of one.
    workloads: Callable[[Inputs], Mapping[str, Workload | Decoding]]
    entrants: Mapping[str, Callable[[Any], Work]]


_OPEN = {"floor": contenders.bare_gemms, **OURS, **PEERS}
_LEAN = _OPEN | contenders.LEAN

GROUPS = {
    "dense": Group(lambda given: {"": given.dense}, _LEAN | contenders.BOUND),
    "small-head": Group(lambda _: {"": make_workload(16384, 1536, 151936)}, _LEAN),
    "rollout": Group(lambda _: {"": make_workload(*DENSE, rollout=True)}, _LEAN),
    "real": Group(lambda given: given.real, _OPEN | contenders.WITH_TOLERANCE | contenders.BOUND),
    "real-frozen": Group(
        lambda given: {name: w.frozen() for name, w in given.real.items()},
        _OPEN | contenders.WITH_TOLERANCE,
    ),
    "replay": Group(
        lambda given: {"": with_supports(given.dense)},
        {"floor": contenders.bare_gemms, **OURS, **contenders.UNDER_SUPPORTS},
    ),
    "wide-supports": Group(
        lambda given: {f"{size} ids": with_supports(given.dense, size) for size in (256, 1024)},
        {"floor": contenders.bare_gemms, **contenders.SUPPORT_ROUTES},
    ),
    "frozen": Group(lambda given: {"": given.dense.frozen()}, _OPEN | contenders.LEAN_FROZEN),
    "crowded": Group(lambda given: {"8 held": dataclasses.replace(given.dense, held=8)}, _OPEN),
    "micro-batches": Group(
        lambda given: {"": given.dense.micro_batches(torch.bfloat16)}, _OPEN | contenders.FP32_SUMS
    ),
    "micro-batches-autocast": Group(
        lambda given: {"": given.dense.micro_batches(torch.float32)},
        _OPEN | contenders.FP32_SUMS | contenders.CAST_ONCE,
    ),
    "sample": Group(
        lambda given: {
            f"{rows} tokens, top-p {top_p}": given.decoding(rows, top_p)
            for top_p in (1, 0.95)
            for rows in (1, 16, 64, 256)
        },
        {"floor": decoders.bare_gemm, **decoders.DECODERS},
    ),
    "tokens": Group(
        lambda _: {
            f"{tokens} tokens": make_workload(tokens, *DENSE[1:])
            for tokens in (256, 1024, 4096, 16384, 65536)
        },
        _LEAN,
    ),
    "heads": Group(
        lambda _: {
            f"H={width} V={vocab}": make_workload(4096, width, vocab)
            for vocab in (32000, 50257, 151936, 262144)
            for width in (896, 1536, 4096, 7168)
        },
        _OPEN,
    ),
}
