"""Attention over a prefix tree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpojit._attention import routes
from grpojit._attention.tree import Scoring, Tree, tree_of
from grpojit._native.values import to_number, to_whole
from grpojit._torch import tracing
from grpojit._torch.autograd import Gradients, first_order
from grpojit._torch.memory import require_storage, with_values_in_memory

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# The library's limits, which hold on every route.
_MOST_HEAD_SIZE = 1024
_RANGES = {"scale": (1e-30, 3e38), "window": (1, 2**62), "softcap": (1e-4, 1e4)}


def _check(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], *shape: int | str) -> None:
    """A word in `shape` stands for any size."""
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; wanted {' or '.join(map(str, dtypes))}")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and size != wanted for size, wanted in zip(tensor.shape, shape)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; wanted [{wanted}]")


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, sinks: Tensor | None) -> None:
    _check("q", q, _FLOATS, "N", "heads", "D")
    tokens, heads, size = q.shape
    _check("k", k, (q.dtype,), tokens, "kv_heads", size)
    _check("v", v, (q.dtype,), tokens, k.shape[1], "Dv")
    _check("subtree_ends", ends, (torch.int32, torch.int64), tokens)
    if sinks is not None:
        _check("sinks", sinks, _FLOATS, heads)
    if not 0 < k.shape[1] <= heads or heads % k.shape[1]:
        raise ValueError(f"k has {k.shape[1]} heads, which does not divide q's {heads}")
    for name, width in ("q", size), ("v", v.shape[2]):
        if not 1 <= width <= _MOST_HEAD_SIZE:
            raise ValueError(f"{name} has heads of size {width}; wanted 1 to {_MOST_HEAD_SIZE}")
    for name, tensor in ("k", k), ("v", v), ("subtree_ends", ends), ("sinks", sinks):
        if tensor is not None and tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q on {q.device}")


def _scoring(q: Tensor, scale: float | None, window: int | None, softcap: float | None) -> Scoring:
    if q.device.type not in ("cpu", "cuda"):
        raise ValueError(f"q is on {q.device}; wanted a CPU or CUDA tensor")
    for (name, (least, most)), value in zip(_RANGES.items(), (scale, window, softcap)):
        if value is not None and not least <= value <= most:
            raise ValueError(f"{name} is {value}; wanted None, or from {least:g} to {most:g}")
    # The kernels count in 32 bits.
    window = None if window is None else min(window, 2**30)
    return Scoring(q.shape[2] ** -0.5 if scale is None else scale, window, softcap)


def _forward_in_graph(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ends: Tensor, *settings: Any
) -> list[Tensor]:
    scoring = _scoring(q, *settings)
    return routes.forward(q, k, v, sinks, tree_of(ends, in_graph=True), scoring)


def _fake_forward(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    tokens, heads, _size = q.shape
    return [q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)]


def _backward_in_graph(*arguments: Any) -> list[Tensor]:
    q, k, v, sinks, output, log_sum_exp, grad_output, ends, *settings = arguments
    tree, scoring = tree_of(ends, in_graph=True), _scoring(q, *settings)
    gradients = routes.backward(q, k, v, sinks, output, log_sum_exp, grad_output, tree, scoring)
    return [gradient.contiguous() for gradient in gradients]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in arguments[:4] if each is not None]


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? sinks"
_TREE = "Tensor subtree_ends, float? scale, SymInt? window, float? softcap"
tracing.define(
    "_tree_attention",
    f"({_INPUTS}, {_TREE}) -> Tensor[]",
    _forward_in_graph,
    _fake_forward,
    tracing.OUTSIDE_CUDA_GRAPHS,
)
tracing.define(
    "_tree_attention_backward",
    f"({_INPUTS}, Tensor output, Tensor log_sum_exp, Tensor grad_output, {_TREE}) -> Tensor[]",
    _backward_in_graph,
    _fake_backward,
    tracing.OUTSIDE_CUDA_GRAPHS,
)


@dataclass
class _Request:
    eager: bool
    # The last arguments of the routes, or while tracing those of the operators.
    tree: tuple[Tree, Scoring] | tuple[Any, ...]


def _backward(ctx: Any, upstream: Gradients) -> tuple[Tensor, Gradients]:
    *inputs, output, log_sum_exp = ctx.saved_tensors
    run: Any = routes.backward if ctx.request.eager else torch.ops.grpojit._tree_attention_backward
    gradients = run(*inputs, output, log_sum_exp, *upstream, *ctx.request.tree)
    return output, [*gradients, None][: len(inputs)]


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: _Request, *inputs: Any) -> Tensor:
        run: Any = routes.forward if request.eager else torch.ops.grpojit._tree_attention
        output, log_sum_exp = run(*inputs, *request.tree)
        ctx.request = request
        ctx.save_for_backward(*inputs, output, log_sum_exp)
        return output

    backward = staticmethod(first_order(_backward))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ends: Tensor, *settings: Any
) -> Tensor:
    named = {"q": q, "k": k, "v": v, "subtree_ends": ends} | (
        {} if sinks is None else {"sinks": sinks}
    )
    eager = tracing.is_eager(named.values())
    for name, tensor in named.items() if eager else ():
        if tensor.layout is torch.strided and not tensor._is_zerotensor():
            require_storage(name, tensor)
    kind = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        q, k, v = (each.to(dtype) if each.dtype in _FLOATS else each for each in (q, k, v))
    _check_tensors(q, k, v, ends, sinks)
    if eager:
        scoring = _scoring(q, *settings)
        request = _Request(True, (tree_of(with_values_in_memory(ends)), scoring))
    else:
        request = _Request(False, (ends, *settings))
    sinks = None if sinks is None else with_values_in_memory(sinks).float()
    return _TreeAttention.apply(request, q, k, v, sinks)


tracing.LIBRARY.define(f"tree_attention({_INPUTS}, {_TREE}) -> Tensor")
# Tracing sees through it, to its forward and backward.
tracing.LIBRARY.impl("tree_attention", _attend, "CompositeImplicitAutograd")


def _plain(name: str, value: Any, kind: type, convert: Any) -> Any:
    if isinstance(value, Tensor) and value.requires_grad:
        raise ValueError(f"{name} requires a gradient, and would get none; detach it")
    is_plain = value is None or type(value) in (kind, torch.SymInt, torch.SymFloat)
    return value if is_plain else convert(name, value)


def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    subtree_ends: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention in which token i sees token j when `j <= i < subtree_ends[j]`.

    q is [N, heads, D], k is [N, kv_heads, D] and v is [N, kv_heads, Dv]. It returns [N, heads, Dv].
    Give every layer the same `subtree_ends` tensor. docs/attention.md has the rest.
    """
    named = {"q": q, "k": k, "v": v, "subtree_ends": subtree_ends}
    if sinks is not None:
        named["sinks"] = sinks
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; wanted a tensor")
    run = _attend if tracing.is_eager(named.values()) else torch.ops.grpojit.tree_attention
    return run(
        q,
        k,
        v,
        sinks,
        subtree_ends,
        _plain("scale", scale, float, to_number),
        _plain("window", window, int, to_whole),
        _plain("softcap", softcap, float, to_number),
    )
