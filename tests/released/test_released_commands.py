"""The command lines of release 0.1.0, and the files that it stored."""

import json
import re
from pathlib import Path

import pytest
from conftest import ROOT, Command
from safetensors.numpy import load_file

HERE = Path(__file__).parent
GOLDEN = ROOT / "tests/golden"
CASE = GOLDEN / "case-v1.safetensors"
RUN = ["run", CASE, "--check", "--device", "cpu"]


def test_run(grpojit, tmp_path):
    planning = ["--route", "portable_lean", "--workspace-limit", "256MiB"]
    grpojit(*RUN, *planning, "--set", "Loss-Scale=0.25", "--out", tmp_path / "out")
    results = load_file(tmp_path / "out")
    for name, want in load_file(CASE).items():
        if name.startswith("expected."):
            assert results[name.removeprefix("expected.")] == pytest.approx(want, abs=1e-5)
    grpojit(*RUN, "--set", "beta=0.5", code=1)
    grpojit(*RUN, "--set", "bta=0.5", code=2)


def test_a_warm_start_from_a_recorded_manifest(cold, tmp_path):
    counts = cold.json("prewarm", HERE / "recorded-manifest.json", "--arch", "host", "--jobs", 2)
    assert (counts["cached"], counts["failed"]) == (0, 0)
    bundle = tmp_path / "warm.bundle"
    assert cold.json("cache", "export", bundle)["exported"] == counts["compiled"]
    node = Command(tmp_path / "node")
    node.env |= {"GRPOJIT_NO_COMPILE": "1", "GRPOJIT_AUTOTUNE": "cached"}
    node(*RUN, code=1)
    node("cache", "import", bundle, "--cache-dir", tmp_path / "imported")
    node(*RUN, "--cache-dir", tmp_path / "imported")
    node.env["GRPOJIT_CACHE_PATH"] = str(cold.cache)
    node.env["GRPOJIT_RECORD_MANIFEST"] = str(tmp_path / "recorded.json")
    node(*RUN)
    assert json.loads((tmp_path / "recorded.json").read_text())["problems"][0]["vocab"] == 53


@pytest.mark.parametrize(
    "problems",
    [
        [GOLDEN / "manifest-v1.json"],
        ["--model", HERE / "model", "--loss-type", "dapo,grpo"],
        [
            "--vocab",
            "53",
            "--hidden",
            "16",
            "--dtype",
            "fp32",
            "--bias",
            "--softcap",
            "--set",
            "kl_estimator=k3",
        ],
    ],
    ids=["manifest", "model", "sizes"],
)
def test_prewarm(grpojit, problems):
    counts = grpojit.json("prewarm", *problems, "--arch", "host", "-j", 2)
    assert counts["compiled"] + counts["cached"] > counts["failed"] == 0


def test_stored_entries_records_and_bundles_open(cold):
    cold.cache.mkdir(mode=0o700)
    for name in ("entry", "tuning", "gate"):
        entry = (GOLDEN / f"{name}-v1.grpojit").read_bytes()
        (cold.cache / f"{entry[16:48].hex()}.grpojit").write_bytes(entry)
    assert cold.json("cache", "verify").items() >= {"good": 3, "damaged": 0}.items()
    assert cold.json("cache", "import", GOLDEN / "bundle-v1.grpojit-bundle")["imported"] == 2
    entries = cold.json("cache", "list")["entries"]
    assert "a label" in [entry["label"] for entry in entries]
    assert entries[0].keys() >= {"bytes", "damaged", "key", "label", "pinned", "used"}
    assert cold.json("cache", "prune", "--max-size", "1GiB")["removed"] == 0
    assert cold.json("cache", "clear")["removed"] == len(entries) == 4


def test_tune(grpojit):
    grpojit.use_fake_driver()
    problem = "--vocab 1001 --dtype bf16 --op logprobs --tokens 1 --route auto --device cuda:0"
    assert "chosen" in grpojit("tune", *problem.split(), "--seconds", 0.5).stdout


def test_emit(grpojit, tmp_path):
    problem = "--op linear_grpo_loss --vocab 53 --hidden 16 --dtype fp32 --bias --route portable"
    source = grpojit("emit", *problem.split(), "--set", "loss_type=cispo", "--format", "source")
    assert "53" in source.stdout
    batch = ["emit", "--vocab", 53, "--arch", "sm_90", "--family", "batch"]
    assert ".target sm_90" in grpojit(*batch, "--format", "ptx").stdout
    grpojit(*batch, "--format", "cubin", "--out", tmp_path / "cubin")
    assert (tmp_path / "cubin").read_bytes().startswith(b"\x7fELF")


def test_bench(grpojit):
    small = "--positions 4 --hidden 16 --vocab 300 --rounds 1 --sample-seconds 0 --device cpu"
    (row,) = grpojit.json("bench", *small.split(), "--only", "logits-32000/loss")["results"]
    assert (row["workload"], row["trial"], row["vocab"]) == ("logits-32000", "loss", 300)
    assert row["within_tolerance"]
    assert row["ratio"] == pytest.approx(row["seconds"] / row["floor_seconds"])


def test_demo_doctor_selftest_and_version(grpojit):
    assert "reward" in grpojit("demo", "--steps", 2, "--seed", 1, "--device", "cpu").stdout
    assert re.search("CPU plugin +ok", grpojit("doctor").stdout)
    # Bad usage would exit with 2. tests/prewarm runs the whole self-test, which is slow.
    grpojit("selftest", "--device", "cuda:99", "--deadline", 60, code=1)
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", grpojit("--version").stdout)
