"""The installed wheel, from outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import _grpojit
import grpojit


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def test_the_command_finds_the_nvrtc_that_pytorch_brings(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    command = Path(sys.executable).with_name("grpojit")
    report = output_of(command, "doctor", cwd=tmp_path, env=environment)
    assert report.count("site-packages/nvidia/") == 2


def test_the_library_exports_only_its_api_and_needs_no_llvm_or_system_abseil():
    library = _grpojit.ROOT / "lib/libgrpojit.so"
    symbols = output_of(
        "nm", "--dynamic", "--defined-only", "--demangle", "-j", library
    ).splitlines()
    assert "grpojit_run" in symbols
    assert [
        each
        for each in symbols
        if not each.startswith("grpojit") or "absl" in each or "llvm" in each
    ] == []
    for binary in [library, _grpojit.ROOT / "bin/grpojit"]:
        needs = output_of("ldd", binary).splitlines()
        assert not [line for line in needs if "LLVM" in line or "clang" in line or "libcu" in line]
        assert all(str(_grpojit.ROOT) in line for line in needs if "libabsl" in line)


def test_prewarm_needs_no_pytorch(tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 50, "hidden_size": 8}')
    script = """if True:
        import json, sys
        sys.modules["torch"] = None
        import grpojit
        started = grpojit.prewarm(
            model=".", dtype="bf16", arch="host", loss_type="sapo", wait=False
        )
        print(json.dumps([started.wait(), started.done(), hasattr(grpojit, "logprobs")]))
    """
    environment = os.environ | {
        "GRPOJIT_CACHE_DIR": str(tmp_path / "cache"),
        "GRPOJIT_NO_COMPILE": "1",
    }
    progress, done, has_operations = json.loads(
        output_of(sys.executable, "-c", script, cwd=tmp_path, env=environment)
    )
    assert progress["compiled"] == progress["total"] == len(list((tmp_path / "cache").iterdir()))
    assert (done, has_operations) == (True, False)


def test_a_wrong_prewarm_is_named():
    with pytest.raises(ValueError, match="sm_20"):
        grpojit.prewarm(vocab=10, arch=["sm_20"])
    with pytest.raises(TypeError, match="needs a manifest"):
        grpojit.prewarm(arch="host")
