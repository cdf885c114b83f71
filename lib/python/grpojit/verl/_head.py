"""The fused forward of a model, in place of verl's, which takes a head for its weight alone."""

import functools
import types
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from verl.models.transformers.dense_common import CausalLMOutputForPPO

import grpojit.verl
from grpojit import linear_logprobs
from grpojit._drop_ins import with_head_like_hidden
from grpojit._models.head import HeadCheck, replaced, unwrapped

_ATTRIBUTE = "_grpojit_saves_memory"
# verl divides its logits by no less.
_LEAST_TEMPERATURE = 1e-8

_check = HeadCheck()
warn_once = _check.warn_once


def _transform(model: Any) -> tuple[float, float | None]:
    """The scale and the cap that the config suggests. The check says whether they are right."""
    config = model.config.get_text_config()
    names = "logit_scale", "output_multiplier", "lm_head_multiplier"
    scales = [scale for name in names if (scale := getattr(config, name, None)) is not None]
    scale = scales[0] if scales else 1 / (getattr(config, "logits_scaling", None) or 1)
    return scale, getattr(config, "final_logit_softcapping", None)


def _backbone(model: Any) -> Any:
    return getattr(model, "model", model.base_model)


def why_not_fused(model: Any, device: Any) -> str | None:
    layer = model.get_output_embeddings()
    if getattr(_backbone(model), "get_output_embeddings", lambda: None)() is not None:
        return "it has no backbone of its own"
    width = getattr(layer, "in_features", None) or model.config.get_text_config().hidden_size
    try:
        return _check.why_not_fused(model, torch.empty(0, width, device=device), *_transform(model))
    except RuntimeError:
        # TRL must refuse such a model. Here its whole forward can run.
        return "its logits depend on more than the hidden states"


def _fused(model: Any, hidden: Tensor, targets: Tensor, **keywords: Any) -> Any:
    """Runs as the forward of the head's layer, so that FSDP gathers it and reduces its gradient."""
    layer = model.get_output_embeddings()
    linear = unwrapped(layer)
    keywords["logit_scale"], keywords["logit_softcap"] = _transform(model)
    keywords.update(grpojit.verl._head_options())
    if not getattr(model, _ATTRIBUTE):
        keywords["_preferred_limit"] = None

    def forward(states: Tensor) -> Any:
        head = linear_logprobs, states, linear.weight, targets
        return with_head_like_hidden(*head, bias=linear.bias, **keywords)

    with replaced(linear, forward=forward):
        return layer(hidden)


def _scores(
    model: Any, temperature: float, shift_labels: Tensor | None = None, **inputs: Any
) -> Any:
    ids, targets, live = inputs["input_ids"], shift_labels, None
    if targets is None:
        # The batch is padded. These are the targets that verl would give its logits.
        live = inputs["attention_mask"].bool()
        targets = ids.masked_scatter(live, ids[live].roll(-1))
    temperature = max(temperature, _LEAST_TEMPERATURE)
    if reason := why_not_fused(model, ids.device):
        scores = _check.from_logits(
            model,
            lambda: type(model).forward(model, **inputs).logits,
            targets,
            reason,
            temperature=temperature,
        )
    else:
        # PEFT passes it, as None.
        inputs.pop("labels", None)
        hidden = _backbone(model)(**inputs)[0]
        scores = _fused(model, hidden, targets, mask=live, temperature=temperature)
    return CausalLMOutputForPPO(log_probs=scores[0], entropy=scores[1])


def add_fused_forward(
    model: Any, use_fused_kernels: bool = False, fused_kernels_backend: str | None = None
) -> None:
    """A call with a `temperature`, which is how verl asks, then gives log-probs and entropies."""
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        return

    # verl reads the signature, to see whether the model takes `cu_seqlens`.
    @functools.wraps(type(model).forward)
    def forward(model: Any, *arguments: Any, **inputs: Any) -> Any:
        if "temperature" in inputs:
            return _scores(model, *arguments, **inputs)
        return type(model).forward(model, *arguments, **inputs)

    model.forward = types.MethodType(forward, model)
    # Without that setting verl would hold all the logits, so ours may keep its scores.
    setattr(model, _ATTRIBUTE, use_fused_kernels)


def model_in(module: Any) -> Any:
    """The model with our forward, inside FSDP's and PEFT's wrappers. None if there is none."""
    return next((each for each in module.modules() if _ATTRIBUTE in vars(each)), None)
