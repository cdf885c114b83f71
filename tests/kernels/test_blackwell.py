"""The Blackwell cubins' instructions, and the self-test that stands before them."""

import os
import shutil
import subprocess

import pytest

HEAD = ["--op", "linear_grpo_loss", "--vocab", 128256, "--hidden", 4096]


@pytest.mark.parametrize("arch", ["10.0", "10.3"])
def test_the_cubin_has_tensor_core_tensor_memory_and_tma_instructions(grpojit, tmp_path, arch):
    disassembler = os.environ.get("NVDISASM") or shutil.which("nvdisasm")
    if disassembler is None:
        pytest.skip("no nvdisasm")
    cubin = tmp_path / "scores.cubin"
    summary = grpojit("emit", *HEAD, "--arch", arch, "--format", "cubin", "--out", cubin).stdout
    assert " 0 bytes of spills" in summary
    listing = subprocess.check_output([disassembler, "-c", cubin], text=True)
    for instruction in [
        "UTCHMMA",
        "UTCBAR.MULTICAST",
        "LDTM.16dp256bit",
        "UTMALDG.2D.MULTICAST",
        "UTMASTG",
    ]:
        assert instruction in listing


def test_sm_120_has_no_fused_route(grpojit):
    assert "scores" not in grpojit("emit", *HEAD, "--arch", "sm_120").stdout
    assert (
        "cannot run"
        in grpojit("emit", *HEAD, "--arch", "sm_120", "--route", "fused", code=2).stderr
    )


def verdicts(command):
    return [
        path.read_bytes().count(b'"fused":true')
        for path in command.cache.iterdir()
        if b"self-test" in path.read_bytes()
    ]


def test_the_gate_on_hopper_with_a_right_and_a_wrong_candidate(cold):
    if "every route" not in cold("doctor").stdout:
        pytest.skip("no Hopper GPU")
    assert "now open" in cold("selftest", "--rehearse", "right").stdout
    assert verdicts(cold) == [1]
    result = cold("selftest", "--rehearse", "wrong", code=1)
    assert "FAILED  fused" in result.stdout
    assert "stays closed" in result.stderr
    assert verdicts(cold) == [0]


def test_a_candidate_that_hangs_is_stopped_at_the_deadline(cold):
    cold.use_fake_driver()
    assert (
        "did not end in 1 s"
        in cold("selftest", "--rehearse", "stuck", "--deadline", 1, code=1).stderr
    )
    assert verdicts(cold) == [0]
