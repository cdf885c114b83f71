"""`cmake --install`, and programs built against what it gives."""

import os
import shlex
import subprocess

import pytest
from conftest import BUILD, ROOT


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after it is installed."""
    directory = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", directory / "first")
    return (directory / "first").rename(directory / "prefix")


@pytest.fixture(scope="module")
def examples(prefix):
    build = prefix.with_name("examples")
    output_of("cmake", "-S", ROOT / "examples", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build, "--parallel")
    return build


def test_the_training_engine_learns(examples):
    rewards = [
        float(line.split()[-1])
        for line in output_of(examples / "grpojit_example_train").splitlines()
    ]
    assert rewards[0] < 0.2 < 0.9 < rewards[-1]


@pytest.mark.parametrize("name", ["decode", "score", "shard"])
def test_the_gpu_examples(prefix, examples, name):
    if "cuda:0" not in output_of(prefix / "bin/grpojit", "doctor"):
        pytest.skip("no GPU")
    assert "log-prob" in output_of(examples / f"grpojit_example_{name}")


def test_a_c_program_builds_with_pkg_config(prefix, tmp_path):
    environment = os.environ | {
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", "grpojit", env=environment))
    output_of(
        "cc", "-std=c11", ROOT / "tests/c/c_abi_test.c", "-o", tmp_path / "program", *flags, "-lm"
    )
    assert output_of(tmp_path / "program", env=environment) == ""
