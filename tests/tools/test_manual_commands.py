"""Runs the command lines of the manual, each page's in order, as a reader would type them."""

import json
import re
import shlex
import shutil

import pytest
import torch
from conftest import CASES, ROOT
from safetensors.torch import save_file

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The lines that are not run here, by how they start.
EXCUSES = {
    "tools/dev ": "it builds the project and runs these tests",
    "build/bin/grpojit_tests --gtest_filter='*gpu*'": "it needs a GPU",
    ".deps/venv/bin/python -m pytest": "it runs these tests",
    "pip install ": "tools/dev installs the package so, and tests/tools/test_wheel.py checks it",
    "python -m grpojit.tolerance ": "it downloads a model; tests/python runs it on a small one",
    "python tools/peers/": "it needs a GPU, and other libraries' kernels",
    "python3 -m verl.trainer": "it needs a GPU, vLLM and a data set",
}
# The benchmark's own sizes and rounds are for a GPU. Every trial still runs, and is checked.
SMALL_BENCH = "--positions 4 --hidden 16 --vocab 300 --rounds 1 --sample-seconds 0"


def lines_of(page):
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S))
    lines = [line.partition("#")[0].strip() for line in blocks.replace("\\\n", " ").splitlines()]
    return [line for line in lines if line and not line.startswith(tuple(EXCUSES))]


def words_of(line):
    return shlex.split(line.removeprefix("build/bin/"))


@pytest.fixture
def readers_files(tmp_path, monkeypatch):
    """What the lines take the reader to have."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(CASES, "tests/cases")
    model = tmp_path / "path/to/model"
    model.mkdir(parents=True)
    config = {"vocab_size": 151936, "hidden_size": 1536, "dtype": "bfloat16"}
    (model / "config.json").write_text(json.dumps(config))
    (tmp_path / "manifest.json").write_text('{"problems": [{"vocab": 151936, "hidden": 1536}]}')
    torch.manual_seed(0)
    rollout = {
        "hidden": torch.randn(2, 4, 16).bfloat16(),
        "weight": torch.randn(300, 16).bfloat16(),
        "token_ids": torch.randint(300, (2, 4)),
        "mask": torch.ones(2, 4),
        "advantages": torch.tensor([1.0, -1.0]),
    }
    save_file(rollout, "real.safetensors")


@pytest.mark.usefixtures("readers_files")
def test_each_line_runs_or_is_excused(cold, shared_cache):
    # One test takes all pages, so that no kernel is compiled twice.
    environment = cold.env | {"GRPOJIT_CACHE_PATH": f"{shared_cache}:{cold.cache}"}
    for page in PAGES:
        cold.env = dict(environment)
        for line in lines_of(page):
            program, *arguments = words_of(line)
            if program == "export":
                cold.env |= dict(argument.split("=") for argument in arguments)
                continue
            assert program == "grpojit", f"{page.name}: neither run nor excused: {line}"
            cold(*arguments, *(SMALL_BENCH.split() if arguments[0] == "bench" else []))


def test_the_manual_shows_every_subcommand(grpojit):
    shown = {words_of(line)[1] for page in PAGES for line in lines_of(page)}
    # These two stand in its prose, and have tests of their own.
    assert set(grpojit.subcommands()) - shown <= {"config", "selftest"}
