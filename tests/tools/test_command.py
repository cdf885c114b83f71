"""The command as a user meets it: its output, its files and its exit codes."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import BUILD, CASES
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

CASE = CASES / "trl_grpo_kl.safetensors"


def edited_case(path, options=None, **changes):
    with safe_open(CASE, "np") as file:
        metadata = file.metadata() | (options or {})
    tensors = {k: v for k, v in (load_file(CASE) | changes).items() if v is not None}
    save_file(tensors, path, metadata)
    return path


def test_run_writes_results_that_safetensors_reads(grpojit, tmp_path):
    assert "check passed" in grpojit("run", CASE, "--check", "--out", tmp_path / "out").stdout
    results = load_file(tmp_path / "out")
    expected = {k.removeprefix("expected."): v for k, v in load_file(CASE).items() if "." in k}
    assert results.keys() == expected.keys() | {"approx_kl"}
    for name, value in expected.items():
        np.testing.assert_allclose(results[name], value, atol=1e-5, err_msg=name)


def test_a_changed_setting_fails_the_check(grpojit):
    result = grpojit("run", "--set", "Beta=0.5", CASE, "--check", code=1)
    assert "FAIL loss" in result.stdout
    assert "the check failed for" in result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"advantage": np.ones(4, "f")}, "unknown tensor 'advantage'; did you mean 'advantages'?"),
        ({"options": {"epsilon_hi": "1"}}, "did you mean 'epsilon_high'?"),
        ({"options": {"case_version": "2"}}, "case_version is 2, and this release reads 1"),
        ({"mask": np.ones((4, 6), "f")}, "mask has shape [4, 6]; wanted [4, 7]"),
        ({"token_ids": np.ones((4, 7), "f")}, "token_ids has dtype fp32; wanted int32 or int64"),
        ({"token_ids": np.full((4, 7), 53)}, "token_ids holds an id outside [0, V)"),
        ({"hidden": np.ones((1, 4, 7, 16), "f")}, "hidden has 4 axes"),
        ({"ref_logprobs": None}, "ref_logprobs is needed"),
        ({"weight": None}, "needs logits, or hidden and weight"),
        ({"logits": np.ones((4, 7, 53), "f")}, "both logits and hidden"),
    ],
)
def test_a_bad_case_is_explained_and_writes_nothing(grpojit, tmp_path, changes, message):
    case = edited_case(tmp_path / "case", **changes)
    (tmp_path / "out").write_text("earlier")
    assert message in grpojit("run", case, "--out", tmp_path / "out", code=2).stderr
    assert (tmp_path / "out").read_text() == "earlier"


def with_header(text):
    return len(text).to_bytes(8, "little") + text.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a safetensors file"),
        (b"name,value\n1,2\n", "not a safetensors file"),
        (CASE.read_bytes()[:100], "cut short"),
        (CASE.read_bytes()[:-1], "cut short"),
        (b"\xff" * 8 + b"{}", "the limit is 1048576"),
        (with_header('{"a":' + "[" * 100000), "nests more than 32 deep"),
        (with_header('{"mask":{"dtype":"F32"}}'), "needs a dtype, a shape and two data_offsets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused(grpojit, tmp_path, content, message):
    (tmp_path / "case").write_bytes(content)
    assert message in grpojit("run", tmp_path / "case", code=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Subcommands"),
        (["walk"], "walk"),
        (["run"], "case is required"),
        (["run", "missing.safetensors"], "No such file"),
        (["run", CASE, "--device", "tpu"], "wanted auto, cpu, cuda or cuda:N"),
        (["run", CASE, "--set", "beta"], "wanted name=value"),
        (["run", CASE, "--set", "temperature=0"], "temperature is 0"),
        (["run", CASE, "--out", CASE], "would overwrite the case"),
        (["run", CASE, "--route", "fused"], "the fused route cannot run"),
        (["emit"], "needs --vocab"),
        (["emit", "--vocab", "9", "--arch", "sm_70"], "from sm_80 on"),
        (["emit", "--vocab", "9", "--family", "scores"], "The choices are batch, row_one_pass"),
        (["emit", "--vocab", "151,936"], "without separators"),
        (["emit", "--vocab", "9", "--hidden", "8"], "grpo_loss takes no --hidden"),
        (["emit", "--op", "group_advantages", "--set", "beta=1"], "takes no --vocab or --set"),
        (["prewarm", "--vocab", "32.000"], "without separators"),
        (["prewarm", "--vocab", "1000,"], "'' is not a whole number"),
        (["tune", "--vocab", "9", "--seconds", "0,5"], "not a number of seconds"),
        (["run", CASE, "--workspace-limit", "65.536"], "wanted a size"),
        (["run", CASE, "--workspace-limit", "1,024MiB"], "wanted a size"),
        (["run", CASE, "--set", "beta=0,04"], "wanted a number"),
        (["bench", "--sample-seconds", "nan"], "not a number of seconds"),
        (["bench", "--only", "dense,sparse"], "--only matches nothing with 'sparse'"),
        (["bench", "--only", "logits-32000", "--config", "batch:stages=9"], "batch has no config"),
    ],
)
def test_bad_usage_exits_with_2(grpojit, arguments, message):
    assert message in grpojit(*arguments, code=2).stderr


def test_a_run_that_cannot_be_done_exits_with_1(grpojit):
    assert re.search("CUDA|cuda:99", grpojit("run", CASE, "--device", "cuda:99", code=1).stderr)
    refusal = grpojit("run", CASE, "--workspace-limit", "1K", code=1).stderr
    least = re.search(r"needs at least (\d+)", refusal)[1]
    grpojit("run", CASE, "--workspace-limit", least, "--check")


def test_the_demo_learns_and_then_finds_its_kernels(cold):
    first = cold("demo").stdout
    before, after = map(float, re.search(r"went from (\S+) to (\S+)\.\n", first).groups())
    assert before < 0.1
    assert after > 0.7
    assert re.search(r"[1-9]\d* compiled, 0 from the cache", first)
    assert re.search(r" 0 compiled, [1-9]\d* from the cache", cold("demo", "--steps", 1).stdout)


def test_emit_gives_source_ptx_and_cubin_without_a_gpu(grpojit, tmp_path):
    head = ["emit", "--op", "linear_grpo_loss", "--vocab", 128256, "--hidden", 4096]
    assert "kVocab = 50257" in grpojit("emit", "--vocab", 50257, "--format", "source").stdout
    ptx = grpojit(*head, "--arch", "9.0", "--format", "ptx")
    assert "wgmma.mma_async" in ptx.stdout
    assert re.search(r"\d+ registers, 0 bytes of spills", ptx.stderr)
    summary = grpojit(*head, "--arch", "sm_120", "--format", "cubin", "--out", tmp_path / "cubin")
    assert "row_one_pass" in summary.stdout
    assert (tmp_path / "cubin").read_bytes().startswith(b"\x7fELF")


def test_bench_checks_each_result_and_reports_json(grpojit):
    small = ["--positions", 4, "--hidden", 16, "--vocab", 300, "--rounds", 1]
    result = grpojit("bench", *small, "--only", "rollout/loss,logits-32000/loss", "--json")
    rows = json.loads(result.stdout)["results"]
    assert [row["workload"] for row in rows] == ["logits-32000", "rollout"]
    for row in rows:
        assert row["ratio"] == pytest.approx(row["seconds"] / row["floor_seconds"])
        assert 0 < row["grad_input_error"] < 5e-3
    assert "rollout/loss" in result.stderr


def test_the_example_runs_against_the_shared_library_and_prints_nothing_else(grpojit):
    result = grpojit(program="grpojit_example_loss")
    assert re.findall(r"loss (\S+)", result.stdout) == ["-0.2000", "-0.2000,"]
    assert result.stderr == ""


def test_the_shared_library_exports_only_its_api_and_needs_no_cuda_or_llvm():
    library = BUILD / "lib/libgrpojit.so"
    symbols = subprocess.check_output(["nm", "-DCj", "--defined-only", library], text=True)
    assert "grpojit::Runtime::grpo_loss" in symbols
    assert [name for name in symbols.splitlines() if not name.startswith("grpojit")] == []
    assert not re.search("llvm|absl", symbols)
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    assert not re.search("NEEDED.*(cuda|nvrtc|cublas|LLVM|clang)", dynamic)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b"PK\3\4 an archive", "not a safetensors file"),
        (
            b'{"lm_head":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}',
            "unknown tensor 'lm_head'",
        ),
    ],
)
def test_run_refuses_a_wrong_file_by_its_header(grpojit, tmp_path, header, cause):
    path = tmp_path / "large"
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 << 30)
    process = grpojit.start("run", path)
    assert cause in process.stderr.read()
    assert os.wait4(process.pid, 0)[2].ru_maxrss < 4 << 20  # In KiB.


def test_config_prints_the_folders_of_an_installed_command(grpojit, tmp_path):
    assert "give --cmake-dir" in grpojit("config", code=2).stderr
    assert "cmake --install" in grpojit("config", "--cmake-dir", code=1).stderr
    folders = [tmp_path / name for name in ["lib/cmake/grpojit", "include", "lib"]]
    for folder in [*folders, tmp_path / "bin"]:
        folder.mkdir(parents=True, exist_ok=True)
    command = shutil.copy(BUILD / "bin/grpojit", tmp_path / "bin")
    printed = grpojit("config", "--cmake-dir", "--include-dir", "--lib-dir", program=command).stdout
    assert printed.splitlines() == [str(folder.resolve()) for folder in folders]
