"""The operations, as users call them. docs/python.md lists their keywords."""

from typing import Any

import torch
from torch import Tensor

from grpojit import _distributed, _operators
from grpojit._layout import METRICS, Tensors
from grpojit._settings import flatten

_BY_ROWS = ("logits", "hidden", "weight")
_SCALARS = ("loss_scale", "num_items_in_batch", "num_sequences")


def _run(
    operator: _operators.Operator, inputs: Tensors, keywords: dict[str, Any]
) -> tuple[Tensor, ...]:
    """Moves the keywords that are tensors to `inputs`, and runs the operator."""
    for name, tensor in inputs.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; wanted a tensor")
        if name in _BY_ROWS and not tensor.is_contiguous() and tensor.stride(-1) != 1:
            inputs[name] = tensor.contiguous()
    if not keywords:
        return operator(inputs, ())
    if keywords.get("process_group") is not None:
        _distributed.place_shard(keywords, inputs)
    settings = {}
    for name, value in keywords.items():
        if not isinstance(value, Tensor):
            if value is not None and name in operator.tensor_names and name not in _SCALARS:
                raise TypeError(f"{name} is a {type(value).__name__}; wanted a tensor")
            settings[name] = value
        elif name in _SCALARS and value.device != inputs["token_ids"].device and value.is_cpu:
            settings[name] = value.item()
        elif name in operator.tensor_names:
            inputs[name] = value
        else:
            raise TypeError(
                f"{operator.name} has no tensor {name}; it has {', '.join(operator.tensor_names)}"
            )
    return operator(inputs, flatten(settings) if settings else ())


def _follow_autocast(hidden: Tensor, keywords: dict[str, Any]) -> None:
    if keywords.get("inplace"):
        raise TypeError("inplace is for the operations on logits")
    kind = "cuda" if getattr(hidden, "is_cuda", False) else "cpu"
    if torch.is_autocast_enabled(kind):
        keywords["compute_dtype"] = (
            "float16" if torch.get_autocast_dtype(kind) == torch.float16 else "bfloat16"
        )


def _run_loss(
    operator: _operators.Operator, inputs: Tensors, keywords: dict[str, Any]
) -> tuple[Tensor, dict[str, Tensor]]:
    group = keywords.pop("data_parallel_group", None)
    if group is not None:
        _distributed.count_across(group, keywords, inputs["token_ids"])
    outputs = _run(operator, inputs, keywords)
    metrics = dict(zip(METRICS, outputs[1].unbind()))
    if float(keywords.get("beta") or 0) == 0:
        del metrics["kl"]
    if len(outputs) > 2:
        metrics["logprobs"], metrics["entropy"] = outputs[2:]
    return outputs[0], metrics


def logprobs(logits: Tensor, token_ids: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    """Each token's log-prob and its position's entropy, in fp32. Both are differentiable.

    `logits` is [B, T, V] or [N, V], and position t predicts `token_ids[t]`. Keywords include
    `mask`, `temperature`, `logit_scale`, `logit_softcap` and `inplace`.
    """
    chosen, entropy = _run(
        _operators.LOGPROBS, {"logits": logits, "token_ids": token_ids}, keywords
    )
    return chosen, entropy


def linear_logprobs(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, **keywords: Any
) -> tuple[Tensor, Tensor]:
    """`logprobs` of `hidden @ weight.T + bias`, within `workspace_limit` bytes."""
    _follow_autocast(hidden, keywords)
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids}
    chosen, entropy = _run(_operators.LINEAR_LOGPROBS, inputs, keywords)
    return chosen, entropy


def grpo_loss(
    logits: Tensor, token_ids: Tensor, advantages: Tensor, **keywords: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """The policy loss, and a dict of its metrics.

    Keywords are the tensors and settings of docs/objectives.md, such as `mask`, `old_logprobs`,
    `loss_type`, `epsilon_high` and `beta`. Only `logits` gets a gradient.
    """
    inputs = {"logits": logits, "token_ids": token_ids, "advantages": advantages}
    return _run_loss(_operators.GRPO_LOSS, inputs, keywords)


def linear_grpo_loss(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, advantages: Tensor, **keywords: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    """`grpo_loss` of `hidden @ weight.T + bias`, within `workspace_limit` bytes."""
    _follow_autocast(hidden, keywords)
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids, "advantages": advantages}
    return _run_loss(_operators.LINEAR_GRPO_LOSS, inputs, keywords)


def group_advantages(
    rewards: Tensor,
    group_size: int | None = None,
    *,
    group_offsets: Tensor | None = None,
    estimator: str = "grpo",
    epsilon: float = 1e-4,
    validate: bool = False,
) -> Tensor:
    """Advantages in fp32, from rewards whose groups lie one after another.

    `estimator` is grpo, dr_grpo, batch_scaled or leave_one_out.
    """
    keywords = {
        "group_size": group_size,
        "group_offsets": group_offsets,
        "advantage_estimator": estimator,
        "advantage_epsilon": epsilon,
        "validate": validate,
    }
    return _run(_operators.GROUP_ADVANTAGES, {"rewards": rewards}, keywords)[0]
