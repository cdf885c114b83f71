"""Finds out whether a model's logits are what a trainer takes them for, and gets its own if not.

It takes them for softcap(scale * (hidden @ weight.T + bias)), and never runs the model's head.
"""

import contextlib
import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from grpojit import TokenStats, token_stats

# The hooks and forwards that these packages put on a layer move, gather or cast its weight, and
# leave its formula alone.
_PLUMBING = (
    "torch.distributed.",
    "transformers.distributed.",
    "transformers.integrations.tensor_parallel",
    "deepspeed.",
    "accelerate.",
    "trl.",
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The sizes of the probe's logits. Zero shows an offset, and the largest a cap that a young model's
# logits would not yet reach.
_PROBE_SIZES = (0.0, 1.0, 32.0, 1024.0)
_PROBE_TOLERANCE = 1e-4


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets attributes for a while, in the object's own dict."""
    names = vars(owner)
    before = {name: names[name] for name in attributes if name in names}
    names.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del names[name]
        names.update(before)


def _is_plumbing(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_PLUMBING)


def unwrapped(layer: Any) -> Any:
    """The layer inside FSDP1's wrapper."""
    return getattr(layer, "_fsdp_wrapped_module", layer)


def why_not_linear(layer: Any) -> str | None:
    """None if the layer's weight and bias say all that it does."""
    hooks = [hook for name in _HOOKS for hook in getattr(layer, name).values()]
    hooks += [layer._hf_hook] if hasattr(layer, "_hf_hook") else []
    for hook in hooks:
        if not _is_plumbing(hook):
            return f"it has a hook, {getattr(hook, '__qualname__', type(hook).__name__)}"
    if isinstance(layer, torch._dynamo.OptimizedModule):
        return why_not_linear(layer._orig_mod)
    # accelerate keeps the forward that its hook runs under this name.
    forward = getattr(layer, "_old_forward", layer.forward)
    if hasattr(layer, "modules_to_save") and forward.__module__.startswith("peft."):
        # PEFT's wrapper runs one of these, and shows that one's weight as its own.
        copies = layer.original_module, *layer.modules_to_save.values()
        return next(filter(None, map(why_not_linear, copies)), None)
    if type(layer).forward is not nn.Linear.forward:
        kind = "has an adapter" if hasattr(layer, "base_layer") else "is not a plain linear layer"
        return f"it {kind} ({type(layer).__module__}.{type(layer).__name__})"
    if getattr(forward, "__func__", None) is not nn.Linear.forward and not _is_plumbing(forward):
        return "its forward was replaced"
    weight = layer.weight
    if type(weight) not in (Tensor, nn.Parameter, DTensor) or not weight.is_floating_point():
        return f"its weight is quantised or packed (a {type(weight).__name__} of {weight.dtype})"
    return None


class _BackboneOutput(BaseModelOutputWithPast):
    """Only the hidden states. Any other field that a model passes on is None."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


def _answering(module: Any, answer: Any) -> Any:
    """Passes by the module's hooks too, and by any compiled form of its call."""
    return replaced(module, forward=answer, _call_impl=answer, _compiled_call_impl=None)


def _is_from(package: str, function: Any) -> bool:
    """By where its code is, since a wrapper takes on the `__module__` of what it wraps."""
    return bool(getattr(function, "__globals__", {}).get("__package__", "").startswith(package))


def _own_forward(model: Any) -> Any:
    """Below accelerate's wrapper, which would copy the logits to fp32, and below TRL's.

    TRL's holds the forward of the model that it was put on. So in a copy, it runs the original.
    """
    forward = getattr(model, "_original_forward", model.forward)
    while isinstance(getattr(forward, "__self__", None), PreTrainedModel):
        function = inspect.unwrap(forward.__func__, stop=lambda f: not _is_from("grpojit", f))
        if not _is_from("trl", function):
            return types.MethodType(function, model)
        forward = inspect.getclosurevars(function).nonlocals["original_forward"]
        if isinstance(forward, functools.partial):
            forward = getattr(model, "_old_forward", forward)
    return forward


def _after_backbone(model: Any, hidden: Tensor, ids: Tensor) -> Tensor:
    """Runs the model's own forward on [N] ids, with a backbone that only answers [N, H] states."""
    calls: list[None] = []

    def backbone(*_: Any, **__: Any) -> Any:
        calls.append(None)
        return _BackboneOutput(last_hidden_state=hidden[None])

    # A few models, such as OPT, call a decoder inside their backbone.
    bodies = {model.base_model, getattr(model, "model", model), model.get_decoder()}
    bodies = {body for body in bodies if model.get_output_embeddings() not in body.modules()}
    forward = _own_forward(model)
    hooks = {key: hook for key, hook in model._forward_hooks.items() if not _is_plumbing(hook)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            replaced(model, forward=forward, _forward_hooks=hooks, _forward_pre_hooks={})
        )
        for body in bodies:
            stack.enter_context(_answering(body, backbone))
        logits = model._call_impl(input_ids=ids[None]).logits
    if len(calls) != 1 or logits.shape[:-1] != (1, len(hidden)):
        raise RuntimeError("its logits do not come from one call of its backbone")
    return logits.squeeze(0)


def own_logits(model: Any, hidden: Tensor, reason: str) -> Tensor:
    """[N, V], through the head's own forward and all that the model does around it."""
    # Not every forward takes no tokens, and each rank must run the head to meet its collectives.
    rows = hidden if len(hidden) else torch.cat([hidden, hidden.new_zeros(1, hidden.shape[1])])
    try:
        logits = _after_backbone(model, rows, rows.new_zeros(len(rows), dtype=torch.long))
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        raise RuntimeError(
            f"grpojit cannot score {type(model).__name__}: its head cannot be fused, since"
            f" {reason}, and its own logits cannot be had: {error}"
        ) from error
    return logits if len(hidden) else logits[:0]


def _agree(got: Tensor, want: Tensor) -> bool:
    errors = (got - want).nan_to_num(0).abs().amax(-1)
    return bool((errors <= _PROBE_TOLERANCE * want.nan_to_num(0, 0, 0).abs().amax(-1)).all())


def difference_around_head(
    model: Any, like: Tensor, scale: float, softcap: float | None
) -> str | None:
    """Compares the model's own logits, for states `like` these, with the formula. None if equal.

    A small linear map in fp32 stands in for the head. The comparison then needs no weights and no
    collective, and gives every rank the same answer.
    """
    layer, width, device = model.get_output_embeddings(), like.shape[-1], like.device
    vocab = getattr(layer, "out_features", None) or model.config.get_text_config().vocab_size
    fp32 = {"dtype": torch.float32, "device": device}
    # Whole numbers times powers of two, which a model may cast to any dtype without loss.
    row = torch.arange(width, **fp32) % 5 - 1
    hidden = torch.tensor(_PROBE_SIZES, **fp32)[:, None] * row
    ids = torch.arange(len(hidden), device=device)
    mix = torch.linspace(0.5, 1.5, width, **fp32)
    columns = torch.linspace(-0.25, 0.5, vocab, **fp32)

    def stand_in(states: Tensor) -> Tensor:
        logits = (states.to(**fp32) * mix).mean(-1, keepdim=True) * columns
        return logits if getattr(layer, "bias", None) is None else logits + columns.flip(0)

    try:
        with _answering(layer, stand_in), torch.enable_grad():
            got, again = (_after_backbone(model, hidden, ids).to(device) for _ in range(2))
            moved = _after_backbone(model, hidden.flip(0), ids + len(ids)).to(device).flip(0)
    except Exception as error:
        return f"its logits could not be checked ({type(error).__name__}: {error})"
    # Logits that differ from run to run, as under dropout, say nothing about their positions.
    if _agree(again, got) and not _agree(moved, got):
        raise RuntimeError(
            f"grpojit cannot score {type(model).__name__}: its logits depend on a token's position"
            " or on the input ids, and the trainer gives its head only the hidden states"
        )
    want = stand_in(hidden) * scale
    if softcap is not None:
        want = softcap * torch.tanh(want / softcap)
    if got.shape != want.shape:
        return f"the model gives {got.shape[-1]} logits for the head's {vocab} rows"
    # Even one that changes nothing yet would never be trained.
    if got.requires_grad:
        return "a trained parameter outside it shapes the logits"
    if got.isnan().any() or not _agree(got, want):
        return (
            f"the model changes its logits in a way that the trainer's scale of {scale:g} and cap"
            f" of {softcap} do not describe"
        )
    return None


class HeadCheck:
    """What a trainer has learnt of each model's head, and the fallback for one that differs."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._differences: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

    def why_not_fused(
        self, model: Any, hidden: Tensor, scale: float, softcap: float | None
    ) -> str | None:
        if model not in self._differences:
            self._differences[model] = difference_around_head(model, hidden, scale, softcap)
        # Hooks and adapters come and go, so the layer is looked at on every call.
        return why_not_linear(unwrapped(model.get_output_embeddings())) or self._differences[model]

    def from_logits(
        self, model: Any, run: Callable[[], Tensor], targets: Tensor, reason: str, **keywords: Any
    ) -> TokenStats:
        self.warn_once(
            f"grpojit: the head of {type(model).__name__} cannot be fused, since {reason}."
            " The model's own logits are used, which takes more time and memory"
        )
        logits = run()
        logits = logits.float() if logits.dtype == torch.float64 else logits
        targets = targets.to(logits.device)
        has_logit = (targets >= 0) & (targets < logits.shape[-1])
        return token_stats(logits, targets, mask=has_logit, **keywords)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
