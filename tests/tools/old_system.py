"""The wheel on glibc 2.28. `tools/dev versions` runs this under that glibc's loader.

The arguments are the loader's command line, with which the `grpojit` command is run too.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import _grpojit

assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
# An engine has loaded the system's libstdc++ first.
ctypes.CDLL("libstdc++.so.6", os.RTLD_GLOBAL)
assert "libstdc++.so.6.0.25" in Path("/proc/self/maps").read_text()

import grpojit  # noqa: E402

counts = grpojit.prewarm(vocab=1000, arch="sm_90", jobs=2).progress()
assert counts["compiled"] == counts["total"] > 0, counts

command = [*sys.argv[1:], _grpojit.ROOT / "bin/grpojit", "prewarm", "--vocab", "1000", "--json"]
again = subprocess.run([*command, "--arch", "sm_90"], capture_output=True, text=True)
assert again.returncode == 0 and json.loads(again.stdout)["cached"] == counts["total"], again

try:
    grpojit.prewarm(vocab=1000, arch="host")
    raise AssertionError("the CPU target works with no LLVM")
except RuntimeError as error:
    assert "the CPU target needs" in str(error) and "libclang-cpp" in str(error), error
print("passed")
