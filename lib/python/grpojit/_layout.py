"""What stays the same between calls of one kind: the C arguments, less addresses and numbers."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from grpojit import _abi, _collective
from grpojit._schema import AUTOTUNE_MODES, OPERATIONS, ROUTES, TENSORS
from grpojit._settings import LibrarySettings, Settings, dtype_index, index_of

Tensors = dict[str, torch.Tensor]
# The outputs to allocate, each with its dtype. "metrics" is one vector, of `metric_names`.
Wanted = tuple[tuple[str, torch.dtype], ...]

# The keyword that gives the length of each list that a sampler writes.
LIST_LENGTHS = {
    "support_ids": "max_support",
    "top_ids": "top_logprobs",
    "top_logprobs": "top_logprobs",
}

WORD = ctypes.sizeof(ctypes.c_uint64)


class TensorType(NamedTuple):
    """All of a tensor but its data."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))


def metric_names(settings: Settings) -> list[str]:
    """Those that the call asks for. A direct call of `torch.ops` always gets the same five."""
    names: str = settings.get(
        "_metrics", "kl mean_entropy clip_ratio clip_ratio_low clip_ratio_high"
    )
    return names.split()


def output_shape(name: str, inputs: Mapping[str, Any], settings: Settings) -> tuple[int, ...]:
    if name == "metrics":
        return (len(metric_names(settings)),)
    if "seeds" in inputs:
        rows = tuple(inputs["hidden" if "hidden" in inputs else "logits"].shape[:-1])
        return (*rows, settings[LIST_LENGTHS[name]]) if name in LIST_LENGTHS else rows
    like = "rewards" if name == "advantages" else TENSORS[name]["like"]
    return tuple(inputs[like].shape) if like else ()


def _word_of(name: str) -> int:
    return int(getattr(_abi.Args, name).offset // WORD)


class Layout:
    """Built from one call, it serves all with the same tensor types and compiled settings."""

    def __init__(
        self, operation: str, inputs: dict[str, TensorType], wanted: Wanted, settings: Settings
    ) -> None:
        first_name, first = next(iter(inputs.items()))
        self.device = first.device
        self.is_cuda = self.device.type == "cuda"
        if not self.is_cuda and self.device.type != "cpu":
            raise ValueError(f"{first_name} is on {self.device}; wanted a CPU or CUDA tensor")
        self.operation = OPERATIONS[operation]["value"]
        self.runtime = _abi.runtime()
        self.index = self.device.index or 0
        self.call = _abi.Call(
            _abi.new(_abi.Args),
            _abi.new(_abi.CallOptions, device_kind=self.is_cuda, device_index=self.index),
        )
        self.args, self.options = self.call.args, self.call.options
        self._take_options(settings)
        self._take_shard(settings)
        # A call takes one while it runs, so that no other thread changes its numbers.
        self.idle_settings = [LibrarySettings(settings)]
        self.args.settings = self.idle_settings[0].address
        self.workspace_bytes = self.saved_bytes = self.workspace_limit = 0
        # Stands for the latest plan, and so for the route of the states that are saved under it.
        self.plan_id: object = None

        self.input_words = [_word_of(name) for name in inputs]
        for name, (shape, strides, dtype, device) in inputs.items():
            if device != self.device:
                raise ValueError(f"{name} is on {device}, and {first_name} is on {self.device}")
            self._describe(name, shape, strides, dtype)
        self.outputs = []
        for name, dtype in wanted:
            shape = output_shape(name, inputs, settings)
            strides = contiguous_strides(shape)
            if name == "metrics":
                parts = metric_names(settings)
                for part in parts:
                    self._describe(part, (), (), dtype)
            else:
                parts = [name]
                self._describe(name, shape, strides, dtype)
            places = [(_word_of(part), i * dtype.itemsize) for i, part in enumerate(parts)]
            self.outputs.append((shape, strides, dtype, places))

    def _describe(
        self, name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> None:
        if len(shape) > _abi.MAX_RANK:
            raise ValueError(f"{name} has shape {list(shape)}; wanted at most {_abi.MAX_RANK} axes")
        tensor = getattr(self.args, name)
        tensor.dtype = dtype_index(f"the dtype of {name}", dtype)
        tensor.rank = len(shape)
        tensor.shape[: len(shape)] = shape
        tensor.strides[: len(shape)] = strides
        tensor.has_strides = 1

    def _take_options(self, settings: Settings) -> None:
        self.validates = bool(settings.get("validate"))
        self.options.route = index_of("route", settings.get("route", "auto"), ROUTES)
        self.options.autotune = index_of(
            "autotune", settings.get("autotune", "default"), AUTOTUNE_MODES
        )
        self.options.allow_tf32 = bool(settings.get("allow_tf32"))
        limit = settings.get("workspace_limit")
        if limit is not None and (isinstance(limit, str) or not 1 <= limit < 1 << 63):
            raise ValueError(f"workspace_limit is {limit!r}; wanted a number of bytes above 0")
        self.options.workspace_limit = int(limit or 0)
        self.args.max_seqlen = int(settings.get("max_seqlen", 0))
        self.args.accumulate = "_accumulate" in settings
        self.args.frozen_head = "_frozen_head" in settings

    def _take_shard(self, settings: Settings) -> None:
        if "process_group" not in settings:
            for name in ["vocab_offset", "vocab_size"]:
                if name in settings:
                    raise TypeError(f"{name} needs a process_group")
            if not settings.get("sum_grad_hidden", True):
                raise TypeError("sum_grad_hidden needs a process_group")
            return
        group = _collective.group_named(settings["process_group"])
        self.args.ranks, self.args.rank = group.size(), group.rank()
        self.args.vocab_offset = int(settings["vocab_offset"])
        self.args.vocab_size = int(settings["vocab_size"])
        self.args.keep_grad_hidden_local = not settings.get("sum_grad_hidden", True)
        self.args.all_reduce = ctypes.cast(_collective.all_reduce, ctypes.c_void_p)

    def plan(self, args: Any, stream: int) -> None:
        """Finds the sizes of the buffers for these arguments, and loads the kernels."""
        options = _abi.CallOptions.from_buffer_copy(self.options)
        options.stream = stream
        plan = _abi.Handle("plan", self.runtime, self.operation, args, ctypes.byref(options))
        info = _abi.new(_abi.PlanInfo)
        _abi.plan_describe(plan, ctypes.byref(info))
        self.workspace_bytes, self.saved_bytes = info.workspace_bytes, info.saved_bytes
        self.workspace_limit = info.workspace_limit
        self.plan_id = object()
