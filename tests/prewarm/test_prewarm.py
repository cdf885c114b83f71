"""`grpojit prewarm`, the files that it reads, and the commands that look after a machine."""

import json
import shlex

import pytest
from conftest import CASES, ROOT, Command

HOST = ["--arch", "host"]
RUN = ["run", CASES / "trl_dapo_logits.safetensors", "--check", "--device", "cpu"]


def labels(command):
    return "\n".join(entry["label"] for entry in command.json("cache", "list")["entries"])


def test_a_second_prewarm_finds_everything(cold):
    arguments = ["prewarm", "--vocab", "99,1001", "--loss-type", "grpo,CISPO", *HOST]
    first = cold.json(*arguments)
    assert first["compiled"] > 0
    assert (first["cached"], first["failed"]) == (0, 0)
    second = cold(*arguments, "--json")
    assert json.loads(second.stdout)["cached"] == first["compiled"]
    assert f"[{first['compiled']}/{first['compiled']}]" in second.stderr
    for part in ["Vocab=99 ", "Vocab=1001", "Objective=clip", "Objective=cispo", "sampler "]:
        assert part in labels(cold)


@pytest.mark.parametrize(
    ("flag", "sizes", "meant"),
    [
        ("--vocab", "151,936", "151936"),
        ("--vocab", "128,256", "128256"),
        ("--vocab", "50257,32,000", "32000"),
        ("--hidden", "4,096", "4096"),
        ("--tokens", "8,192", "8192"),
        ("--tokens", "1,064", "1064"),
    ],
)
def test_a_comma_that_may_separate_thousands_is_refused(cold, flag, sizes, meant):
    refusal = cold("tune", "--vocab", 9, flag, sizes, code=2).stderr
    assert f"For one, write {meant}; for two, give {flag} twice" in refusal
    assert not cold.cache.exists()


def test_a_flag_that_is_given_twice_takes_both_sizes(grpojit):
    report = grpojit("prewarm", "--vocab", 96, "--vocab", 256, *HOST).stderr
    assert "Vocab=96 " in report
    assert "Vocab=256 " in report


def test_a_prewarm_that_cannot_be_stored_fails(cold, shared_cache):
    cold.env["GRPOJIT_CACHE_PATH"] = str(shared_cache)
    cold.cache.write_text("a file")
    assert cold.json("prewarm", "--vocab", 96, *HOST, code=1)["failed"] > 0


@pytest.mark.parametrize(
    "case", ["trl_dapo_logits", *(path.stem for path in sorted(CASES.iterdir())[::9])]
)
def test_a_miss_gives_the_command_that_cures_it(cold, shared_cache, case):
    run = ["run", CASES / f"{case}.safetensors", "--check", "--device", "cpu"]
    cold.env["GRPOJIT_NO_COMPILE"] = "1"
    cure = cold(*run, code=1).stderr.partition("run: grpojit prewarm ")[2]
    cold.prewarm_from(shared_cache, *shlex.split(cure))
    assert "kernels: 0 compiled" in cold(*run).stdout


def test_a_recorded_manifest_prewarms_what_ran(cold, shared_cache, tmp_path):
    manifest = tmp_path / "manifest.json"
    manifest.write_text('{"Problems": [{"vocab": 7, "epsilon_high": 0.28}]}')
    cold.env["GRPOJIT_RECORD_MANIFEST"] = str(manifest)
    runs = [RUN, RUN, [*RUN[:2], *RUN[3:], "--set", "loss_type=sapo", "--set", "logit_softcap=30"]]
    runs.append([*RUN[:2], *RUN[3:], "--set", "sampler_level=geometric"])
    for run in runs:
        cold(*run)
    recorded = json.loads(manifest.read_text())
    assert recorded["manifest_version"] == 1
    assert recorded["problems"][0] == {"vocab": 7, "epsilon_high": 0.28}
    assert len(recorded["problems"]) == 4

    other = Command(tmp_path / "other")
    other.prewarm_from(shared_cache, manifest)
    other.env["GRPOJIT_NO_COMPILE"] = "1"
    for run in runs:
        other(*run)


def test_ranks_that_record_one_manifest_at_once_lose_nothing(grpojit, tmp_path):
    manifest = tmp_path / "manifest.json"
    # A miss still records its problem, and so no rank spends time on compiling.
    grpojit.env |= {"GRPOJIT_RECORD_MANIFEST": str(manifest), "GRPOJIT_NO_COMPILE": "1"}
    vocabs = range(7001, 7025)
    tune = ["tune", "--op", "logprobs", "--tokens", 1, "--device", "cpu", "--vocab"]
    for rank in [grpojit.start(*tune, vocab) for vocab in vocabs]:
        assert "is not in the cache" in rank.communicate()[1]
    problems = json.loads(manifest.read_text())["problems"]
    assert sorted(problem["vocab"] for problem in problems) == list(vocabs)


def test_recording_leaves_a_file_that_is_no_manifest_alone(grpojit, tmp_path):
    notes = tmp_path / "notes"
    notes.write_text("my notes")
    grpojit.env["GRPOJIT_RECORD_MANIFEST"] = str(notes)
    assert "no manifest is recorded" in grpojit(*RUN).stderr
    assert notes.read_text() == "my notes"


def test_the_golden_manifest_is_read_whole(cold, shared_cache):
    cold.prewarm_from(shared_cache, ROOT / "tests/golden/manifest-v1.json", *HOST)
    for part in ["Vocab=96 Logit=fp16 Gradient=fp16 Softcap", "sapo/sequence/k2", "Objective=user"]:
        assert part in labels(cold)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("arch", ['"9.0"', "9.0", '"sm90"', '["SM_90a"]', "[90]"])
def test_manifests_as_people_save_them(grpojit, tmp_path, encoding, arch):
    manifest = tmp_path / "manifest.json"
    manifest.write_bytes(f'{{\r\n"arch": {arch},\r\n"problems": []\r\n}}\r\n'.encode(encoding))
    assert "sm_90 advantages" in grpojit("prewarm", manifest).stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_manifest_in_another_encoding_is_refused_for_that(grpojit, tmp_path, encoding):
    (tmp_path / "manifest").write_text('{"problems": [], "arch": "é"}', encoding)
    assert "save it as UTF-8" in grpojit("prewarm", tmp_path / "manifest", code=2).stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"problems": [{"vocab": 9}, {"vocabb": 9}]}', "problems[1]: unknown field 'vocabb'"),
        ('{"problems": [{"hidden": 9}]}', "vocab is missing"),
        ('{"problems": [{"vocab": 1.5}]}', "vocab is 1.5"),
        ('{"problems": [{"vocab": 9, "dtype": "int8"}]}', "dtype 'int8'"),
        ('{"problems": [{"vocab": 9, "bias": "perhaps"}]}', "bias is 'perhaps'"),
        ('{"problems": [{"vocab": 9, "loss_type": "gpro"}]}', "unknown loss_type 'gpro'"),
        ('{"problems": [], "arch": "sm_60"}', "arch: unknown arch 'sm_60'"),
        ('{"problems": [], "arch": "8,9"}', "arch: unknown arch '8'"),
        ('{"problems": [{"vocab": "151,936"}]}', "wanted a whole number"),
        ('{"problems": {}}', "problems is missing, or is not a list"),
        ('{"manifest_version": 3, "new": 1}', "manifest_version is 3"),
        ('{"problems": [,]}', "not JSON"),
        ("[" * 100000, "nests more than 32"),
        ('{"problems": [' + "{}," * 2000 + "{}]}", "the limit is 1024"),
        (" " * (1 << 21), "the limit is 1048576"),
    ],
    ids=lambda value: value[:40],
)
def test_a_wrong_manifest_names_the_field(cold, tmp_path, text, cause):
    manifest = tmp_path / "manifest.json"
    manifest.write_text(text)
    assert cause in cold("prewarm", manifest, code=2).stderr
    assert not cold.cache.exists()


def test_a_prewarm_that_the_size_limit_prunes_fails(cold, shared_cache):
    arguments = ["prewarm", "--vocab", 96, *HOST]
    cold.prewarm_from(shared_cache, *arguments[1:])
    size = sum(path.stat().st_size for path in cold.cache.iterdir())
    cold.env["GRPOJIT_CACHE_SIZE_LIMIT"] = str(size)
    assert cold.json(*arguments)["failed"] == 0
    cold.env["GRPOJIT_CACHE_SIZE_LIMIT"] = str(size - 1)
    result = cold(*arguments, "--json", code=1)
    assert "raise GRPOJIT_CACHE_SIZE_LIMIT" in result.stderr
    assert json.loads(result.stdout)["failed"] == 1


def test_infinity_in_a_manifest_is_a_number_and_nan_is_refused(grpojit, tmp_path):
    manifest = tmp_path / "manifest.json"
    grpojit("prewarm", "--vocab", 96, "--set", "off_policy_mask_threshold=inf", *HOST)
    problem = {"vocab": 96, "off_policy_mask_threshold": float("inf")}
    manifest.write_text(json.dumps({"problems": [problem]}))
    assert grpojit.json("prewarm", manifest, *HOST)["compiled"] == 0
    for field in ["off_policy_mask_threshold", "hidden"]:
        manifest.write_text(json.dumps({"problems": [problem | {field: float("nan")}]}))
        assert field in grpojit("prewarm", manifest, *HOST, code=2).stderr


@pytest.mark.parametrize("vocab", ["032000", "+032000"])
def test_a_leading_zero_does_not_make_a_number_octal(grpojit, vocab):
    assert "32000" in grpojit("emit", "--vocab", vocab, "--format", "source").stdout


def test_a_leading_zero_in_a_list(grpojit):
    assert "Vocab=96 " in grpojit("prewarm", "--vocab", "96,0096", *HOST).stderr


def test_a_prewarmed_machine_needs_no_nvrtc(cold, shared_cache, tmp_path):
    problem = ["--vocab", 151936, "--dtype", "bfloat16"]
    # The manual's lines take these kernels too.
    Command(shared_cache)("prewarm", *problem, "--arch", "9.0")
    cold.prewarm_from(shared_cache, *problem, "--arch", "9.0")
    cold("cache", "export", tmp_path / "bundle")
    machine = Command(tmp_path / "machine")
    machine.use_fake_driver()
    machine.env["GRPOJIT_CUDA_LIB_DIR"] = str(tmp_path)
    assert "cannot load libnvrtc" in machine("tune", *problem, code=1).stderr
    machine("cache", "import", tmp_path / "bundle")
    ranking = machine("tune", *problem, "--tokens", "1,128").stdout
    assert ranking.count("default  chosen") == 4
    assert "not timed" not in ranking
    assert labels(machine).count("tuning Fake H100") == 4


@pytest.mark.parametrize(
    "name",
    ["AUTOTUNE", "AUTOTUNE_SECONDS", "NO_COMPILE", "CACHE_SIZE_LIMIT", "CACHE_TRUST_SHARED", "LOG"],
)
@pytest.mark.parametrize("value", ["perhaps", "1,5"])
def test_a_wrong_variable_is_named(grpojit, name, value):
    grpojit.env[f"GRPOJIT_{name}"] = value
    assert f"GRPOJIT_{name}" in grpojit(*RUN, code=2).stderr
    assert f"GRPOJIT_{name}" in grpojit("doctor", code=1).stdout


def test_doctor_gives_the_cure_for_what_is_missing(cold, tmp_path):
    cold.use_fake_driver()
    report = cold("doctor").stdout
    assert "Fake H100, sm_90" in report
    assert "PROBLEM" not in report
    cold.env |= {
        "FAKE_DRIVER_LACKS": "cuInit",
        "GRPOJIT_CUDA_LIB_DIR": str(tmp_path),
        "GRPOJIT_HOST_PLUGIN": str(tmp_path / "absent.so"),
    }
    cold.cache.mkdir()
    cold.cache.chmod(0o777)
    report = cold("doctor", code=1).stdout
    assert report.count("PROBLEM") == report.count(" cure ") == 6


def test_selftest_runs_every_kernel_that_it_loads(grpojit):
    report = grpojit("selftest").stdout
    assert "passed" in report
    assert "not run" not in report


def test_selftest_fails_where_no_kernel_can_be_had(grpojit, tmp_path):
    grpojit.use_fake_driver()
    grpojit.env["GRPOJIT_CUDA_LIB_DIR"] = str(tmp_path)
    assert "FAILED" in grpojit("selftest", code=1).stdout
