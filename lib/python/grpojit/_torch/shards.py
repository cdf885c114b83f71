"""The all-reduce that the library calls back for a split vocabulary."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from grpojit._native import abi


class Shard:
    """One call's place among the shards, and its way to sum floats over them."""

    def __init__(self, ranks: int, rank: int, add_up: Callable[[torch.Tensor], object]) -> None:
        self.ranks, self.rank, self.add_up = ranks, rank, add_up
        # The call's workspace and saved state, in which the floats lie.
        self.buffers: list[torch.Tensor] = []
        self.failure: BaseException | None = None


def group_named(name: str) -> Any:
    """Never keep the answer: once a group is destroyed, a new one may take its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def shard_in_group(name: str) -> Shard:
    group = group_named(name)
    add_up = functools.partial(torch.distributed.all_reduce, group=group)
    return Shard(group.size(), group.rank(), add_up)


@abi.AllReduce
def all_reduce(call: Shard, address: int, count: int, _stream: int) -> int:
    try:
        (buffer,) = (each for each in call.buffers if 0 <= address - each.data_ptr() < each.numel())
        start = address - buffer.data_ptr()
        # Through `data`, so that a saved state's version stays as it is.
        call.add_up(buffer.data[start : start + count * torch.float32.itemsize].view(torch.float32))
    except BaseException as failure:
        call.failure = failure
        return 1
    return 0
