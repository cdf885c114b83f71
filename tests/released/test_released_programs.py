"""Builds and runs the programs of release 0.1.0."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT

HERE = Path(__file__).parent


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, cwd=HERE, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["program.c", "designated.cc"])
def test_a_native_program(source, tmp_path):
    compiler = ["c++", "-std=c++20", f"-I{ROOT}/lib/include"]
    if source.endswith(".c"):
        compiler = ["cc", "-std=gnu11", "-Iinclude"]
    libraries = [f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lgrpojit", "-lm", "-pthread"]
    output_of(*compiler, "-Wall", "-Werror", source, "-o", tmp_path / "program", *libraries)
    assert output_of(tmp_path / "program") == "passed\n"


def test_the_python_program():
    got = json.loads(output_of(sys.executable, "program.py"))
    released = json.loads((HERE / "results.json").read_text())
    assert got.keys() == released.keys()
    for name, want in released.items():
        assert got[name] == pytest.approx(want, rel=1e-4, abs=1e-5), name
