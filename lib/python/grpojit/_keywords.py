"""The keywords that several functions share.

A function's TypedDict is its one list of keywords. Editors and mypy read it, `help` shows it, and
a call is checked against it. The first word of each type says how a value is converted.
"""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from grpojit._meanings import MEANINGS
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


# The default of each keyword that the library's schema does not list.
OPTIONS: dict[str, object] = {
    "surrogate": None,
    "surrogate_parameters": None,
    "return_logprobs": False,
    "data_parallel_group": None,
    "outputs": ("logprobs", "entropy"),
    "max_support": None,
    "top_logprobs": None,
    "inplace": False,
    "grad_weight_buffer": None,
    "grad_bias_buffer": None,
    "gradient_work": None,
    "accumulate_in_forward": False,
    "gather_head": None,
    "process_group": None,
    "vocab_offset": None,
    "vocab_size": None,
    "sum_grad_hidden": True,
    "max_seqlen": None,
    "workspace_limit": None,
    "route": "auto",
    "autotune": "default",
    "allow_tf32": False,
    "validate": False,
}


def types_of(keywords: Any) -> dict[str, str]:
    """The text of each type in a TypedDict."""
    return {name: hint.__forward_arg__ for name, hint in keywords.__annotations__.items()}


def kinds_of(keywords: Any) -> dict[str, str]:
    return {name: text.split()[0] for name, text in types_of(keywords).items()}


class _Keyword(inspect.Parameter):
    """One of a function's `**keywords`."""


class _Signature(inspect.Signature):
    """Holds every keyword, but prints them as `**keywords`, since `help` would use one line."""

    def format(self, **layout: Any) -> str:
        own = [each for each in self.parameters.values() if not isinstance(each, _Keyword)]
        own.append(inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD))
        brief: Any = inspect.Signature(own, return_annotation=self.return_annotation)
        # From Python 3.13 on, `help` passes a width.
        return str(brief.format(**layout) if layout else brief)

    __str__ = format


def _default(name: str) -> object:
    return SETTINGS[name]["default"] if name in SETTINGS else OPTIONS.get(name)


@functools.cache
def _entry(name: str, type_text: str, meaning: str) -> str:
    own_choices = {"route": ROUTES, "autotune": AUTOTUNE_MODES}
    if choices := SETTINGS[name]["choices"] if name in SETTINGS else own_choices.get(name):
        meaning += f" One of {', '.join(choices)}."
    heading = f"    {name}: {type_text.removesuffix(' | None')} = {_default(name)!r}"
    return f"{heading}\n{textwrap.indent(textwrap.fill(meaning, 84), ' ' * 8)}"


def spelled_out(keywords: Any) -> Callable[[_Function], _Function]:
    """Makes `help` list a function's `**keywords`, while a call pays only for those it passes."""
    types = types_of(keywords)

    def describe(function: Any) -> Any:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        parameters += [
            _Keyword(name, _Keyword.KEYWORD_ONLY, default=_default(name), annotation=text)
            for name, text in types.items()
        ]
        function.__signature__ = _Signature(
            parameters, return_annotation=signature.return_annotation
        )
        sections = [inspect.getdoc(function) or ""]
        for title, group in MEANINGS.items():
            if entries := [_entry(n, types[n], text) for n, text in group.items() if n in types]:
                sections.append("\n".join([f"{title}:", *entries]))
        function.__doc__ = "\n\n".join(sections)
        return function

    return describe
