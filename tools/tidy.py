"""Runs clang-tidy over every C++ source in a build directory's compile commands.

Most of clang-tidy's time would go on the standard library, Abseil, LLVM and GoogleTest, so the
sources of each program are parsed as one unit, and tidy_scope.cc keeps the checks to our own code.
The templates that the CPU can run are checked through the sources that `grpojit emit` specialises.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEAD = ["--op", "linear_grpo_loss", "--vocab", "1000", "--hidden", "64"]
SEQUENCE_LEVEL = [*HEAD, "--set", "loss_type=geo_mean", "--set", "logit_softcap=30"]
SAMPLE = ["--op", "linear_sample", "--vocab", "20000", "--hidden", "8"]
WITH_TOLERANCE = [*HEAD, "--with-tolerance"]
TEMPLATE_FAMILIES = {
    "advantages": ["--op", "group_advantages"],
    "scale": ["--op", "scale_gradient"],
    "tree_index": ["--op", "index_tree"],
    "attention": ["--op", "tree_attention"],
    "divergence": ["--op", "divergence", "--vocab", "1000"],
    "row_one_pass": HEAD,
    **dict.fromkeys(["sampler", "sampler_masses", "sampler_sweeps", "sampled_supports"], SAMPLE),
    **dict.fromkeys(["stair_order", "stair_copies", "stair_cuts"], WITH_TOLERANCE),
    **dict.fromkeys(
        ["batch", "selection", "matrix", "objective", "row_statistics", "row_backward"],
        SEQUENCE_LEVEL,
    ),
}

# These define the functions of the driver and of libc.
STAND_INS = {"fake_driver", "file_faults"}

Unit = tuple[Path, list[str]]


def parsing_flags(command: str) -> list[str]:
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-I", "-D", "-std="))]
    return flags + [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]


def sources_of(compiled: Path, build: Path) -> list[Path]:
    """Looks through the files of CMake's unity builds, and leaves out what is generated."""
    files = [compiled]
    if compiled.parent.name == "Unity":
        files = [Path(name) for name in re.findall(r'#include "(.*)"', compiled.read_text())]
    return [file.resolve() for file in files if not file.resolve().is_relative_to(build)]


def group_of(source: Path) -> Path:
    """The sources that share a unit, by their folder."""
    top = ROOT / source.relative_to(ROOT).parts[0]
    if source.suffix == ".c" or top.name == "examples" or source.stem in STAND_INS:
        return source
    return ROOT / "lib" if top.name == "cache" else top


def source_units(build: Path, scratch: Path) -> list[Unit]:
    sources: dict[Path, list[Path]] = defaultdict(list)
    flags: dict[Path, list[str]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        for source in sources_of(Path(entry["file"]), build):
            sources[group_of(source)].append(source)
            flags[group_of(source)] += parsing_flags(entry["command"])
    units = []
    for group, files in sorted(sources.items(), key=lambda item: -len(item[1])):
        unit = scratch / ("-".join(group.relative_to(ROOT).parts) + files[0].suffix)
        unit.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in sorted(files)))
        units.append((unit, list(dict.fromkeys(flags[group]))))
    return units


def template_units(build: Path, scratch: Path) -> list[Unit]:
    units = []
    # Headers that none of these problems includes are checked with a family that suits them.
    head = ROOT / "templates/head"
    riders = {
        "objective": sorted((ROOT / "templates/objective").glob("*.h")),
        "matrix": [head / "shards.h", head / "extras.h", ROOT / "templates/scratch/scratch.h"],
        "selection": [head / "sparse/logprobs.h", head / "sparse/gradients.h"],
    }
    for family, problem in TEMPLATE_FAMILIES.items():
        emit = [f"{build}/bin/grpojit", "emit", "--arch", "host", "--format", "source"]
        source = subprocess.check_output([*emit, "--family", family, *problem], text=True)
        source += "".join(f'#include "{header}"\n' for header in riders.get(family, []))
        unit = scratch / f"template-{family}.cc"
        unit.write_text(source)
        units.append((unit, [f"-I{ROOT}", "-std=c++20", "-Wno-psabi"]))
    return units


def tidy(unit: Unit, plugin: Path) -> bool:
    source, flags = unit
    options = [f"--config-file={ROOT}/.clang-tidy", f"--load={plugin}", "--quiet"]
    result = subprocess.run(
        ["clang-tidy-19", *options, source, "--", *flags],
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    scratch = build / "tidy"
    scratch.mkdir(exist_ok=True)
    units = source_units(build, scratch) + template_units(build, scratch)
    plugin = build / "lib/libgrpojit_tidy_scope.so"
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(lambda unit: tidy(unit, plugin), units)).count(False)
    print(f"clang-tidy: {failures} of {len(units)} units have findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
