"""The cache, with real processes and damaged files."""

import re
import resource
import shutil
import signal

import pytest
from conftest import CASES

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


def test_processes_that_start_together_all_succeed_and_leave_only_entries(cold):
    for process in [cold.start(*RUN) for _ in range(8)]:
        out, err = process.communicate(timeout=300)
        assert (process.returncode, err) == (0, ""), out
    assert [path.suffix for path in cold.cache.iterdir()] == [".grpojit"] * KERNELS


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
