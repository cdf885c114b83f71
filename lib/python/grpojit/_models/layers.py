"""The layers that move information between tokens, when the tokens are the rows of a tree.

Both kinds get the tree as a keyword of their call. So a checkpointed layer is recomputed with its
own tree, and a call without the keyword runs as it always did.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

import grpojit

ATTENTION_KEYWORD = "grpojit_attention"
# transformers' keyword for the sequences of a packed row. Some blocks pass their mixer no other.
MIXER_KEYWORD = "seq_idx"
RULE_ATTRIBUTE = "_grpojit_rule"
# Earlier models number their tokens themselves, as `cache_position`.
TOO_OLD = (
    f"shared prefixes need transformers 5.4, and this is {transformers.__version__}"
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4)
    else None
)


class Unshareable(Exception):
    """Its message says why a model or a call must run as it was."""


class ReplacedForward:
    """Stands as a module's `forward`. Unlike a closure, it is copied and pickled with it."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.module, self.before = module, vars(module).get("forward")
        self.function: Callable[..., Any] | None = function
        module.forward = self

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.before is not None:
            return self.before(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.function is None:
            return self.stock(*args, **kwargs)
        return self.function(self.stock, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def undo(self) -> None:
        # A wrapper that came later keeps calling this one.
        self.function = None
        if vars(self.module).get("forward") is self:
            del self.module.forward
            if self.before is not None:
                self.module.forward = self.before


class Rule(NamedTuple):
    """What one layer's own attention function was seen to do. It is kept on that layer."""

    window: int | None
    applies_softcap: bool
    applies_sinks: bool


def attend(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, rule: Rule, options: Any) -> Tensor:
    """From [1, heads, N, D] to [1, N, heads, Dv], as transformers' attention functions go."""
    # A norm or a rotary embedding in fp32 widens q and k.
    q, k, v = (each.squeeze(0).transpose(0, 1).to(v.dtype) for each in (q, k, v))
    output = grpojit.tree_attention(
        q,
        k,
        v,
        ends,
        scale=options.get("scaling"),
        window=rule.window,
        softcap=options.get("softcap") if rule.applies_softcap else None,
        sinks=options.get("s_aux") if rule.applies_sinks else None,
    )
    return output.contiguous().unsqueeze(0)


def no_mask(device: torch.device) -> Tensor:
    """transformers hands a 4-D mask to the layers as it is, and so builds no N x N one."""
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


class TreeAttention(NamedTuple):
    """A tuple, so that the hooks which move a layer's inputs to its device move the tree too."""

    subtree_ends: Tensor

    def run(
        self, _: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any
    ) -> Any:
        rule = getattr(module, RULE_ATTRIBUTE, None)
        if rule is None or options.get("dropout") or mask is None or mask.numel():
            raise RuntimeError(
                f"grpojit: {type(module).__name__} has a dropout or a mask that it did not have"
                " when it was checked, or is new; undo() the sharing and share again"
            )
        return attend(q, k, v, self.subtree_ends, rule, options), None


def _attention(stock: Any, /, *args: Any, **options: Any) -> Any:
    replacement = options.pop(ATTENTION_KEYWORD, None)
    if replacement is None:
        return stock(*args, **options)
    names = ("module", "query", "key", "value", "attention_mask")[len(args) :]
    return replacement.run(stock, *args, *[options.pop(name) for name in names], options)


_stock_get_interface: Any = getattr(AttentionInterface, "get_interface", None)
_users: weakref.WeakSet[Any] = weakref.WeakSet()


def _get_interface(self: Any, *args: Any, **kwargs: Any) -> Any:
    return functools.partial(_attention, _stock_get_interface(self, *args, **kwargs))


def intercept_attention(user: Any) -> None:
    """Makes transformers' attention functions heed the keyword, without touching any config."""
    if TOO_OLD:
        raise Unshareable(TOO_OLD)
    _users.add(user)
    if AttentionInterface.get_interface is _stock_get_interface:
        AttentionInterface.get_interface = _get_interface


def release_attention(user: Any) -> None:
    _users.discard(user)
    if not _users and getattr(AttentionInterface, "get_interface", None) is _get_interface:
        AttentionInterface.get_interface = _stock_get_interface


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """values[rows], with zeros at -1. On a GPU an embedding sums its gradient in fp32, in order."""
    table = functional.pad(values.reshape(len(values), -1), (0, 0, 1, 0))
    taken = functional.embedding(rows.to(values.device) + 1, table, padding_idx=0)
    return taken.view(*rows.shape, *values.shape[1:])


class Unpacking(NamedTuple):
    rows: Tensor  # [sequences, length]: each token's row in the tree, or -1
    slots: Tensor  # [N]: for each row, one of its places in `rows`, flattened


def run_unpacked(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The forward of a mixer, which is a recurrent or convolution layer."""
    unpacking = kwargs.get(MIXER_KEYWORD)
    if not isinstance(unpacking, Unpacking):
        return stock(*args, **kwargs)
    del kwargs[MIXER_KEYWORD]
    kwargs.pop(ATTENTION_KEYWORD, None)
    if "attention_mask" in kwargs:
        kwargs["attention_mask"] = unpacking.rows >= 0
    tree = args[0] if args else kwargs.pop("hidden_states")
    output = stock(take_rows(tree.squeeze(0), unpacking.rows), *args[1:], **kwargs)
    sequences = output[0] if isinstance(output, tuple) else output
    tree = sequences.flatten(0, 1).index_select(0, unpacking.slots).unsqueeze(0)
    return (tree, *output[1:]) if isinstance(output, tuple) else tree
