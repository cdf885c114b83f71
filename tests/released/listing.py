"""Prints the public API of a build, one fact a line. A later build must print each line too.

Usage: python tests/released/listing.py BUILD_DIRECTORY > tests/released/listing.txt
"""

import hashlib
import importlib
import inspect
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
INCLUDE = ROOT / "lib/include"
# The C structs that are passed without their size.
FIXED_SIZE = ["grpojit_tensor", "grpojit_saved_state"]
CALLABLES = {
    "grpojit": "logprobs linear_logprobs grpo_loss linear_grpo_loss group_advantages prewarm"
    " counters Prewarm.progress Prewarm.done Prewarm.wait Prewarm.cancel",
    "grpojit.liger": "LigerFusedLinearGRPOLoss.__init__ LigerFusedLinearGRPOLoss.forward"
    " triton_grpo_loss fused_selective_log_softmax",
    "grpojit.verl": "FusedLinearForPPO.__init__ FusedLinearForPPO.forward linear_cross_entropy"
    " logprobs_from_logits",
}
OPERATORS = ["logprobs", "linear_logprobs", "grpo_loss", "linear_grpo_loss", "group_advantages"]

PROBE = """
#include <cxxabi.h>
#include <grpojit/grpojit.h>
#include <grpojit/grpojit_c.h>
#include <cstdio>
#include <typeinfo>
#define TYPE(x) abi::__cxa_demangle(typeid(decltype(x)).name(), nullptr, nullptr, nullptr)
#define FUNCTION(f) std::printf("function " #f ": %s\\n", TYPE(f));
#define FIELD(s, f) std::printf("field " #s "." #f " at %zu: %s\\n", offsetof(s, f), TYPE(s::f));
#define SIZE(s) std::printf("size of " #s ": %zu\\n", sizeof(s));
#define VALUE(e) std::printf("enum " #e " = %d\\n", static_cast<int>(e));
"""


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def native_facts(build):
    """The names come from the headers' text, and the facts about them from the compiler."""
    header = output_of(
        "cc", "-E", "-P", f"-I{INCLUDE}", "-", input="#include <grpojit/grpojit_c.h>"
    )
    symbols = output_of("nm", "-Dj", "--defined-only", build / "lib/libgrpojit.so")
    probes = [f"FUNCTION({name})" for name in re.findall(r"^grpojit_\w+", symbols, re.M)]
    for body, struct in re.findall(r"typedef struct \w* ?\{([^}]*)\} (grpojit_\w+);", header):
        declarators = re.sub(r"\)\([^)]*\)|\[\w+\]", "", body)
        probes += [f"FIELD({struct}, {name})" for name in re.findall(r"(\w+)[,;]", declarators)]
    probes += [f"SIZE({struct})" for struct in FIXED_SIZE]
    probes += [f"VALUE({name})" for name in re.findall(r"(GRPOJIT_\w+) =", header)]
    for path in sorted(INCLUDE.glob("grpojit/*.h")):
        code = re.sub("//.*", "", path.read_text())
        for enum, body in re.findall(r"^enum class (\w+)[^{;]*\{([^}]*)\}", code, re.M):
            probes += [f"VALUE(grpojit::{enum}::{name})" for name in re.findall(r"\bk\w+", body)]
    with tempfile.TemporaryDirectory() as scratch:
        source = f"{PROBE} int main() {{ {' '.join(probes)} }}"
        compiler = ["c++", "-std=c++20", f"-I{INCLUDE}", "-xc++", "-"]
        output_of(*compiler, "-o", f"{scratch}/probe", input=source)
        return output_of(f"{scratch}/probe").splitlines()


def python_facts(_build):
    """What `**keywords` takes is not listed. program.py passes each of those."""
    for module, names in CALLABLES.items():
        for name in names.split():
            function = importlib.import_module(module)
            for part in name.split("."):
                function = getattr(function, part)
            parameters = inspect.signature(function).parameters.values()
            named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            required = [p.name for p in named if p.default is p.empty]
            yield f"python {module}.{name} requires ({', '.join(required)})"
            for position, p in enumerate(named):
                if p.default is not p.empty:
                    place = "keyword" if p.kind is p.KEYWORD_ONLY else f"argument {position}"
                    yield f"python {module}.{name} {place}: {p.name} = {p.default!r}"
    operators = importlib.import_module("torch").ops.grpojit
    for name in OPERATORS:
        for position, each in enumerate(getattr(operators, name).default._schema.arguments):
            place = "keyword" if each.kwarg_only else f"argument {position}"
            need = "optional" if each.has_default_value() else "required"
            yield f"operator {name} {place}: {each.name}, {need}"


def command_facts(build):
    program = build / "bin/grpojit"
    subcommands = output_of(program, "--help").lower().partition("subcommands:")[2]
    for command in re.findall(r"^  (\w+)", subcommands, re.M):
        usage = output_of(program, command, "--help")
        for flags in re.findall(r"^ {2,10}(-[\w-]+(?:, *-[\w-]+)*)", usage, re.M):
            yield from (f"flag {command} {flag}" for flag in re.findall(r"-[\w-]+", flags))


def file_facts(_build):
    for path in sorted((ROOT / "tests/golden").iterdir()):
        yield f"file {path.name}: {hashlib.sha256(path.read_bytes()).hexdigest()}"


SECTIONS = [native_facts, python_facts, command_facts, file_facts]

if __name__ == "__main__":
    for section in SECTIONS:
        print(*section(Path(sys.argv[1])), sep="\n")
