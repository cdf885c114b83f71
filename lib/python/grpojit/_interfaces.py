"""Which arguments each public function takes: the schema's, and those of Python alone.

Calls are checked against these, and tools/python_signatures.py writes `_signatures` from them.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, NamedTuple, TypeVar, cast

from grpojit._schema import AUTOTUNE_MODES, OPERATIONS, ROUTES, SETTINGS, TENSORS

_Declaration = TypeVar("_Declaration", bound=Callable[..., Any])


def implemented_by(function: Callable[..., Any]) -> Callable[[_Declaration], _Declaration]:
    """Gives `function`, which takes `**keywords`, the signature and docstring of a declaration.

    Editors and `help` then see every keyword, while a call pays only for those that it passes.
    """

    def adopt(declaration: _Declaration) -> _Declaration:
        return cast(_Declaration, update_wrapper(function, declaration))

    return adopt


class Option(NamedTuple):
    """A keyword that the schema does not list."""

    type: str
    default: object
    help: str


OPTIONS = {
    "surrogate": Option(
        "str | PathLike[str]", None, "Your own surrogate: its C++ source, or the Path of a file."
    ),
    "surrogate_parameters": Option(
        "Mapping[str, float | Tensor]", None, "The numbers that the surrogate reads, by name."
    ),
    "return_logprobs": Option("bool", False, "Adds `logprobs` and `entropy` to the metrics."),
    "data_parallel_group": Option(
        "ProcessGroup", None, "Counts the batch's tokens and sequences over this group."
    ),
    "outputs": Option(
        "Sequence[str]", ("logprobs", "entropy"), "The fields of `TokenStats` to compute."
    ),
    "max_support": Option("int", None, "Also returns each row's support, in this many places."),
    "top_logprobs": Option("int", None, "Also returns this many best ids, with their log-probs."),
    "inplace": Option(
        'bool | Literal["backward"]',
        False,
        'Lets the gradient overwrite the logits; with "backward", not before the backward.',
    ),
    "grad_weight_buffer": Option(
        "Tensor", None, "An fp32 tensor to which the weight's gradient is added, not to `.grad`."
    ),
    "grad_bias_buffer": Option("Tensor", None, "The same for the bias."),
    "gradient_work": Option(
        "Tensor",
        None,
        "Two fp32 numbers. Whenever the gradients are computed, it gets the shares of the GEMMs for"
        " `hidden` and for `weight` that were done.",
    ),
    "accumulate_in_forward": Option(
        "bool",
        False,
        "Adds to those buffers in the forward, which is faster. One backward must follow, with an"
        " upstream gradient of 1.",
    ),
    "gather_head": Option(
        "Callable[[], AbstractContextManager[object]]",
        None,
        "Gives a context in which `weight` and `bias` are whole, for the forward and the backward.",
    ),
    "process_group": Option("ProcessGroup", None, "The ranks that split the vocabulary."),
    "vocab_offset": Option("int | Tensor", None, "The id of this rank's first column."),
    "vocab_size": Option("int | Tensor", None, "Of the whole vocabulary, without its padding."),
    "sum_grad_hidden": Option("bool", True, "Whether the ranks sum the hidden gradient."),
    "max_seqlen": Option("int | Tensor", None, "With `cu_seqlens`: no sequence is longer."),
    "workspace_limit": Option("int | Tensor", None, "The most bytes of workspace and saved state."),
    "route": Option("str", "auto", f"One of {', '.join(ROUTES)}."),
    "autotune": Option("str", "default", f"One of {', '.join(AUTOTUNE_MODES)}."),
    "allow_tf32": Option("bool", False, "Lets a GPU round fp32 operands to TF32."),
    "validate": Option("bool", False, "Waits for the device, and raises on a bad id or offset."),
}
FLAGS = frozenset(name for name, option in OPTIONS.items() if option.type.startswith("bool"))
_NOT_PLAIN = FLAGS | {"surrogate_parameters", "outputs"}


class Interface:
    """One public function, over one of the library's operations."""

    def __init__(self, name: str, operation: str, options: str, without: str = "") -> None:
        entry = OPERATIONS[operation]
        self.name = name
        self.operation = operation
        # In the order of the C struct, which only grows at its end. `torch.ops` keeps that order.
        inputs = [
            tensor
            for tensor in sorted(entry["tensors"], key=lambda each: TENSORS[each]["offset"])
            if tensor not in entry["outputs"] and tensor not in without.split()
        ]
        self.required = tuple(each for each in inputs if each in entry["required"])
        self.optional = tuple(each for each in inputs if each not in entry["required"])
        self.settings = tuple(
            each for each in SETTINGS if SETTINGS[each]["group"] in entry["setting_groups"]
        )
        self.options = tuple(each for each in OPTIONS if each in options.split())
        self.keywords = frozenset(self.optional + self.settings + self.options)
        # Keywords that need no more than a glance, if the value is of the usual type.
        self.plain_tensors = frozenset(self.optional) - frozenset(self.settings)
        self.plain_settings = frozenset(self.settings + self.options) - _NOT_PLAIN


_CALL = (
    "process_group vocab_offset vocab_size sum_grad_hidden max_seqlen workspace_limit route"
    " autotune allow_tf32 validate"
)
_LOGITS = f"inplace {_CALL}"
_HEAD = f"grad_weight_buffer grad_bias_buffer gradient_work gather_head {_CALL}"
_LOSS = "surrogate surrogate_parameters return_logprobs data_parallel_group"
_SAMPLER = "max_support top_logprobs workspace_limit route autotune allow_tf32 validate"
_SCORES = "score_ids score_offsets"

LOGPROBS = Interface("logprobs", "logprobs", _LOGITS, without=_SCORES)
LINEAR_LOGPROBS = Interface("linear_logprobs", "linear_logprobs", _HEAD, without=_SCORES)
TOKEN_STATS = Interface("token_stats", "logprobs", f"outputs {_LOGITS}")
LINEAR_TOKEN_STATS = Interface("linear_token_stats", "linear_logprobs", f"outputs {_HEAD}")
GRPO_LOSS = Interface("grpo_loss", "grpo_loss", f"{_LOSS} {_LOGITS}")
LINEAR_GRPO_LOSS = Interface(
    "linear_grpo_loss", "linear_grpo_loss", f"{_LOSS} accumulate_in_forward {_HEAD}"
)
GROUP_ADVANTAGES = Interface("group_advantages", "group_advantages", "validate")
SAMPLE = Interface("sample", "sample", _SAMPLER)
LINEAR_SAMPLE = Interface("linear_sample", "linear_sample", _SAMPLER)
