"""What stays the same between calls of one kind: the C arguments, less addresses and numbers."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from grpojit._native import abi
from grpojit._native.schema import OPERATIONS, ROUTES, TENSORS
from grpojit._native.settings import LibrarySettings, Settings, call_options
from grpojit._native.values import dtype_index
from grpojit._torch import shards
from grpojit._torch.memory import Tensors, token_shape

# The outputs to allocate, each with its dtype.
Wanted = tuple[tuple[str, torch.dtype], ...]

# The keyword that gives the length of each list that a sampler writes.
LIST_LENGTHS = {
    "support_ids": "max_support",
    "top_ids": "top_logprobs",
    "top_logprobs": "top_logprobs",
}
WORD = ctypes.sizeof(ctypes.c_uint64)


def output_shape(name: str, inputs: Mapping[str, Any], settings: Settings) -> tuple[int, ...]:
    if "seeds" in inputs:
        rows = token_shape(inputs)
        return (*rows, settings[LIST_LENGTHS[name]]) if name in LIST_LENGTHS else rows
    if name == "tree_index":
        return (abi.tree_index_size(inputs["subtree_ends"].numel()),)
    if "q" in inputs:
        tokens, heads, _ = inputs["q"].shape
        shapes = {"output": (tokens, heads, inputs["v"].shape[2]), "log_sum_exp": (heads, tokens)}
        return shapes.get(name) or tuple(inputs[name.removeprefix("grad_")].shape)
    like = "rewards" if name == "advantages" else TENSORS[name]["like"]
    if like == "token_ids" and like not in inputs:
        return token_shape(inputs)
    return tuple(inputs[like].shape) if like else ()


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))


class Layout:
    """Built from one call, it serves all with the same tensor types and compiled settings."""

    def __init__(
        self,
        operation: str,
        inputs: Tensors,
        wanted: Wanted,
        settings: Settings,
        shard: shards.Shard | None = None,
    ) -> None:
        first_name, first = next(iter(inputs.items()))
        self.device = first.device
        self.is_cuda, self.index = self.device.type == "cuda", self.device.index or 0
        if not self.is_cuda and self.device.type != "cpu":
            raise ValueError(f"{first_name} is on {self.device}; wanted a CPU or CUDA tensor")
        self.operation, self.runtime = OPERATIONS[operation]["value"], abi.runtime()
        self.call = abi.Call(abi.new(abi.Args), call_options(settings))
        self.args, self.options = self.call.args, self.call.options
        self.options.device_kind, self.options.device_index = self.is_cuda, self.index
        if "logits" in inputs and ROUTES[self.options.route] not in ("auto", "direct"):
            raise ValueError(f"route is {settings['route']}, but logits take only the direct one")
        self.args.max_seqlen = settings.get("max_seqlen", 0)
        self.args.accumulate = "_accumulate" in settings
        self.args.frozen_head = "_frozen_head" in settings
        self._take_shard(shard, settings)
        self.validates = bool(settings.get("validate"))
        self._limit_is_callers = "workspace_limit" in settings
        # A call takes one while it runs, so that no other thread changes its numbers.
        self.idle_settings = [LibrarySettings(settings)]
        self.args.settings = self.idle_settings[0].address
        self.workspace_bytes = self.saved_bytes = self.workspace_limit = 0
        # Stands for the latest plan, and so for the route of the states that are saved under it.
        self.plan_id: object = None

        self.inputs = []
        for name, tensor in inputs.items():
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device}, but {first_name} on {self.device}")
            word = self._describe(name, tensor.shape, tensor.stride(), tensor.dtype)
            self.inputs.append((word, name))
        self.outputs = []
        for name, dtype in wanted:
            shape = output_shape(name, inputs, settings)
            strides = contiguous_strides(shape)
            self.outputs.append(
                (self._describe(name, shape, strides, dtype), shape, strides, dtype)
            )

    def _describe(
        self, name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> int:
        """Returns the word of the arguments that takes the tensor's address."""
        if len(shape) > abi.MAX_RANK:
            raise ValueError(f"{name} has shape {list(shape)}; wanted at most {abi.MAX_RANK} axes")
        tensor = getattr(self.args, name)
        tensor.dtype = dtype_index(f"the dtype of {name}", dtype)
        tensor.rank = len(shape)
        tensor.shape[: len(shape)] = shape
        tensor.strides[: len(shape)] = strides
        tensor.has_strides = 1
        return int(getattr(abi.Args, name).offset // WORD)

    def _take_shard(self, shard: shards.Shard | None, settings: Settings) -> None:
        self.args.keep_grad_hidden_local = not settings.get("sum_grad_hidden", True)
        if shard:
            self.args.ranks, self.args.rank = shard.ranks, shard.rank
            self.args.vocab_offset = settings["vocab_offset"]
            self.args.vocab_size = settings["vocab_size"]
            self.args.all_reduce = ctypes.cast(shards.all_reduce, ctypes.c_void_p)
            return
        # A student and its teacher may differ in their padding, even where neither is split.
        self.args.vocab_size = settings.get("vocab_size", 0)
        sizes_shards = "vocab_size" in settings and "divergence_kind" not in settings
        if self.args.keep_grad_hidden_local or "vocab_offset" in settings or sizes_shards:
            raise TypeError("a vocab_offset, vocab_size or sum_grad_hidden needs a process_group")

    def lifting_default_limit(self, plan: Callable[[], object]) -> None:
        """Only a limit that the caller set may refuse a call. Any other rises to what it needs."""
        try:
            plan()
        except abi.ExhaustedError as refusal:
            if self._limit_is_callers:
                raise
            # In the very least, its GEMMs would be of a few rows each.
            self.options.workspace_limit = refusal.least_bytes() * 5 // 4
            plan()

    def plan(self, args: Any, stream: int) -> None:
        """Finds the sizes of the buffers for these arguments, and loads the kernels."""
        options = abi.CallOptions.from_buffer_copy(self.options)
        options.stream = stream
        plan = abi.Handle("plan", self.runtime, self.operation, args, ctypes.byref(options))
        info = abi.new(abi.PlanInfo)
        abi.plan_describe(plan, ctypes.byref(info))
        self.workspace_bytes, self.saved_bytes = info.workspace_bytes, info.saved_bytes
        self.workspace_limit = info.workspace_limit
        self.plan_id = object()
