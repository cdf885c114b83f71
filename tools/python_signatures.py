"""Writes lib/python/grpojit/_signatures: the public functions, with every keyword spelled out.

Run it after adding a tensor or a setting, with the new library as `_grpojit`'s:

    PYTHONPATH=lib/python python tools/python_signatures.py
"""

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from grpojit import _interfaces
from grpojit._interfaces import OPTIONS, Interface
from grpojit._schema import SETTINGS

FOLDER = Path(__file__).resolve().parents[1] / "lib/python/grpojit/_signatures"
LINE_LENGTH = 100
SETTING_TYPES = {
    "number": "float | Tensor",
    "integer": "int | Tensor",
    "bool": "bool",
    "enum": "str",
}
# Each block of imports, as (module, names). A file gets the names that it uses.
IMPORTS = [
    [
        ("collections.abc", "Callable Iterable Mapping Sequence"),
        ("contextlib", "AbstractContextManager"),
        ("os", "PathLike"),
        ("typing", "Literal"),
    ],
    [("torch", "Tensor"), ("torch.distributed", "ProcessGroup")],
    [
        ("grpojit", "_functions _service"),
        ("grpojit._interfaces", "implemented_by"),
        ("grpojit._samples", "Samples"),
        ("grpojit._service", "Prewarm"),
        ("grpojit._token_stats", "TokenStats"),
    ],
]


class Parameter(NamedTuple):
    name: str
    type: str
    default: object = None
    help: str = ""

    def declaration(self) -> str:
        default = repr(self.default).replace("'", '"')
        return f"{self.name}: {self.type} = {default}"


def setting(name: str) -> Parameter:
    entry = SETTINGS[name]
    default = entry["default"]
    if default is not None and entry["type"] != "enum":
        default = {"number": float, "integer": int, "bool": bool}[entry["type"]](default)
    help = f"One of {', '.join(entry['choices'])}." if entry["type"] == "enum" else ""
    if name == "gradient_tolerance":
        help = (
            "The relative error, in norm, that leaving work out may add to each gradient. No other"
            " result changes. See docs/numerics.md."
        )
    return Parameter(name, f"{SETTING_TYPES[entry['type']]} | None", default, help)


def option(name: str) -> Parameter:
    kind, default, help = OPTIONS[name]
    return Parameter(name, f"{kind} | None", default, help)


def keywords_of(interface: Interface) -> list[Parameter]:
    tensors = [name for name in interface.optional if name not in interface.settings]
    return [
        *(Parameter(name, "Tensor | None") for name in tensors),
        *map(setting, interface.settings),
        *map(option, interface.options),
    ]


def wrap(text: str, first: int, rest: int) -> str:
    return textwrap.fill(
        text, LINE_LENGTH, initial_indent=" " * first, subsequent_indent=" " * rest
    )


def declare(
    function: str, positional: Iterable[str], keywords: list[Parameter], returns: str, doc: str
) -> str:
    parameters = [*positional, "*", *(keyword.declaration() for keyword in keywords)]
    paragraphs = [wrap(paragraph, 4, 4) for paragraph in f'"""{doc}'.split("\n")]
    described = [wrap(f"{each.name}: {each.help}", 8, 12) for each in keywords if each.help]
    return "\n".join(
        [
            f"@implemented_by({function})",
            f"def {function.partition('.')[2]}(",
            *(f"    {parameter}," for parameter in parameters),
            f") -> {returns}:",
            "\n\n".join([*paragraphs, "    Keyword Args:"]),
            *described,
            '    """\n',
        ]
    )


def operation(interface: Interface, returns: str, doc: str) -> str:
    page = "sampling" if "seeds" in interface.required else "objectives"
    doc += f"\nNone stands for a keyword's default. docs/{page}.md defines those not below."
    positional = [f"{name}: Tensor" for name in interface.required]
    return declare(f"_functions.{interface.name}", positional, keywords_of(interface), returns, doc)


def group_advantages() -> str:
    keywords = [
        keyword._replace(name=keyword.name.removeprefix("advantage_"))
        for keyword in keywords_of(_interfaces.GROUP_ADVANTAGES)
        if keyword.name != "group_size"
    ]
    return declare(
        "_functions.group_advantages",
        ["rewards: Tensor", "group_size: int | Tensor | None = None"],
        keywords,
        "Tensor",
        "Advantages in fp32, from rewards whose groups lie one after another.\n"
        "Give `group_size`, or `group_offsets` for uneven groups.",
    )


def prewarm() -> str:
    own = [
        Parameter(
            "model", "str | PathLike[str] | None", None, "A config.json, its folder, or a Hub id."
        ),
        Parameter("vocab", "int | None", None, "The rows of the head."),
        Parameter("hidden", "int", 0, "Its columns; 0 for only the operations on logits."),
        Parameter("dtype", "object", None, "A `torch.dtype` or its name; the model's, or bf16."),
        Parameter("bias", "bool", False, "Whether the head has one."),
        Parameter("tensor_parallel", "int", 1, "The ranks that split the vocabulary."),
        Parameter("arch", "str | Iterable[str]", (), "Such as sm_90 or host; this machine's."),
        Parameter("jobs", "int", 0, "Compiles at once; 0 for one to each processor."),
        Parameter("wait", "bool", True, "Without it, the work goes on in the background."),
    ]
    loss = [*map(setting, _interfaces.GRPO_LOSS.settings)]
    loss += map(option, ["surrogate", "surrogate_parameters"])
    return declare(
        "_service.prewarm",
        ["manifest: str | PathLike[str] | None = None"],
        own + [each._replace(type=each.type.replace(" | Tensor", "")) for each in loss],
        "Prewarm",
        "Compiles all that a manifest, a Hugging Face model or a head of these sizes can launch.\n"
        "`vocab`, `hidden`, `dtype` and `bias` override the model's config. The settings are"
        " those of the loss, and do not apply to a manifest.",
    )


def module(doc: str, *declarations: str) -> str:
    body = "\n\n".join(declarations)
    used = set(re.findall(r"\w+", re.sub(r'""".*?"""', "", body, flags=re.DOTALL)))
    blocks = []
    for block in IMPORTS:
        found = [(source, [n for n in names.split() if n in used]) for source, names in block]
        blocks.append("".join(f"from {source} import {', '.join(n)}\n" for source, n in found if n))
    head = (
        f'"""{doc}"""\n\n# Written by tools/python_signatures.py; do not edit.\n'
        '# mypy: disable-error-code="empty-body"\n'
    )
    return "\n".join([head, *filter(None, blocks), "", body])


def files() -> dict[Path, str]:
    pair, loss = "tuple[Tensor, Tensor]", "tuple[Tensor, dict[str, Tensor]]"
    from_hidden = "of `hidden @ weight.T + bias`, within `workspace_limit` bytes."
    return {
        FOLDER / "logprobs.py": module(
            "The signatures of the operations that give numbers for each token.",
            operation(
                _interfaces.LOGPROBS,
                pair,
                "Each token's log-prob and its position's entropy, in fp32 and differentiable.\n"
                "`logits` is [B, T, V] or [N, V], and position t predicts `token_ids[t]`.",
            ),
            operation(_interfaces.LINEAR_LOGPROBS, pair, f"`logprobs` {from_hidden}"),
            operation(
                _interfaces.TOKEN_STATS,
                "TokenStats",
                "Like `logprobs`, with a choice of `outputs`, and the log-probs of `score_ids`.",
            ),
            operation(_interfaces.LINEAR_TOKEN_STATS, "TokenStats", f"`token_stats` {from_hidden}"),
        ),
        FOLDER / "losses.py": module(
            "The signatures of the losses, and of the advantages.",
            operation(
                _interfaces.GRPO_LOSS,
                loss,
                "The policy loss, and a dict of its metrics. Only `logits` gets a gradient.",
            ),
            operation(_interfaces.LINEAR_GRPO_LOSS, loss, f"`grpo_loss` {from_hidden}"),
            group_advantages(),
        ),
        FOLDER / "samplers.py": module(
            "The signatures of the samplers.",
            operation(
                _interfaces.SAMPLE,
                "Samples",
                "Draws a token for each row, with a log-prob that `logprobs` reproduces.\n"
                "`logits` is [N, V] or [B, T, V], and `seeds` has an int64 for each row.",
            ),
            operation(_interfaces.LINEAR_SAMPLE, "Samples", f"`sample` {from_hidden}"),
        ),
        FOLDER / "prewarm.py": module("The signature of `prewarm`.", prewarm()),
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
