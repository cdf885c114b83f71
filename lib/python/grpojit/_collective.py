"""The all-reduce that the library calls back for a split vocabulary."""

from typing import Any

import torch

from grpojit import _abi


def group_named(name: str) -> Any:
    """Never keep the answer: once a group is destroyed, a new one may take its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


class Collective:
    """One call's context for `all_reduce`: its group, and the buffers that PyTorch gave it."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.buffers: list[torch.Tensor] = []
        self.failure: BaseException | None = None


@_abi.AllReduce
def all_reduce(call: Collective, address: int, count: int, _stream: int) -> int:
    try:
        (buffer,) = (each for each in call.buffers if 0 <= address - each.data_ptr() < each.numel())
        start = address - buffer.data_ptr()
        # Through `data`, so that a saved state's version stays as it is.
        floats = buffer.data[start : start + count * torch.float32.itemsize].view(torch.float32)
        torch.distributed.all_reduce(floats, group=call.group)
    except BaseException as failure:
        call.failure = failure
        return 1
    return 0
