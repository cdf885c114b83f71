"""Each subcommand, on each operation that the library's schema lists."""

import ctypes
import json
import re

import numpy as np
import pytest
from conftest import BUILD
from safetensors.numpy import load_file, save_file


def operations():
    describe = ctypes.CDLL(BUILD / "lib/libgrpojit.so").grpojit_schema
    describe.restype = ctypes.c_char_p
    return {operation["name"]: operation for operation in json.loads(describe())["operations"]}


OPERATIONS = operations()
# A case file holds the inputs of a loss, or of log-probs and their backward.
IN_CASES = [name for name in OPERATIONS if re.search("logprobs|grpo_loss", name)]


def problem_flags(name):
    tensors = OPERATIONS[name]["tensors"]
    flags = ["--op", name]
    if "logits" in tensors or "weight" in tensors:
        flags += ["--vocab", 1000]
    return [*flags, "--hidden", 64] if "weight" in tensors else flags


def test_these_are_all_the_subcommands_that_name_an_operation(grpojit):
    usage = {name: grpojit(name, "--help").stdout for name in grpojit.subcommands()}
    assert {name for name in usage if "--op " in usage[name]} == {"emit", "tune"}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("arch", ["host", "sm_90"])
def test_emit(grpojit, name, arch):
    # Compiling is left to the CPU's kernels here, since tests/op compiles every GPU's.
    form = "summary" if arch == "host" else "source"
    printed = grpojit("emit", *problem_flags(name), "--arch", arch, "--format", form).stdout
    assert (name if arch == "host" else "#include") in printed


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tune(grpojit, name, device):
    grpojit.use_fake_driver()
    arguments = ["tune", "--vocab", 1000, *problem_flags(name), "--tokens", 64, "--device", device]
    if "token_ids" not in OPERATIONS[name]["required"] or "seeds" in OPERATIONS[name]["tensors"]:
        assert f"{name} has nothing to tune" in grpojit(*arguments, code=2).stderr
    else:
        printed = grpojit(*arguments).stdout
        assert ("nothing to tune" if device == "cpu" else "default  chosen") in printed


def test_tune_takes_every_operation_by_default(grpojit):
    printed = grpojit("tune", "--vocab", 1000, "--hidden", 64, "--device", "cpu").stdout
    assert "nothing to tune" in printed


@pytest.mark.parametrize("name", IN_CASES)
def test_run(grpojit, tmp_path, name):
    # With equal logits, every token has the probability 1/5.
    shapes = {"logits": (2, 3, 5), "hidden": (2, 3, 4), "weight": (5, 4), "advantages": (2,)}
    tensors = {
        tensor: np.ones(shapes.get(tensor, (2, 3)), "i" if tensor == "token_ids" else "f")
        for tensor in OPERATIONS[name]["required"]
        if tensor not in OPERATIONS[name]["outputs"]
    }
    if name.endswith("backward"):
        tensors["grad_logprobs"] = np.ones((2, 3), "f")
    save_file(tensors, tmp_path / "case")
    grpojit("run", tmp_path / "case", "--out", tmp_path / "out")
    results = load_file(tmp_path / "out")
    assert results["logprobs"] == pytest.approx(-np.log(5))
    gradients = {"grad_logits", "grad_weight"} & set(OPERATIONS[name]["outputs"])
    assert gradients <= results.keys()
