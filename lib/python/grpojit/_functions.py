"""The operations, as users call them. `_signatures` declares and documents their keywords."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpojit import _distributed, _operators
from grpojit._arguments import sort_keywords
from grpojit._layout import Tensors
from grpojit._operators import Operator
from grpojit._request import Request
from grpojit._samples import Samples, wanted_samples
from grpojit._schema import METRICS, SETTINGS
from grpojit._settings import Settings, plain_name
from grpojit._token_stats import TokenStats, wanted_stats
from grpojit._tracing import is_eager


def _group_metrics() -> tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]:
    """Each set of tensors and settings that some metrics need, with those metrics."""
    groups: dict[tuple[str, ...], tuple[str, ...]] = {}
    for name, metric in METRICS.items():
        needs = tuple((metric["needs"] or "").split())
        groups[needs] = (*groups.get(needs, ()), name)
    return tuple(groups.items())


_METRIC_GROUPS = _group_metrics()


def _is_set(value: Any) -> bool:
    """Whether a setting is other than 0 and "none". A traced tensor may be, so it counts."""
    if isinstance(value, Tensor):
        return True
    try:
        return float(value) != 0
    except ValueError:
        return plain_name(value) != "none"


def _meaningful_metrics(inputs: Tensors, settings: Settings) -> tuple[str, ...]:
    names: tuple[str, ...] = ()
    for needs, group in _METRIC_GROUPS:
        for need in needs:
            if need not in inputs and not (need in settings and _is_set(settings[need])):
                break
        else:
            names += group
    return names


@torch._disable_dynamo
def _run_outside_graphs(
    operator: Operator, inputs: Tensors, settings: Settings
) -> Sequence[Tensor]:
    """For the keywords with side effects, which no operator's arguments can express."""
    gather_head = settings.pop("gather_head", contextlib.nullcontext)
    if not callable(gather_head):
        raise TypeError("gather_head must be a function that returns a context manager")
    buffers = {name: settings.pop(f"grad_{name}_buffer", None) for name in ("weight", "bias")}
    work = settings.pop("gradient_work", None)
    with gather_head():
        if "process_group" in settings:
            _distributed.place_shard(inputs, settings)
        request = Request(inputs, settings, is_eager(inputs.values()))
        request.gather_head = gather_head
        for name, buffer in buffers.items():
            if buffer is not None:
                request.take_buffer(name, buffer)
        if work is not None:
            request.take_gradient_work(work)
        return operator.body(request)


def _run(operator: Operator, inputs: Tensors, settings: Settings) -> Sequence[Tensor]:
    if "hidden" in inputs:
        kind = "cuda" if inputs["hidden"].is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            is_fp16 = torch.get_autocast_dtype(kind) == torch.float16
            settings["compute_dtype"] = "float16" if is_fp16 else "bfloat16"
        if (
            "gather_head" in settings
            or "grad_weight_buffer" in settings
            or "grad_bias_buffer" in settings
            or "gradient_work" in settings
        ):
            outputs: Sequence[Tensor] = _run_outside_graphs(operator, inputs, settings)
            return outputs
    if "process_group" in settings:
        _distributed.place_shard(inputs, settings)
    return operator.run(inputs, settings)


def _logprobs(
    operator: Operator, inputs: Tensors, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    chosen, entropy = _run(operator, inputs, sort_keywords(operator.interface, inputs, keywords))
    return chosen, entropy


def _token_stats(operator: Operator, inputs: Tensors, keywords: dict[str, Any]) -> TokenStats:
    settings = sort_keywords(operator.interface, inputs, keywords)
    names = [name for name, _ in wanted_stats(inputs, settings)]
    return TokenStats(**dict(zip(names, _run(operator, inputs, settings))))


def _loss(
    operator: Operator, inputs: Tensors, keywords: dict[str, Any]
) -> tuple[Tensor, dict[str, Tensor]]:
    settings = sort_keywords(operator.interface, inputs, keywords)
    if "data_parallel_group" in settings:
        _distributed.count_across(settings.pop("data_parallel_group"), inputs, settings)
    names = _meaningful_metrics(inputs, settings)
    settings["_metrics"] = " ".join(names)
    outputs = _run(operator, inputs, settings)
    metrics = dict(zip(names, outputs[1].unbind()))
    if len(outputs) > 2:
        metrics["logprobs"], metrics["entropy"] = outputs[2:]
    return outputs[0], metrics


def logprobs(logits: Tensor, token_ids: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    return _logprobs(_operators.LOGPROBS, {"logits": logits, "token_ids": token_ids}, keywords)


def linear_logprobs(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, **keywords: Any
) -> tuple[Tensor, Tensor]:
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids}
    return _logprobs(_operators.LINEAR_LOGPROBS, inputs, keywords)


def token_stats(logits: Tensor, token_ids: Tensor, **keywords: Any) -> TokenStats:
    inputs = {"logits": logits, "token_ids": token_ids}
    return _token_stats(_operators.TOKEN_STATS, inputs, keywords)


def linear_token_stats(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, **keywords: Any
) -> TokenStats:
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids}
    return _token_stats(_operators.LINEAR_TOKEN_STATS, inputs, keywords)


def grpo_loss(
    logits: Tensor, token_ids: Tensor, advantages: Tensor, **keywords: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    inputs = {"logits": logits, "token_ids": token_ids, "advantages": advantages}
    return _loss(_operators.GRPO_LOSS, inputs, keywords)


def linear_grpo_loss(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, advantages: Tensor, **keywords: Any
) -> tuple[Tensor, dict[str, Tensor]]:
    inputs = {"hidden": hidden, "weight": weight, "token_ids": token_ids, "advantages": advantages}
    return _loss(_operators.LINEAR_GRPO_LOSS, inputs, keywords)


def _sample(operator: Operator, inputs: Tensors, keywords: dict[str, Any]) -> Samples:
    settings = sort_keywords(operator.interface, inputs, keywords)
    names = [name for name, _dtype in wanted_samples(settings)]
    return Samples(**dict(zip(names, _run(operator, inputs, settings))))


def sample(logits: Tensor, seeds: Tensor, **keywords: Any) -> Samples:
    return _sample(_operators.SAMPLE, {"logits": logits, "seeds": seeds}, keywords)


def linear_sample(hidden: Tensor, weight: Tensor, seeds: Tensor, **keywords: Any) -> Samples:
    inputs = {"hidden": hidden, "weight": weight, "seeds": seeds}
    return _sample(_operators.LINEAR_SAMPLE, inputs, keywords)


def group_advantages(rewards: Tensor, group_size: int | None = None, **keywords: Any) -> Tensor:
    operator, inputs = _operators.GROUP_ADVANTAGES, {"rewards": rewards}
    # Here `estimator` is plain enough for the setting `advantage_estimator`, and so on.
    named = {
        f"advantage_{name}" if f"advantage_{name}" in SETTINGS else name: value
        for name, value in keywords.items()
    }
    settings = sort_keywords(operator.interface, inputs, {"group_size": group_size, **named})
    return operator.run(inputs, settings)[0]
