"""The installed wheel: its licences, and a C++ engine that takes grpojit from it."""

import importlib.metadata
import re
import sys

from conftest import ROOT
from test_install import output_of


def test_an_engine_builds_against_the_wheel(tmp_path):
    package = output_of(sys.executable, "-m", "grpojit", "config", "--cmake-dir").strip()
    assert package.endswith("site-packages/_grpojit/lib/cmake/grpojit")
    options = [f"-Dgrpojit_DIR={package}", "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"]
    output_of("cmake", "-S", ROOT / "examples", "-B", tmp_path, *options)
    output_of("cmake", "--build", tmp_path, "--target", "grpojit_example_loss")
    losses = re.findall(r"loss (-?[\d.]+)", output_of(tmp_path / "grpojit_example_loss"))
    assert losses == ["-0.2000", "-0.2000"]


def test_the_wheel_carries_the_notices_of_what_it_links():
    wheel = importlib.metadata.distribution("grpojit")
    assert "Apache License" in wheel.read_text("licenses/LICENSE")
    notices = wheel.read_text("licenses/THIRD_PARTY_NOTICES")
    assert all(name in notices for name in ("Abseil", "CLI11", "LLVM", "NVTX"))
