"""The keywords that several functions share.

A function's TypedDict is its one list of keywords. Editors and mypy read it, `help` shows it, and
a call is checked against it. The first word of each type says how a value is converted.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from grpojit._native.schema import AUTOTUNE_MODES, ROUTES, SETTINGS

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Transform(TypedDict, total=False):
    temperature: float | Tensor | None
    logit_scale: float | Tensor | None
    logit_softcap: float | Tensor | None


class Normalisers(TypedDict, total=False):
    loss_scale: float | Tensor | None
    num_items_in_batch: float | Tensor | None
    world_size: float | Tensor | None


class Objective(Transform, Normalisers, total=False):
    entropy_over: str | None
    loss_type: str | None
    aggregation: str | None
    importance_sampling_level: str | None
    epsilon_low: float | Tensor | None
    epsilon_high: float | Tensor | None
    delta: float | Tensor | None
    beta: float | Tensor | None
    kl_estimator: str | None
    use_bias_correction_kl: bool | None
    entropy_coef: float | Tensor | None
    top_entropy_quantile: float | Tensor | None
    off_policy_mask_threshold: float | Tensor | None
    num_sequences: float | Tensor | None
    max_completion_length: float | Tensor | None
    cispo_floor: float | Tensor | None
    sapo_temperature_pos: float | Tensor | None
    sapo_temperature_neg: float | Tensor | None
    vespo_k_pos: float | Tensor | None
    vespo_lambda_pos: float | Tensor | None
    vespo_k_neg: float | Tensor | None
    vespo_lambda_neg: float | Tensor | None
    log_ratio_min: float | Tensor | None
    log_ratio_max: float | Tensor | None
    kl_aggregation: str | None
    entropy_aggregation: str | None
    count_empty_sequences: bool | None
    token_level_kl_correction: bool | None
    vespo_drop_zero_weights: bool | None
    geo_mean_weight_epsilon: float | Tensor | None
    sampler_correction: str | None
    sampler_level: str | None
    sampler_ratio_min: float | Tensor | None
    sampler_ratio_max: float | Tensor | None
    surrogate: PathLike[str] | str | None
    surrogate_parameters: Mapping[str, float | Tensor] | None


class Batch(TypedDict, total=False):
    mask: Tensor | None
    cu_seqlens: Tensor | None
    max_seqlen: int | Tensor | None
    support_ids: Tensor | None
    support_offsets: Tensor | None


class Planning(TypedDict, total=False):
    workspace_limit: int | Tensor | None
    route: str | None
    autotune: str | None
    allow_tf32: bool | None
    validate: bool | None


class _Shard(Planning, total=False):
    process_group: ProcessGroup | None
    vocab_offset: int | Tensor | None
    vocab_size: int | Tensor | None
    sum_grad_hidden: bool | None


class FromLogits(_Shard, total=False):
    inplace: bool | Literal["backward"] | None


class Head(_Shard, total=False):
    bias: Tensor | None
    grad_weight_buffer: Tensor | None
    grad_bias_buffer: Tensor | None
    gather_head: Callable[[], AbstractContextManager[object]] | None


class FromHidden(Head, total=False):
    gradient_tolerance: float | Tensor | None
    gradient_work: Tensor | None


# The default and the meaning of each keyword that the library's schema does not list.
OPTIONS: dict[str, tuple[object, str]] = {
    "surrogate": (None, "Your own surrogate: its C++ source, or the Path of a file."),
    "surrogate_parameters": (None, "The numbers that the surrogate reads, by name."),
    "return_logprobs": (False, "Adds `logprobs` and `entropy` to the metrics."),
    "data_parallel_group": (None, "Counts the batch's tokens and sequences over this group."),
    "outputs": (("logprobs", "entropy"), "The fields of `TokenStats` to compute."),
    "max_support": (None, "Also returns each row's support, in this many places."),
    "top_logprobs": (None, "Also returns this many best ids, with their log-probs."),
    "inplace": (False, 'Lets the gradient overwrite the logits; with "backward", only there.'),
    "grad_weight_buffer": (None, "An fp32 tensor that stands for the weight's `.grad`."),
    "grad_bias_buffer": (None, "The same for the bias."),
    "gradient_work": (None, "Two fp32 numbers, for the shares of the gradient GEMMs done."),
    "accumulate_in_forward": (False, "Adds to the buffers in the forward, which is faster."),
    "gather_head": (None, "Gives a context in which `weight` and `bias` are whole."),
    "process_group": (None, "The ranks that split the vocabulary."),
    "vocab_offset": (None, "The id of this rank's first column."),
    "vocab_size": (None, "Of the whole vocabulary, without its padding."),
    "sum_grad_hidden": (True, "Whether the ranks sum the hidden gradient."),
    "max_seqlen": (None, "With `cu_seqlens`: no sequence is longer."),
    "workspace_limit": (None, "The most bytes of workspace and saved state."),
    "route": ("auto", f"One of {', '.join(ROUTES)}."),
    "autotune": ("default", f"One of {', '.join(AUTOTUNE_MODES)}."),
    "allow_tf32": (False, "Lets a GPU round fp32 operands to TF32."),
    "validate": (False, "Waits for the device, and raises on a bad id or offset."),
}


def types_of(keywords: Any) -> dict[str, str]:
    """The text of each type in a TypedDict."""
    return {name: hint.__forward_arg__ for name, hint in keywords.__annotations__.items()}


def kinds_of(keywords: Any) -> dict[str, str]:
    return {name: text.split()[0] for name, text in types_of(keywords).items()}


def _default_and_help(name: str) -> tuple[object, str]:
    if name not in SETTINGS:
        return OPTIONS.get(name, (None, ""))
    choices = SETTINGS[name]["choices"]
    return SETTINGS[name]["default"], f"One of {', '.join(choices)}." if choices else ""


def spelled_out(keywords: Any) -> Callable[[_Function], _Function]:
    """Makes `help` list a function's `**keywords`, while a call pays only for those it passes."""

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.getdoc(function), "", "Keyword Args:"]
        for name, text in types_of(keywords).items():
            default, meaning = _default_and_help(name)
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=text))
            if meaning:
                lines += textwrap.wrap(f"    {name}: {meaning}", 96, subsequent_indent=" " * 8)
        function.__signature__ = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(map(str, lines))
        return function

    return describe
