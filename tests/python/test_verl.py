"""`grpojit.verl` against verl's own functions, and the plug-in inside verl's engines."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_near, make_batch, needs_gpu, on_each_device
from verl.utils import torch_functional as verl_functions
from verl.utils.experimental import torch_functional as verl_heads

import grpojit.verl

PLUGIN = "grpojit.verl_plugin"


def assert_same_with_gradients(got, want, leaves, tolerance=1e-4):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, tolerance)
    # verl's Triton head refuses the broadcast gradient that a sum would give it.
    upstream = [torch.ones_like(output) for output in want]
    gradients = (torch.autograd.grad(outputs, leaves, upstream) for outputs in (got, want))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (grpojit.verl.FusedLinearForPPO.__init__, verl_heads.FusedLinearForPPO.__init__),
        (grpojit.verl.FusedLinearForPPO.forward, verl_heads.FusedLinearForPPO.forward),
        (grpojit.verl.logprobs_from_logits, verl_functions.logprobs_from_logits),
    ],
)
def test_the_signatures_are_verls(ours, theirs):
    got, want = (
        [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (ours, theirs)
    )
    assert got == want


@on_each_device
def test_verls_fused_head_and_its_logprobs(device):
    batch = make_batch(device, torch.float32)
    arguments = batch.hidden, batch.weight, batch.token_ids, 0.7
    got, want = (module.FusedLinearForPPO()(*arguments) for module in (grpojit.verl, verl_heads))
    assert_same_with_gradients(got, want, [batch.hidden, batch.weight])
    got, want = (
        module.logprobs_from_logits(batch.logits * 1, batch.token_ids)
        for module in (grpojit.verl, verl_functions)
    )
    assert_same_with_gradients([got], [want], [batch.logits])


@needs_gpu
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_verls_triton_head_on_cuda(reduction):
    batch = make_batch("cuda", shape=(4, 64), width=256, vocab=4096)
    arguments = batch.hidden, batch.weight, batch.token_ids, 0.7, reduction
    got, want = (
        module.linear_cross_entropy(*arguments)
        for module in (
            grpojit.verl,
            importlib.import_module("verl.utils.kernel.linear_cross_entropy"),
        )
    )
    assert_near(got[0], want[0], 1e-3)
    assert_same_with_gradients(got, want, [batch.hidden, batch.weight], 1e-2)


def test_a_default_limit_that_is_too_small_refuses_nothing(monkeypatch):
    monkeypatch.setattr(grpojit.verl, "_preferred_limit", 1)
    batch = make_batch()
    arguments = batch.hidden, batch.weight, batch.token_ids
    got, want = (module.FusedLinearForPPO()(*arguments) for module in (grpojit.verl, verl_heads))
    assert_same_with_gradients(got, want, [batch.hidden, batch.weight])


def python(*arguments, **variables):
    """Runs a fresh interpreter that sees no GPU, and returns all that it printed."""
    pytest.importorskip("ray", reason="verl cannot start without Ray")
    variables |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout
    return process.stdout


def run_worker(folder, *external_libs, **variables):
    output = python(Path(__file__).with_name("verl_worker.py"), folder, *external_libs, **variables)
    assert output.count("replaced logprobs_from_logits,") == 1
    return torch.load(folder / "results.pt")


def test_either_setting_puts_every_engine_on_grpojit_with_stocks_results(tmp_path):
    # The config is read after verl's engines were imported, and the variable before.
    by_config = run_worker(tmp_path / "config", "", PLUGIN)
    variables = {"VERL_USE_EXTERNAL_MODULES": PLUGIN, "GRPOJIT_VERL_SHARE_PREFIXES": "0"}
    by_variable = run_worker(tmp_path / "variable", "", **variables)
    norm, share = by_config[""]
    assert norm > 0 and share is None
    # The two sequences that learn make a tree of 7 tokens, and the third has 7.
    for results, lib, share in (by_config, PLUGIN, [14 / 18]), (by_variable, "", None):
        assert results[lib] == (pytest.approx(norm, rel=1e-5), share)
        assert results["megatron"]["bound"] == ["grpojit.verl"] * 2
        assert_near(results["megatron"]["got"], results["megatron"]["want"])


ON_ROCM_AND_WITH_LIMITS = f"""
import importlib, os, sys, pytest, torch, grpojit.verl, verl.utils.torch_functional as functions
stock = functions.logprobs_from_logits

def load(limit="", tolerance=""):
    os.environ["GRPOJIT_VERL_GRADIENT_TOLERANCE"] = tolerance
    os.environ["GRPOJIT_VERL_WORKSPACE_LIMIT"] = limit
    sys.modules.pop("{PLUGIN}", None)
    importlib.import_module("{PLUGIN}")

torch.version.hip = "6.4"
with pytest.warns(UserWarning, match="no kernels for ROCm") as caught:
    load()
torch.version.hip = None
assert len(caught) == 1
for wrong in ["2GB", "0", "0.5"]:
    with pytest.raises(ValueError, match=f"GRPOJIT_VERL_WORKSPACE_LIMIT is '{{wrong}}'"):
        load(wrong)
for wrong in ["0,002", "-1", "nan"]:
    with pytest.raises(ValueError, match=f"GRPOJIT_VERL_GRADIENT_TOLERANCE is '{{wrong}}'"):
        load(tolerance=wrong)
os.environ["GRPOJIT_VERL_SHARE_PREFIXES"] = "maybe"
with pytest.raises(ValueError, match="GRPOJIT_VERL_SHARE_PREFIXES is 'maybe'"):
    load()
del os.environ["GRPOJIT_VERL_SHARE_PREFIXES"]
assert functions.logprobs_from_logits is stock

load(tolerance=" 2e-3 ")
assert (grpojit.verl.gradient_tolerance, grpojit.verl._preferred_limit) == (2e-3, None)
load()
assert (grpojit.verl.gradient_tolerance, grpojit.verl._preferred_limit) == (0, 512 << 20)
load("1.0")
with pytest.raises(RuntimeError, match="workspace_limit is 1 bytes"):
    grpojit.verl.linear_cross_entropy(torch.ones(1, 4, 8), torch.ones(9, 8), torch.ones(4).long())
"""


def test_the_plugin_leaves_rocm_alone_and_takes_a_memory_limit_and_a_tolerance():
    python("-c", ON_ROCM_AND_WITH_LIMITS)
