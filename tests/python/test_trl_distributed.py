"""GRPO with a reference model on two CPU ranks, under each real wrapper. trl_ranks.py trains."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from trl_support import assert_same_steps, saved_model

WRAPPER_CLASSES = {
    "ddp": "DistributedDataParallel",
    "fsdp1": "FullyShardedDataParallel",
    "fsdp2": "FSDPLlamaForCausalLM",
    "fsdp2-head-unit": "FSDPLlamaForCausalLM",
    "zero2": "DeepSpeedEngine",
    "zero3": "DeepSpeedEngine",
}


def run_ranks(folder):
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    command = [sys.executable, Path(__file__).with_name("trl_ranks.py"), folder]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stderr[-8000:]


# One test for all the wrappers, since starting the ranks costs more than any of them.
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no DeepSpeed")
def test_every_wrapper_takes_stocks_steps(tmp_path):
    saved_model(tmp_path)
    run_ranks(tmp_path)
    for rank in 0, 1:
        results = {
            wrapper: json.loads((tmp_path / f"{wrapper}-{rank}.json").read_text())
            for wrapper in WRAPPER_CLASSES
        }
        for wrapper, runs in results.items():
            # TRL does not average the gradient of a head that is its own unit.
            stock = results["ddp" if wrapper == "fsdp2-head-unit" else wrapper]["stock"]
            for name in "enable", "trainer", "hook":
                print(f"rank {rank}, {wrapper}, {name}")
                assert runs[name]["wrapper"] == WRAPPER_CLASSES[wrapper]
                # Three forwards and backwards, and an old and a reference pass for two rollouts.
                assert runs[name]["calls"] == (
                    {"fused": 0, "logits": 10} if name == "hook" else {"fused": 10, "logits": 0}
                )
                assert_same_steps(runs[name]["steps"], stock["steps"])
