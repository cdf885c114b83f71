"""The cache, with real processes and damaged files."""

import os
import re
import resource
import shutil
import signal

import pytest
from conftest import BUILD, CASES, Command

RUN = ["run", CASES / "trl_dapo_logits.safetensors", "--check"]
KERNELS = 2


def compiled(result):
    return int(re.search(r"kernels: (\d+) compiled", result.stdout)[1])


def test_a_second_process_compiles_nothing_even_from_another_path(cold, tmp_path):
    assert compiled(cold(*RUN)) == KERNELS
    assert compiled(cold(*RUN)) == 0
    shutil.move(cold.cache, tmp_path / "moved")
    assert compiled(cold(*RUN, "--cache-dir", tmp_path / "moved")) == 0


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[: len(own) // 2],
        lambda own, other: bytes(len(own)),
        lambda own, other: flip(own),
        lambda own, other: other,
    ],
    ids=["truncated", "zeroed", "flipped", "swapped"],
)
def test_a_damaged_entry_is_a_miss_and_is_healed(cold, damage):
    cold(*RUN)
    victim, other = sorted(cold.cache.iterdir())
    victim.write_bytes(damage(victim.read_bytes(), other.read_bytes()))
    result = cold(*RUN)
    assert compiled(result) == 1
    assert f"{victim} cannot be used" in result.stderr
    assert compiled(cold(*RUN)) == 0


def test_ranks_that_start_together_while_it_is_pruned_all_succeed(cold):
    ranks = [cold.start(*RUN) for _ in range(16)]
    while any(rank.poll() is None for rank in ranks):
        cold("cache", "prune", "--max-size", 0)
    for rank in ranks:
        out, err = rank.communicate()
        assert (rank.returncode, err) == (0, ""), out
    assert {path.suffix for path in cold.cache.iterdir()} <= {".grpojit"}


def with_fault(cache, fault):
    faulty = Command(cache)
    faulty.env |= {"LD_PRELOAD": str(BUILD / "lib/libgrpojit_file_faults.so"), "FILE_FAULT": fault}
    return faulty


@pytest.mark.parametrize("step", ["write", "fsync", "rename"])
@pytest.mark.parametrize("fate", ["kill", "stop"])
def test_a_writer_that_dies_or_stops_holds_nobody_up(cold, fate, step):
    writer = with_fault(cold.cache, f"{fate}-{step}").start(*RUN)
    try:
        _, status = os.waitpid(writer.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status) if fate == "stop" else os.WIFSIGNALED(status)
        assert cold(*RUN).stderr == ""
    finally:
        writer.kill()
    assert compiled(cold(*RUN)) == 0

    left = list(cold.cache.glob("*.tmp-*"))
    assert left
    assert cold.json("cache", "prune")["removed"] == 0
    for path in left:
        os.utime(path, (0, 0))
    assert cold.json("cache", "prune")["removed"] == len(left)


def test_an_entry_that_the_disk_does_not_show_yet_is_not_read_back(cold):
    result = with_fault(cold.cache, "hide-rename")(*RUN)
    assert (compiled(result), result.stderr) == (KERNELS, "")
    assert list(cold.cache.iterdir()) == []


def test_read_only_directories_come_first_and_are_never_changed(cold, tmp_path):
    shared = tmp_path / "shared"
    cold(*RUN, "--cache-dir", shared)
    victim = min(shared.iterdir())
    victim.write_bytes(b"damaged")
    os.utime(max(shared.iterdir()), (0, 0))
    before = {path: path.stat().st_mtime_ns for path in shared.iterdir()}
    cold.env["GRPOJIT_CACHE_PATH"] = f"{tmp_path}/absent:{shared}"
    assert compiled(cold(*RUN)) == 1
    assert compiled(cold(*RUN)) == 0
    assert [path.name for path in cold.cache.iterdir()] == [victim.name]
    assert {path: path.stat().st_mtime_ns for path in shared.iterdir()} == before


def test_the_size_limit_is_kept(cold, grpojit):
    prewarm = ["prewarm", "--vocab", 96, "--hidden", 16, "--arch", "host"]
    grpojit(*prewarm)
    cold.env["GRPOJIT_CACHE_PATH"] = str(grpojit.cache)
    # Above the largest entry, and below the whole prewarm.
    cold.env["GRPOJIT_CACHE_SIZE_LIMIT"] = "120KiB"
    result = cold(*prewarm, code=1)
    assert "part of it is pruned" in result.stderr
    assert 0 < cold.json("cache", "list")["bytes"] <= 120 * 1024


def test_verify_names_a_damaged_entry(cold):
    cold(*RUN)
    assert cold.json("cache", "verify") == {"good": KERNELS, "damaged": 0}
    victim = min(cold.cache.iterdir())
    victim.write_bytes(flip(victim.read_bytes()))
    assert str(victim) in cold("cache", "verify", code=1).stderr
    assert "(damaged)" in cold("cache", "list").stdout


@pytest.mark.parametrize("action", [["clear"], ["prune", "--max-size", "0"]])
def test_only_files_that_the_cache_wrote_are_removed(cold, tmp_path, action):
    cold(*RUN)
    outside = tmp_path / "outside"
    outside.write_text("kept")
    foreign = [
        "notes.txt",
        "mine.grpojit",
        "a" * 64,
        "A" * 64 + ".grpojit",
        "b" * 64 + ".grpojit.bak",
    ]
    for name in foreign:
        (cold.cache / name).write_text("kept")
    (cold.cache / ("c" * 64 + ".grpojit")).symlink_to(outside)
    (cold.cache / ("d" * 64 + ".grpojit")).mkdir()
    assert cold.json("cache", *action)["removed"] == KERNELS
    assert len(list(cold.cache.iterdir())) == len(foreign) + 2
    assert outside.read_text() == "kept"


def test_a_bundle_carries_the_cache_and_a_damaged_one_changes_nothing(cold, tmp_path):
    bundle = tmp_path / "bundle"
    assert "no entries" in cold("cache", "export", bundle, code=2).stderr
    cold(*RUN)
    cold("cache", "export", bundle)
    whole = bundle.read_bytes()
    other = Command(tmp_path / "other")
    for damaged in [flip(whole), whole[:-1], whole + b"x", b"", b"PK\3\4" + bytes(100)]:
        bundle.write_bytes(damaged)
        assert str(bundle) in other("cache", "import", bundle, code=2).stderr
        assert not other.cache.exists()
    os.truncate(bundle, 1 << 40)
    assert "the limit is" in other("cache", "import", bundle, code=2).stderr
    bundle.write_bytes(whole)
    assert other.json("cache", "import", bundle) == {"imported": KERNELS}
    assert all(entry["pinned"] for entry in other.json("cache", "list")["entries"])
    assert compiled(other(*RUN)) == 0


def test_the_default_directory_follows_xdg(cold, tmp_path):
    del cold.env["GRPOJIT_CACHE_DIR"]
    cold.env |= {"XDG_CACHE_HOME": str(tmp_path / "xdg"), "HOME": str(tmp_path / "home")}
    cold(*RUN)
    assert len(list((tmp_path / "xdg/grpojit").iterdir())) == KERNELS
    del cold.env["XDG_CACHE_HOME"]
    cold(*RUN)
    assert len(list((tmp_path / "home/.cache/grpojit").iterdir())) == KERNELS


def test_with_no_home_a_call_succeeds_with_one_warning(cold):
    for name in ["GRPOJIT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"]:
        cold.env.pop(name, None)
    assert cold(*RUN).stderr.count("warning") == 1


def test_on_a_full_disk_a_call_succeeds_with_one_warning(cold):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert cold(*RUN, preexec_fn=limit_files).stderr.count("warning") == 1
    assert list(cold.cache.iterdir()) == []


def test_a_directory_that_cannot_be_made_gives_one_warning(cold):
    cold.cache.write_text("a file")
    assert cold(*RUN).stderr.count("warning") == 1
    assert cold.cache.read_text() == "a file"


def test_a_directory_that_others_can_write_is_used_only_when_trusted(cold):
    cold(*RUN)
    cold.cache.chmod(0o777)
    result = cold(*RUN)
    assert compiled(result) == KERNELS
    assert result.stderr.count("other users can write") == 1
    cold.env["GRPOJIT_CACHE_TRUST_SHARED"] = "1"
    assert compiled(cold(*RUN)) == 0
