"""Gloo ranks match one process under DDP, FSDP and a split vocabulary. ranks.py has the checks."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import needs_gpu


@pytest.mark.parametrize(
    ("ranks", "device"), [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=needs_gpu)]
)
def test_ranks_match_one_process(tmp_path, ranks, device):
    script = Path(__file__).with_name("ranks.py")
    processes = [
        subprocess.Popen(
            [sys.executable, script, str(rank), str(ranks), device, tmp_path / "rendezvous"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all("all match" in output for output in outputs), "\n".join(outputs)
    for line in outputs[0].splitlines():
        if line.startswith("SKIPPED: "):
            pytest.skip(f"all else matches, but not tried: {line.removeprefix('SKIPPED: ')}")
