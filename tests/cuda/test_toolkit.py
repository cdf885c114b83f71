"""Which copy of the toolkit is taken, and whether CUDA 12's can build every kernel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BUILD, ROOT


@pytest.fixture
def nvrtc_12():
    folder = os.environ.get("GRPOJIT_TEST_NVRTC_12")
    if not folder:
        pytest.skip("GRPOJIT_TEST_NVRTC_12 does not name the folder of NVRTC 12.8")
    return folder


def finding(command, part):
    """The lines of doctor's report on one part."""
    lines = command("doctor").stdout.splitlines()
    at = next(i for i, line in enumerate(lines) if line.startswith(part))
    return "\n".join(lines[at : at + (2 if "PROBLEM" in lines[at] else 1)])


@pytest.fixture
def folder_13(grpojit):
    report = finding(grpojit, "NVRTC")
    if "NVRTC 13" not in report:
        pytest.skip("this machine's toolkit is not CUDA 13")
    return str(Path(report.rpartition(" at ")[2]).parent)


# It compiles sm_103 as sm_100.
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_103", "sm_120"])
def test_nvrtc_12_8_builds_every_family(nvrtc_12, arch):
    test = f"Compile.EveryFamilyBuildsWithoutSpills/{arch}"
    result = subprocess.run(
        [BUILD / "bin/grpojit_tests", f"--gtest_filter={test}"],
        env=os.environ | {"GRPOJIT_CUDA_LIB_DIR": nvrtc_12},
        capture_output=True,
        text=True,
    )
    assert "[  PASSED  ] 1 test" in result.stdout, result.stdout


def test_an_architecture_that_nvrtc_lacks_is_named(grpojit, nvrtc_12):
    grpojit.env["GRPOJIT_CUDA_LIB_DIR"] = nvrtc_12
    result = grpojit("emit", "--op", "group_advantages", "--arch", "sm_110", code=1)
    assert "NVRTC 12.8" in result.stderr
    assert "cannot compile for sm_110" in result.stderr


def test_the_libraries_may_lie_in_two_folders(grpojit, nvrtc_12, folder_13):
    grpojit.env["GRPOJIT_CUDA_LIB_DIR"] = f"{nvrtc_12}:{folder_13}"
    assert "NVRTC 12.8" in finding(grpojit, "NVRTC")
    assert folder_13 in finding(grpojit, "cuBLASLt")


@pytest.mark.parametrize("variable", ["GRPOJIT_CUDA_LIB_DIR", "GRPOJIT_CUDA_LIB_PATH"])
@pytest.mark.parametrize(("driver", "taken"), [(12040, "NVRTC 12.8"), (13000, "NVRTC 13")])
def test_the_first_copy_that_the_driver_can_run_is_taken(
    grpojit, nvrtc_12, folder_13, variable, driver, taken
):
    grpojit.use_fake_driver()
    grpojit.env |= {variable: f"{folder_13}:{nvrtc_12}", "FAKE_DRIVER_VERSION": str(driver)}
    assert taken in finding(grpojit, "NVRTC")


def test_the_cure_fits_the_driver(grpojit, folder_13, tmp_path):
    grpojit.use_fake_driver()
    grpojit.env["GRPOJIT_CUDA_LIB_DIR"] = str(tmp_path)
    assert "pip install nvidia-cuda-nvrtc," in finding(grpojit, "NVRTC")
    grpojit.env |= {"GRPOJIT_CUDA_LIB_DIR": folder_13, "FAKE_DRIVER_VERSION": "12040"}
    for part, wheel in [("NVRTC", "nvidia-cuda-nvrtc-cu12"), ("cuBLASLt", "nvidia-cublas-cu12")]:
        report = finding(grpojit, part)
        assert "is of CUDA 13, and the driver only of 12.4" in report
        assert f"pip install {wheel}," in report
    # It can still compile for other machines.
    grpojit("emit", "--op", "group_advantages", "--arch", "sm_90")


@pytest.mark.parametrize(
    ("cuda", "order"),
    [("12.8", ["cuda_nvrtc", "cublas", "cu13"]), ("13.0", ["cu13", "cuda_nvrtc", "cublas"])],
)
def test_the_wheels_of_pytorchs_own_cuda_come_first(tmp_path, cuda, order):
    for part in order:
        (tmp_path / "nvidia" / part / "lib").mkdir(parents=True)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"cuda: str = {cuda!r}")
    program = (
        "import os, _grpojit; _grpojit.offer_cuda_wheels(); _grpojit.offer_cuda_wheels();"
        "print(os.environ['GRPOJIT_CUDA_LIB_PATH'], end='')"
    )
    environment = {"PYTHONPATH": f"{tmp_path}:{ROOT}/lib/python", "GRPOJIT_CUDA_LIB_PATH": "/mine"}
    path = subprocess.check_output(
        [sys.executable, "-S", "-c", program], env=os.environ | environment, text=True
    )
    assert path.split(":") == ["/mine", *(f"{tmp_path}/nvidia/{part}/lib" for part in order)]
