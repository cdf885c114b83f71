"""Checks that a backbone gives the same result on a tree as on a batch.

It runs a few passes over one small batch of its own, so every rank makes the same calls:

1. The batch, as it was. Each attention layer's rule is found, and what each layer gives is kept.
2. The tree. Each layer's output is compared with the kept one and then replaced by it. So rounding
   never adds up, and a token that takes another expert disturbs no later layer.
3. The tree in training mode, with NaN in one branch. Whatever else mixes tokens spreads it, even
   with weights that are still zero.
4. The batch with one input changed at a time, and a packed row, to learn which calls can share.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

import grpojit
from grpojit._models import layers
from grpojit._models.attention_rule import find_rule, watched_masks
from grpojit._models.layers import ReplacedForward, Rule, Unshareable
from grpojit._models.tree_call import Traits, first_slots, token_axis, tree_keywords

# A letter is a token and a dot is padding. The tree has 43 rows, a size that no model has.
_BATCH = (
    "abcdefghijklm",
    "abcdnop......",
    "abcdnqrstu...",
    "abvw.........",
    "abcdefxyz....",
    "abc..........",
    "...ABCDEFGHIJ",
    "...ABKLMN....",
    "...ABKOPQ....",
)
# The line and the columns of a branch that has rows of other branches on both sides.
_POISONED = (1, slice(5, 7))
# Of one layer's output for one token, relative to its size.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 4e-2
# The share of tokens that rounding may send to another expert.
_REROUTED = 0.25
_ROUTING = {"topk", "sort", "argsort", "argmax", "max"}
# Larger buffers are quantised weights or tables, which no forward writes.
_LARGEST_STATE = 1 << 20


@contextlib.contextmanager
def _undisturbed(backbone: nn.Module, device: torch.device) -> Iterator[None]:
    """Runs a model in eval mode, uncompiled and seeded, and leaves no trace of that."""
    modules = list(backbone.modules())
    modes = [module.training for module in modules]
    buffers = [(module, dict(module._buffers)) for module in modules if module._buffers]
    # A rotary embedding keeps the length that goes with its buffers in plain attributes.
    plain = [(m, dict(vars(m))) for m, _ in buffers if not m._parameters and not m._modules]
    small = [b for b in backbone.buffers() if b.numel() <= _LARGEST_STATE and not b.is_meta]
    values = [buffer.clone() for buffer in small]
    devices = {each.device for each in backbone.parameters()} | {device}
    gpus = [each.index for each in devices if each.type == "cuda"]
    # A weight that autocast first casts without a gradient would get none in the real call.
    cached = torch.is_autocast_cache_enabled()
    with torch.no_grad(), torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
        try:
            torch.set_autocast_cache_enabled(False)
            for random in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                random.manual_seed(0)
            for module in modules:
                module.training = False
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            for module, attributes in plain:
                vars(module).update(attributes)
            for module, before in buffers:
                module._buffers.update(before)
            for buffer, value in zip(small, values):
                if not torch.equal(buffer, value):
                    buffer.data.copy_(value)
            for module, mode in zip(modules, modes):
                module.training = mode


@contextlib.contextmanager
def _changing_outputs(modules: Iterable[Any], change: Callable[..., Tensor]) -> Iterator[None]:
    """Calls `change(module, tensor, keywords)` on the first output of each of the modules."""

    def hook(module: Any, _: Any, keywords: Any, output: Any) -> Any:
        if type(output) is tuple and output and isinstance(output[0], Tensor):
            return (change(module, output[0], keywords), *output[1:])
        return change(module, output, keywords) if isinstance(output, Tensor) else output

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        yield


def _by_token(tensor: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """A view whose first two axes are a batch's, if the tensor has a value for each token."""
    axis = token_axis(tensor, shape)
    if axis is not None:
        return tensor.movedim((axis, axis + 1), (0, 1))
    return tensor.unflatten(0, shape) if tensor.shape[:1] == (shape[0] * shape[1],) else None


class _Operations(TorchFunctionMode):
    """Notes a choice of experts, and a count of the tree's rows outside of one.

    Such a count stands for positions, and may matter only far beyond the probe's length.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.routing, self.counts_rows = size, False, False

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.routing |= getattr(function, "__name__", "") in _ROUTING
        self.counts_rows |= (
            function is torch.arange and len(result) == self.size and not self.routing
        )
        return result


class Probe:
    def __init__(self, backbone: Any, forward: Callable[..., Any], device: torch.device) -> None:
        self._backbone, self._forward, self._device = backbone, forward, device
        self._rules: dict[nn.Module, Rule] = {}
        self._kept: dict[Any, list[Tensor]] = {}
        self._tolerance = _HALF_TOLERANCE if torch.is_autocast_enabled(device.type) else _TOLERANCE
        # A finding waits for the end of its pass, since FSDP and ZeRO expect a forward to finish.
        self._findings: list[str] = []

    def run(self, patches: list[ReplacedForward]) -> Traits:
        """Readies the layers for trees, adding to `patches`, or raises `Unshareable`."""
        try:
            with _undisturbed(self._backbone, self._device):
                return self._passes(patches)
        except (Unshareable, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            failure = f"it fails on a tree ({type(error).__name__}: {error})"
            raise Unshareable(next(iter(self._findings), failure)) from error

    def _passes(self, patches: list[ReplacedForward]) -> Traits:
        self._make_batch()
        modules = list(self._backbone.modules())
        blocks = [each for each in modules if isinstance(each, GradientCheckpointingLayer)]
        mixers = [m for m in modules if any(isinstance(c, nn.Conv1d) for c in m.children())]
        watched = {*blocks, *mixers, *(child for block in blocks for child in block.children())}
        hidden = self._run_batch(watched)
        if not self._rules:
            raise Unshareable("no layer passes its keywords to transformers' attention interface")
        mixers = [
            m for m in mixers if m in self._kept and self._rules.keys().isdisjoint(m.modules())
        ]
        patches += [ReplacedForward(mixer, layers.run_unpacked) for mixer in mixers]
        if mixers:
            self._tree_call[layers.MIXER_KEYWORD] = layers.Unpacking(self._tree.rows, self._slots)
        self._compare_tree(watched, hidden)
        has_dropout = self._poison_a_branch(mixers)
        for module, rule in self._rules.items():
            setattr(module, layers.RULE_ATTRIBUTE, rule)
        windows = [rule.window for rule in self._rules.values() if rule.window]
        kinds = " ".join(str(getattr(module, "rope_type", "")) for module in modules)
        depends_on_width = "dynamic" in kinds or "longrope" in kinds
        plain = self._live_result()
        return Traits(
            shortest_window=min(windows, default=None),
            reads_packing=self._reads_packing(),
            has_attention_dropout=has_dropout,
            unpacks=bool(mixers),
            depends_on_width=depends_on_width,
            is_relative=not mixers and not depends_on_width and self._is_relative(plain),
            text_types=self._text_types(plain),
        )

    def _make_batch(self) -> None:
        letters = torch.tensor([[ord(c) for c in line] for line in _BATCH], device=self._device)
        ids = letters % self._backbone.config.get_text_config().vocab_size
        mask = letters != ord(".")
        self._batch_call = {"input_ids": ids, "attention_mask": mask.long()}
        # From the letters, so that a small vocabulary gives the same tree.
        self._tree = tree = grpojit.prefix_tree(letters, mask)
        self._size = len(tree.tokens)
        self._slots = first_slots(tree.rows, self._size)
        tokens = ids.flatten()[self._slots]
        self._tree_call = tree_keywords(tokens, tree.positions, tree.subtree_ends)

    def _pass(self, call: dict[str, Any], attention: Any = None) -> Tensor:
        call = call | {"use_cache": False, "return_dict": True}
        if attention is not None:
            call[layers.ATTENTION_KEYWORD] = types.SimpleNamespace(run=attention)
        hidden = self._forward(**call).last_hidden_state
        self._raise_findings()
        return hidden

    def _raise_findings(self) -> None:
        if self._findings:
            raise Unshareable(self._findings[0])

    def _keep(self, key: Any, tensor: Tensor, _: Any = None) -> Tensor:
        if tensor.dtype in (torch.bfloat16, torch.float16):
            self._tolerance = _HALF_TOLERANCE
        self._kept.setdefault(key, []).append(tensor.to("cpu", copy=True))
        return tensor

    def _run_batch(self, watched: set[Any]) -> Tensor:
        def attention(stock: Any, module: Any, *inputs: Any) -> Any:
            *qkv, mask, options = inputs
            output = stock(module, *qkv, mask, **options)
            for tensor in *(each.transpose(1, 2) for each in qkv), output[0]:
                self._keep((module, "attention"), tensor)
            try:
                rule = find_rule(
                    stock, module, tuple(qkv), mask, options, self._tree, masks, self._tolerance
                )
                if self._rules.setdefault(module, rule) != rule:
                    raise Unshareable(f"its {type(module).__name__} attends in several ways")
            except Unshareable as reason:
                self._findings.append(str(reason))
            except (ValueError, TypeError, NotImplementedError) as error:
                self._findings.append(f"tree attention cannot serve it ({error})")
            return output

        implementation = self._backbone.config.get_text_config()._attn_implementation
        with watched_masks(implementation) as masks, _changing_outputs(watched, self._keep):
            return self._pass(self._batch_call, attention)

    def _settle(self, module: Any, got: Tensor, want: Tensor, rerouted: float = 0) -> Tensor:
        """Compares the tree's values with the batch's, and returns the batch's in their place."""
        settled, rows = got.clone(), self._tree.rows.cpu()
        tree, batch = _by_token(settled, (1, self._size)), _by_token(want, tuple(rows.shape))
        if tree is None or batch is None:
            return got
        live = batch[rows >= 0].float().reshape(int((rows >= 0).sum()), -1)
        errors = (tree[0].cpu()[rows[rows >= 0]].reshape(live.shape) - live).norm(dim=1)
        sizes = live.norm(dim=1)
        agree = errors <= self._tolerance * sizes.clamp(min=sizes.median())
        if len(rows[rows >= 0][~agree].unique()) > rerouted * self._size:
            self._findings.append(f"its {type(module).__name__} gives another result on a tree")
        tree[0] = batch.flatten(0, 1)[self._slots.cpu()]
        return settled

    def _compare_tree(self, watched: set[Any], hidden: Tensor) -> None:
        operations = _Operations(self._size)

        def settle(module: Any, output: Tensor, _: Any) -> Tensor:
            routed = operations.routing
            if self._kept.get(module):
                output = self._settle(module, output, self._kept[module].pop(0), routed * _REROUTED)
            operations.routing = routed and not isinstance(module, GradientCheckpointingLayer)
            return output

        def attention(_: Any, module: Any, *inputs: Any) -> Any:
            kept = self._kept[module, "attention"]
            for each in inputs[:3]:
                self._settle(module, each.transpose(1, 2), kept.pop(0))
            operations.routing = False
            return kept.pop(0).flatten(0, 1)[self._slots.cpu()][None].to(inputs[0].device), None

        with _changing_outputs(watched, settle), operations:
            got = self._pass(self._tree_call, attention)
        self._settle(self._backbone, got, hidden.cpu())
        self._raise_findings()
        if operations.counts_rows:
            raise Unshareable("it numbers its tokens itself, rather than by position_ids")
        if got.shape != (1, self._size, *hidden.shape[2:]):
            raise Unshareable("it gives no hidden state for each token")

    def _poison_a_branch(self, mixers: list[Any]) -> bool:
        """Returns whether attention has dropout, which only training mode shows."""
        poisoned, dropouts = self._tree.rows[_POISONED].tolist(), []

        def check(tensor: Tensor) -> None:
            rows = tensor[0].isnan().flatten(1).any(1).nonzero().flatten().tolist()
            if set(rows) - set(poisoned):
                self._findings.append("it mixes tokens in a layer other than attention")

        def poison(_: Any, tensor: Tensor, keywords: Any = None) -> Tensor:
            tensor = tensor.clone()
            tensor[0, poisoned] = torch.nan
            return tensor

        # These two may mix tokens. Their masked products would spread NaN to every row.
        def attention(_: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
            mask, options = rest
            dropouts.append(options.get("dropout"))
            if mask is None or mask.numel():
                self._findings.append("it makes its own mask")
            for each in q, k, v:
                check(each.transpose(1, 2))
            return poison(module, v.new_ones(1, self._size, q.shape[1], v.shape[3])), None

        def mixer(module: Any, output: Tensor, keywords: Any) -> Tensor:
            unpacked = layers.MIXER_KEYWORD in keywords
            return poison(module, output.nan_to_num()) if unpacked else output

        for module in self._backbone.modules():
            # In training these would checkpoint or drop layers, or demand more inputs.
            if not isinstance(module, (PreTrainedModel, GradientCheckpointingLayer)):
                module.training = True
        embeddings = [self._backbone.get_input_embeddings()]
        with _changing_outputs(embeddings, poison), _changing_outputs(mixers, mixer):
            hidden = self._pass(self._tree_call, attention)
        for module in self._backbone.modules():
            module.training = False
        check(hidden)
        self._raise_findings()
        if not hidden.isnan().any():
            raise Unshareable("its result does not come from its input embeddings")
        return any(dropouts)

    def _reads_packing(self) -> bool:
        apart = []

        def attention(stock: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
            first = torch.zeros_like(v)
            first[:, :, :3] = 1
            output = stock(module, torch.zeros_like(q), k, first, rest[0], **rest[1])
            apart.append(not output[0][:, 3:].any())
            return output

        positions = torch.tensor([[0, 1, 2, 0, 1]], device=self._device)
        ids = self._batch_call["input_ids"][:1, :5]
        self._pass({"input_ids": ids, "position_ids": positions}, attention)
        return all(apart)

    def _live_result(self, **more: Tensor) -> Tensor:
        hidden = self._pass(self._batch_call | more)
        return hidden[self._tree.rows.to(hidden.device) >= 0]

    def _is_relative(self, plain: Tensor) -> bool:
        """Whether positions reach the result only through rotary embeddings."""
        modules = self._backbone.modules()
        rotary = [m for m in modules if any(name.endswith("inv_freq") for name in m._buffers)]
        width = len(_BATCH[0])
        shift = (
            getattr(self._backbone.config.get_text_config(), "max_position_embeddings", 0) - width
        )
        if not rotary or shift <= 0:
            return False

        def back(value: Any) -> Any:
            return (
                value - shift if isinstance(value, Tensor) and value.dtype == torch.long else value
            )

        def unshift(_: Any, args: Any, kwargs: Any) -> Any:
            return tuple(map(back, args)), {name: back(value) for name, value in kwargs.items()}

        with contextlib.ExitStack() as stack:
            for module in rotary:
                stack.enter_context(module.register_forward_pre_hook(unshift, with_kwargs=True))
            shifted = torch.arange(width, device=self._device)[None] + shift
            return bool(torch.equal(self._live_result(position_ids=shifted), plain))

    def _text_types(self, plain: Tensor) -> tuple[str, ...]:
        names = inspect.signature(type(self._backbone).forward).parameters
        zeros = torch.zeros_like(self._batch_call["input_ids"])
        typed = {name: zeros for name in names if name.endswith("token_type_ids")}
        return tuple(typed) if typed and torch.equal(self._live_result(**typed), plain) else ()
