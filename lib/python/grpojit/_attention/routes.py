"""Chooses a route for a checked call on real tensors, and runs it."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from grpojit._attention import flash, matmuls
from grpojit._attention.tree import Scoring, Tree, is_capturing
from grpojit._native.settings import Settings
from grpojit._torch import calls
from grpojit._torch.memory import Tensors, with_values_in_memory

_HOPPER_SIZES = {(64, 64), (128, 128), (192, 128), (256, 256)}


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return bool(device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0))


def has_hopper_kernel(q: Tensor, v: Tensor) -> bool:
    fits = q.dtype != torch.float32 and (q.shape[2], v.shape[2]) in _HOPPER_SIZES
    return fits and _is_hopper(q.device)


def _is_native(q: Tensor, _k: Tensor, v: Tensor) -> bool:
    """Whether the library's kernels run. The other routes need the tree on the host."""
    return bool(q.is_cpu or q.shape[0] == 0 or has_hopper_kernel(q, v) or is_capturing(q))


def _gathering_route(q: Tensor, v: Tensor, scoring: Scoring) -> Any:
    return flash if flash.serves(q, v, scoring) else matmuls


def _readable(tensor: Tensor, for_tma: bool) -> Tensor:
    tensor = with_values_in_memory(tensor)
    *outer, inner = tensor.stride()
    # TMA reads 16 bytes at a time, and cannot repeat a row.
    suits_tma = tensor.data_ptr() % 16 == 0 and all(step > 0 and step % 8 == 0 for step in outer)
    if inner == 1 and (suits_tma or not for_tma):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _without_autocast(tensor: Tensor) -> Any:
    kind = tensor.device.type
    is_on = torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else contextlib.nullcontext()


def _native_call(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tree: Tree, scoring: Scoring
) -> tuple[Tensors, Settings]:
    inputs = {"q": q, "k": k, "v": v, "tree_index": tree.index}
    if sinks is not None:
        inputs["sinks"] = sinks.contiguous()
    named = scoring._asdict() | {
        "deterministic": torch.are_deterministic_algorithms_enabled() or None
    }
    return inputs, {f"attention_{name}": each for name, each in named.items() if each is not None}


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tree: Tree, scoring: Scoring
) -> list[Tensor]:
    """The output and the log-sum-exp, both contiguous."""
    for_tma = has_hopper_kernel(q, v)
    q, k, v = (_readable(each, for_tma) for each in (q, k, v))
    if _is_native(q, k, v):
        inputs, settings = _native_call(q, k, v, sinks, tree, scoring)
        wanted = ("output", q.dtype), ("log_sum_exp", torch.float32)
        return calls.call("tree_attention", inputs, wanted, settings)
    with _without_autocast(q):
        output, log_sum_exp = _gathering_route(q, v, scoring).forward(q, k, v, tree, scoring)
        if sinks is not None:
            # A sink only adds to the denominator. Given these two, a backward needs no change.
            output.mul_((log_sum_exp - sinks[:, None]).sigmoid().T[..., None])
            log_sum_exp = log_sum_exp.logaddexp(sinks[:, None])
    return [output.contiguous(), log_sum_exp]


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    output: Tensor,
    log_sum_exp: Tensor,
    grad_output: Tensor,
    tree: Tree,
    scoring: Scoring,
) -> list[Tensor]:
    """The gradients of q, k, v, and of the sinks if there are any."""
    for_tma = has_hopper_kernel(q, v)
    q, k, v, output, grad_output = (
        _readable(each, for_tma) for each in (q, k, v, output, grad_output)
    )
    if _is_native(q, k, v):
        inputs, settings = _native_call(q, k, v, sinks, tree, scoring)
        names = [name for name in ("q", "k", "v", "sinks") if name in inputs]
        wanted = tuple((f"grad_{name}", inputs[name].dtype) for name in names)
        inputs |= {"output": output, "log_sum_exp": log_sum_exp, "grad_output": grad_output}
        return calls.call("tree_attention_backward", inputs, wanted, settings)
    with _without_autocast(q):
        gradients: list[Tensor] = _gathering_route(q, v, scoring).backward(
            q, k, v, output, log_sum_exp, grad_output, tree, scoring
        )
        if sinks is not None:
            deltas = (grad_output.float() * output).sum(2).T
            gradients.append(-((sinks[:, None] - log_sum_exp).exp() * deltas).sum(1))
    return gradients
