"""TRL's GRPO trainer, with its log-prob and entropy step on grpojit."""

import functools
import types
import warnings
from typing import Any
from unittest import mock

import torch
import trl
from torch import Tensor
from trl.trainer import grpo_trainer

from grpojit._functions import linear_logprobs, logprobs

try:
    from trl.trainer.utils import FusedCausalLMOutput
except ImportError as error:
    raise ImportError(f"grpojit.trl is for TRL 1.20, and {trl.__version__} is installed") from error

_IGNORED = -100


def _logit_scale(config: Any) -> float:
    for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
        if getattr(config, name, None) is not None:
            return float(getattr(config, name))
    scaling = float(getattr(config, "logits_scaling", None) or 1)
    return scaling if config.model_type == "hyperclovax" else 1 / scaling


def _is_plain(head: torch.nn.Module) -> bool:
    """Whether its weight says all that it does, and is there without its forward being called."""
    is_linear = type(head).forward is torch.nn.Linear.forward
    return is_linear and not head.weight.is_meta and not hasattr(head.weight, "ds_id")


def _whole(parameter: Any) -> Any:
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def _balancing_loss(
    router_logits: Any, config: Any, attention_mask: Tensor | None, like: Tensor
) -> Tensor:
    if not router_logits:
        return like.new_zeros(())
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    experts = router_logits[0].shape[-1]
    return load_balancing_loss_func(
        router_logits, experts, config.num_experts_per_tok, attention_mask
    )


class _Scorer:
    """Answers the calls with which the trainer asks a model for its labels' log-probs."""

    def __init__(self, temperature: float, in_fp32: bool, workspace_limit: int | None) -> None:
        self._temperature = temperature
        self._in_fp32 = in_fp32
        self._workspace_limit = workspace_limit
        self._warned: set[str] = set()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"grpojit: {message}", stacklevel=2)

    def attach(self, model: Any) -> None:
        # On the model itself, so that DDP's and FSDP's hooks still run around it.
        trl_forward = model.forward

        @functools.wraps(type(model).forward)
        def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
            if not keywords.get("fused_lm_head"):
                return trl_forward(*arguments, **keywords)
            if any(
                keywords.get(name) is not None
                for name in ("support_ids", "score_ids", "shift_labels")
            ):
                self._warn_once("log-probs over a truncated support are left to TRL's own head")
                return trl_forward(*arguments, **keywords)
            del keywords["fused_lm_head"]
            return self._forward(model, keywords.pop("labels"), arguments, keywords)

        model.forward = types.MethodType(forward, model)

    def _forward(self, model: Any, labels: Tensor, arguments: Any, keywords: dict[str, Any]) -> Any:
        config = model.config.get_text_config()
        body = model.base_model(*arguments, **keywords | {"use_cache": False})
        labels = labels[:, 1:].to(body.last_hidden_state.device)
        live = labels != _IGNORED
        # Leaving the prompts out keeps the saved scores small.
        scores = self._score(
            model.get_output_embeddings(),
            config,
            body.last_hidden_state[:, :-1][live],
            labels[live],
        )
        chosen, entropy = (
            each.new_zeros(live.shape).masked_scatter(live.to(each.device), each) for each in scores
        )
        aux_loss = None
        if keywords.get("output_router_logits"):
            aux_loss = _balancing_loss(
                body.router_logits, config, keywords.get("attention_mask"), chosen
            )
        return FusedCausalLMOutput(
            log_probs=chosen, entropy=entropy, label_mask=live, aux_loss=aux_loss
        )

    def _score(
        self, head: Any, config: Any, hidden: Tensor, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        transform = {
            "temperature": self._temperature,
            "logit_scale": _logit_scale(config),
            "logit_softcap": getattr(config, "final_logit_softcapping", None),
        }
        if not _is_plain(head):
            self._warn_once(
                f"the head ({type(head).__name__}) cannot be fused, so all logits are computed"
            )
            logits = head(hidden)
            return logprobs(logits, token_ids.to(logits.device), **transform)
        weight = _whole(head.weight)
        kind = weight.device.type
        autocasts = torch.is_autocast_enabled(kind) and not self._in_fp32
        with torch.autocast(kind, torch.get_autocast_dtype(kind), enabled=autocasts):
            return linear_logprobs(
                hidden.to(weight.device, hidden.dtype if autocasts else weight.dtype),
                weight,
                token_ids.to(weight.device),
                bias=_whole(head.bias),
                workspace_limit=self._workspace_limit,
                **transform,
            )


class GRPOTrainer(trl.GRPOTrainer):
    """Takes TRL's arguments, and `workspace_limit` in bytes. TRL's loss code runs unchanged."""

    def __init__(
        self, *arguments: Any, workspace_limit: int | None = None, **keywords: Any
    ) -> None:
        # TRL refuses an adapter on the head, which its own step would pass by. This one does not.
        with mock.patch.object(grpo_trainer, "BaseTunerLayer", (), create=True):
            super().__init__(*arguments, **keywords)
        policy = (
            self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        )
        in_fp32 = self.args.cast_lm_head_to_fp32
        if in_fp32 and hasattr(policy.get_output_embeddings(), "base_layer"):
            raise ValueError("cast_lm_head_to_fp32 would pass by the adapter on the head")
        scorer = _Scorer(self.temperature, in_fp32, workspace_limit)
        for model in (policy, self.ref_model):
            if model is not None:
                scorer.attach(model)
