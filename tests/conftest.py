import json
import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("GRPOJIT_BUILD", ROOT / "build"))
CASES = ROOT / "tests/cases"


# For the tests that call the library in this process.
os.environ.setdefault("GRPOJIT_CACHE_DIR", str(BUILD / "test-cache"))
os.environ.setdefault("GRPOJIT_AUTOTUNE", "off")
# Inductor would spend half a minute on trying each set of vector instructions, and on its headers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# Each TRL trainer would report to the Hugging Face Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


class Command:
    """Runs the built command with a cache of its own."""

    def __init__(self, cache):
        self.cache = cache
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("GRPOJIT_")}
        self.env["GRPOJIT_CACHE_DIR"] = str(cache)
        self.env["GRPOJIT_AUTOTUNE"] = "off"

    def start(self, *arguments, program="grpojit", **options):
        return subprocess.Popen(
            [BUILD / "bin" / program, *map(str, arguments)],
            env=self.env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **options,
        )

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def prewarm_from(self, other_cache, *arguments):
        """Runs a prewarm that copies what another cache has, and compiles only the rest."""
        copier = Command(self.cache)
        copier.env["GRPOJIT_CACHE_PATH"] = str(other_cache)
        return copier("prewarm", *arguments)

    def subcommands(self):
        return re.findall(r"^  (\w+)", self("--help").stdout.partition("Subcommands:")[2], re.M)

    def use_fake_driver(self):
        paths = [str(BUILD / "fake-driver"), *self.env.get("LD_LIBRARY_PATH", "").split(":")]
        self.env["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))

    def __call__(self, *arguments, code=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=300)
        assert process.returncode == code, out + err
        return subprocess.CompletedProcess(arguments, code, out, err)


@pytest.fixture(scope="session")
def shared_cache():
    """All the test programs share it, so that each kernel is compiled once."""
    return BUILD / "test-cache"


@pytest.fixture
def grpojit(shared_cache):
    return Command(shared_cache)


@pytest.fixture
def cold(tmp_path):
    return Command(tmp_path / "cache")
