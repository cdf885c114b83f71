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
    command = [sys.executable, script, str(ranks), device, tmp_path / "rendezvous"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    for line in result.stdout.splitlines():
        if line.startswith("SKIPPED: "):
            pytest.skip(f"all else matches, but not tried: {line.removeprefix('SKIPPED: ')}")
