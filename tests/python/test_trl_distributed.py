"""GRPO on two CPU ranks, under each real wrapper. trl_ranks.py trains."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from trl_steps import assert_same_logs
from trl_support import saved_model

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
        for wrapper, cases in results.items():
            for case, runs in cases.items():
                # TRL does not average the gradient of a head that is its own unit.
                stock = results["ddp" if wrapper == "fsdp2-head-unit" else wrapper][case]["stock"]
                assert stock["logs"][0]["grad_norm"] > 0
                for name in runs.keys() - {"stock"}:
                    print(f"rank {rank}, {wrapper}, {case}, {name}")
                    ours = runs[name]
                    assert ours["wrapper"] == WRAPPER_CLASSES[wrapper]
                    assert ours["heads"] == ["logits" if name == "hook" else "fused"]
                    assert all(step["grpojit/computed_tokens"] < 0.8 for step in ours["logs"])
                    assert_same_logs(ours["logs"], stock["logs"])
                    assert ours["trained"] == pytest.approx(stock["trained"], abs=2e-4)
