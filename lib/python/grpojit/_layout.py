"""What stays the same between calls of one kind: the C arguments but for their addresses."""

import ctypes
from typing import Any

import torch

from grpojit import _abi
from grpojit._abi import Operation
from grpojit._settings import Options, dtype_index, index_of, make_settings

Tensors = dict[str, torch.Tensor]
# The outputs to allocate, each with its dtype.
Wanted = tuple[tuple[str, torch.dtype], ...]

METRICS = ("kl", "mean_entropy", "clip_ratio", "clip_ratio_low", "clip_ratio_high")
WORD = ctypes.sizeof(ctypes.c_uint64)

_LOSSES = (Operation.GRPO_LOSS, Operation.LINEAR_GRPO_LOSS)
_TRANSFORM = ("temperature", "logit_scale", "logit_softcap")
# Options that the functions above this module have acted on.
_SPENT = ("inplace", "compute_dtype", "return_logprobs")


def output_shape(name: str, inputs: Tensors) -> tuple[int, ...]:
    if name.startswith("grad_"):
        return tuple(inputs[name.removeprefix("grad_")].shape)
    if name in ("logprobs", "entropy"):
        return tuple(inputs["logits" if "logits" in inputs else "hidden"].shape[:-1])
    if name == "advantages":
        return tuple(inputs["rewards"].shape)
    return (len(METRICS),) if name == "metrics" else ()


def default_limit(device: torch.device) -> int:
    """The library's default `workspace_limit`."""
    return (
        int(torch.cuda.get_device_properties(device).total_memory // 10)
        if device.type == "cuda"
        else 1 << 30
    )


def _word_of(name: str) -> int:
    return int(getattr(_abi.Args, name).offset // WORD)


def _describe(
    args: _abi.Args, name: str, dtype: torch.dtype, shape: Any, strides: Any = None
) -> None:
    if len(shape) > _abi.MAX_RANK:
        raise ValueError(f"{name} has shape {list(shape)}; wanted at most {_abi.MAX_RANK} axes")
    tensor = getattr(args, name)
    tensor.dtype = dtype_index(f"the dtype of {name}", dtype)
    tensor.rank = len(shape)
    tensor.shape[: len(shape)] = shape
    if strides is not None:
        tensor.strides[: len(shape)] = strides
        tensor.has_strides = 1


class Layout:
    """Built from one call's inputs, it serves all with their shapes, strides and options."""

    def __init__(self, operation: int, inputs: Tensors, wanted: Wanted, options: Options) -> None:
        first_name, first = next(iter(inputs.items()))
        self.device = first.device
        self.is_cuda = self.device.type == "cuda"
        if not self.is_cuda and self.device.type != "cpu":
            raise ValueError(f"{first_name} is on {self.device}; wanted a CPU or CUDA tensor")
        if self.is_cuda:
            _abi.load_cuda_wheels()
        self.operation = operation
        self.runtime = _abi.runtime()
        self.index = self.device.index or 0
        self.call = _abi.Call(
            _abi.Args(), _abi.CallOptions(device_kind=self.is_cuda, device_index=self.index)
        )
        self.args, self.options = self.call.args, self.call.options
        self._take_options(dict(options))
        self.workspace_bytes = self.saved_bytes = 0

        self.input_words = [_word_of(name) for name in inputs]
        for name, tensor in inputs.items():
            if tensor.device != self.device:
                raise ValueError(
                    f"{name} is on {tensor.device}, and {first_name} is on {self.device}"
                )
            _describe(self.args, name, tensor.dtype, tensor.shape, tensor.stride())
        self.outputs = []
        for name, dtype in wanted:
            shape = output_shape(name, inputs)
            parts = METRICS if name == "metrics" else (name,)
            for part in parts:
                _describe(self.args, part, dtype, () if name == "metrics" else shape)
            places = [(_word_of(part), i * dtype.itemsize) for i, part in enumerate(parts)]
            self.outputs.append((shape, torch.empty(shape, device="meta").stride(), dtype, places))

    def _take_options(self, options: dict[str, Any]) -> None:
        self.validates = bool(options.pop("validate", False))
        self.options.route = index_of("route", options.pop("route", "auto"), _abi.ROUTES)
        self.options.autotune = index_of(
            "autotune", options.pop("autotune", "default"), _abi.AUTOTUNE_MODES
        )
        self.options.allow_tf32 = bool(options.pop("allow_tf32", False))
        limit = options.pop("workspace_limit", None)
        if limit is not None and (isinstance(limit, str) or not 1 <= limit < 1 << 63):
            raise ValueError(f"workspace_limit is {limit!r}; wanted a number of bytes above 0")
        self.options.workspace_limit = int(limit or default_limit(self.device))
        self.args.max_seqlen = int(options.pop("max_seqlen", 0))

        self.group = None
        if "process_group" in options:
            self.group = torch.distributed.distributed_c10d._resolve_process_group(
                options.pop("process_group")
            )
            self.args.ranks, self.args.rank = self.group.size(), self.group.rank()
            self.args.vocab_offset = int(options.pop("vocab_offset"))
            self.args.vocab_size = int(options.pop("vocab_size"))
            self.args.keep_grad_hidden_local = not options.pop("sum_grad_hidden", True)
        for name in ["vocab_offset", "vocab_size", "sum_grad_hidden"]:
            if name in options:
                raise TypeError(f"{name} needs a process_group")

        settings = {name: value for name, value in options.items() if name not in _SPENT}
        self._settings = make_settings(settings.items())
        self.args.settings = self._settings.address
        if self.operation not in (*_LOSSES, Operation.GROUP_ADVANTAGES):
            for name in settings.keys() - _TRANSFORM:
                raise TypeError(
                    f"{name} is a setting of the loss, and log-probs have no use for it"
                )

    def plan(self, args: Any, stream: int) -> None:
        """Finds the sizes of the buffers for these arguments, and loads the kernels."""
        options = _abi.CallOptions.from_buffer_copy(self.options)
        options.stream = stream
        plan = _abi.Handle("plan", self.runtime, self.operation, args, ctypes.byref(options))
        info = _abi.PlanInfo()
        _abi.plan_describe(plan, ctypes.byref(info))
        self.workspace_bytes, self.saved_bytes = info.workspace_bytes, info.saved_bytes
