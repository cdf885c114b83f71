"""The forward of a backbone that shares prefixes: which calls go to the tree, and which do not."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from grpojit._models import layers
from grpojit._models.deferred_cache import CACHE_NAMES, DeferredCache
from grpojit._models.layers import ReplacedForward, Unshareable
from grpojit._models.probe import Probe
from grpojit._models.tree_call import Traits, TreeCall, on_tree, spread

_ATTRIBUTE = "_grpojit_sharing"
# The check is repeated if one of these changes in the config.
_CHECKED_SETTINGS = ("_attn_implementation_internal", "sliding_window", "attention_dropout")
_IGNORED_LABEL = -100


def _backbone_of(model: nn.Module) -> Any:
    def models_in(module: nn.Module) -> list[Any]:
        return [each for each in module.modules() if isinstance(each, PreTrainedModel)]

    found = models_in(model) if isinstance(model, nn.Module) else []
    if not found:
        raise TypeError(f"share_prefixes needs a transformers model, not a {type(model).__name__}")
    found = models_in(found[0].base_model) or found
    # Some models with a head name no base model, and so give themselves.
    backbone = next((each for each in found if each.get_output_embeddings() is None), found[0])
    # Others, such as OPT, go straight to a decoder inside it.
    inner = [name for name, child in backbone.named_children() if models_in(child)]
    return models_in(backbone.decoder)[0] if inner == ["decoder"] else backbone


def _refuse_inputs_by_hook(backbone: nn.Module) -> None:
    """PEFT hands its layers each row's adapter, task or aLoRA offset through pre-hooks."""
    # This runs for each call, and `modules()` would build every module's name.
    modules: list[Any] = [backbone]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None]
        for hook in module._forward_pre_hooks.values():
            if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft."):
                raise Unshareable("PEFT gives its adapters inputs of their own for each row")


def _callers_locals() -> Any:
    """Those of the forward that has the labels, if a model's forward called this backbone.

    It does not pass its labels on, and PEFT calls it past any hook.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        has_labels = "forward" in frame.f_code.co_name and "labels" in frame.f_code.co_varnames
        if has_labels and isinstance(frame.f_locals.get("self"), PreTrainedModel):
            return frame.f_locals
    return {}


def _loss_reads_padding(call: dict[str, Any]) -> bool:
    mask, names = call.get("attention_mask"), _callers_locals()
    shifted = call.get("shift_labels", names.get("shift_labels"))
    labels = names.get("labels") if shifted is None else shifted
    if mask is None or not isinstance(labels, Tensor) or labels.shape != mask.shape:
        return False
    counts = labels.to(mask.device) != _IGNORED_LABEL
    if shifted is None:
        counts, mask = counts[:, 1:], mask[:, :-1]
    return bool((counts & (mask == 0)).any())


def _only_at(hidden_at: Tensor, output: Any) -> Any:
    # Prompt tuning puts its own positions first.
    hidden = output[0][:, -hidden_at.shape[1] :]
    hidden = hidden[hidden_at.to(hidden.device)][None]
    if isinstance(output, tuple):
        return (hidden, *output[1:])
    output["last_hidden_state"] = hidden
    return output


class Sharing:
    """What `share_prefixes` did to one model. See docs/share-prefixes.md."""

    def __init__(self, backbone: Any) -> None:
        self.tokens_given = 0
        self.tokens_computed = 0
        self.checked = False
        self.paused = True
        self._refusal: str | None = None
        self._backbone = backbone
        self._traits = Traits()
        self._settings: list[Any] = []
        self._mixers: list[ReplacedForward] = []
        self._warned: set[str] = set()
        self._forward = ReplacedForward(backbone, self._call)
        self._names = tuple(inspect.signature(self._forward).parameters)
        setattr(backbone, _ATTRIBUTE, self)

    @property
    def why_not(self) -> str | None:
        """Why the model does not share in its present mode, once it has been checked."""
        if self._refusal or not self.checked or not self._backbone.training:
            return self._refusal
        if self._traits.has_attention_dropout:
            return "it trains with attention dropout, which tree attention lacks"
        if getattr(self._backbone.get_input_embeddings(), "neftune_noise_alpha", None):
            return "it trains with NEFTune, whose noise goes by the batch's width"
        return None

    @property
    def depends_on_width(self) -> bool:
        """Whether its rotary scaling goes by the batch's longest position."""
        return self._traits.depends_on_width

    @property
    def is_relative(self) -> bool:
        """Whether adding a constant to a sequence's positions changes only the rounding."""
        return self._traits.is_relative

    @property
    def unpacks(self) -> bool:
        """Whether some layer runs on the unpacked sequences."""
        return self._traits.unpacks

    def undo(self) -> None:
        """Leaves the model as it was. Any backward of a shared call must come first."""
        if vars(self._backbone).get(_ATTRIBUTE) is self:
            delattr(self._backbone, _ATTRIBUTE)
            self._forward.undo()
            self._restore_layers()

    def _restore_layers(self) -> None:
        while self._mixers:
            self._mixers.pop().undo()
        for module in self._backbone.modules():
            vars(module).pop(layers.RULE_ATTRIBUTE, None)
        layers.release_attention(self)

    def _call(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """torch.compile traces this, and a call with a cache meets no graph break here."""
        hidden_at = kwargs.pop("hidden_at", None)
        call = dict(zip(self._names, args), **kwargs)
        caches = [call[name] for name in CACHE_NAMES if call.get(name) is not None]
        for cache in caches:
            if isinstance(cache, DeferredCache):
                cache.fill()
        if hidden_at is not None:
            self._check_hidden_at(hidden_at, call.get("input_ids"))
        tree = None if caches or call.get("use_cache") else self._plan(call, hidden_at)
        if tree is not None:
            return self._finish(stock(**tree.keywords), tree, call, hidden_at)
        output = stock(*args, **kwargs)
        return output if hidden_at is None else _only_at(hidden_at, output)

    @staticmethod
    def _check_hidden_at(hidden_at: Any, ids: Tensor | None) -> None:
        is_mask = isinstance(hidden_at, Tensor) and hidden_at.dtype == torch.bool
        if not is_mask or hidden_at.ndim != 2 or (ids is not None and ids.shape != hidden_at.shape):
            raise ValueError("hidden_at must be a bool tensor with the shape of input_ids")

    @torch.compiler.disable
    def _plan(self, call: dict[str, Any], hidden_at: Tensor | None) -> TreeCall | None:
        inputs = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        if not isinstance(inputs, Tensor):
            return None
        tree = None
        if not self.paused:
            try:
                # Before the check, whose rows such inputs would not fit.
                _refuse_inputs_by_hook(self._backbone)
                if self._passes_check(inputs.device):
                    tree = self._tree_for(call, hidden_at)
            except Unshareable as reason:
                self._warn_once(f"a call of {self._name} runs without shared prefixes: {reason}")
        slots = inputs.shape[:2].numel()
        self.tokens_given += slots
        self.tokens_computed += slots if tree is None else tree.size
        return tree

    def _passes_check(self, device: torch.device) -> bool:
        config = vars(self._backbone.config.get_text_config())
        settings = [config.get(name) for name in _CHECKED_SETTINGS]
        if not self.checked or settings != self._settings:
            self.checked, self._refusal, self._traits = False, None, Traits()
            self._restore_layers()
            try:
                layers.intercept_attention(self)
                probe = Probe(self._backbone, self._forward.stock, device)
                self._traits = probe.run(self._mixers)
            except Unshareable as reason:
                self._refusal = str(reason)
                self._restore_layers()
            self.checked, self._settings = True, settings
        if why_not := self.why_not:
            self._warn_once(f"{self._name} runs without shared prefixes: {why_not}")
        return not why_not

    def _tree_for(self, call: dict[str, Any], hidden_at: Tensor | None) -> TreeCall | None:
        config = self._backbone.config.get_text_config()
        if self._setting(call, "is_causal") is False:
            raise Unshareable("it is not causal")
        if self._setting(call, "output_attentions"):
            raise Unshareable("it asks for the attention weights")
        flash = "flash" in config._attn_implementation
        tree = on_tree(call, self._traits, flash, self._makes_cache(call))
        if tree and hidden_at is None and _loss_reads_padding(call):
            raise Unshareable(
                "a label is predicted from padding; give -100 to padding and to the token after it"
            )
        # A copy or an unpickled model was checked, but has not asked for this yet.
        layers.intercept_attention(self)
        return tree

    def _setting(self, call: dict[str, Any], name: str) -> Any:
        config = self._backbone.config
        default = getattr(config, name, None)
        default = getattr(config.get_text_config(), name, None) if default is None else default
        return default if call.get(name) is None else call[name]

    def _makes_cache(self, call: dict[str, Any]) -> bool:
        if not self._setting(call, "use_cache"):
            return False
        training = self._backbone.training and torch.is_grad_enabled()
        # The model's own property for this has two names, and the older one warns.
        flags = (getattr(each, "gradient_checkpointing", 0) for each in self._backbone.modules())
        return not (training and any(flags))

    @torch.compiler.disable
    def _finish(
        self, output: Any, tree: TreeCall, call: dict[str, Any], hidden_at: Tensor | None
    ) -> Any:
        rows = tree.rows if hidden_at is None else tree.rows[hidden_at.to(tree.rows.device)][None]
        result = type(output)(last_hidden_state=spread(output.last_hidden_state, rows, tree.size))
        field = next((name for name in CACHE_NAMES if name in output.__dataclass_fields__), None)
        if field and self._makes_cache(call):
            result[field] = DeferredCache(self._backbone, call, field)
        for name, value in output.items():
            if name not in result:
                result[name] = spread(value, tree.rows, tree.size)
        return result.to_tuple() if self._setting(call, "return_dict") is False else result

    @property
    def _name(self) -> str:
        return type(self._backbone).__name__

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"grpojit: {message}", stacklevel=2)


def sharing_of(model: nn.Module) -> Sharing:
    """The one that the model has, or else a new one, which is paused."""
    backbone = _backbone_of(model)
    return vars(backbone).get(_ATTRIBUTE) or Sharing(backbone)
