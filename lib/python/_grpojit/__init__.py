"""The native files of grpojit. They are a package apart, so that the command needs no PyTorch."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

from _grpojit import hub

ROOT = Path(__file__).parent


def _package_folders(name: str) -> list[str]:
    spec = importlib.util.find_spec(name)
    return list(spec.submodule_search_locations or []) if spec else []


def _torch_is_of_cuda_12() -> bool:
    files = [Path(folder, "version.py") for folder in _package_folders("torch")]
    versions = [runpy.run_path(str(file)).get("cuda") for file in files if file.is_file()]
    return any(str(version).startswith("12.") for version in versions)


def cuda_wheel_directories() -> list[Path]:
    """Where NVIDIA's wheels keep NVRTC and cuBLASLt, with those of PyTorch's own CUDA first."""
    of_12, of_13 = ["cuda_nvrtc", "cublas"], ["cu13"]
    parts = of_12 + of_13 if _torch_is_of_cuda_12() else of_13 + of_12
    directories = [Path(root, part, "lib") for part in parts for root in _package_folders("nvidia")]
    return [directory for directory in directories if directory.is_dir()]


def offer_cuda_wheels() -> None:
    """Has the library search the wheels first, so that the command and Python take one copy."""
    given = os.environ.get("GRPOJIT_CUDA_LIB_PATH", "").split(":")
    folders = dict.fromkeys([*given, *map(str, cuda_wheel_directories())])
    os.environ["GRPOJIT_CUDA_LIB_PATH"] = ":".join(filter(None, folders))


def main() -> None:
    """Becomes the `grpojit` command."""
    offer_cuda_wheels()
    try:
        arguments = hub.with_local_models(sys.argv[1:])
    except ValueError as error:
        print(f"grpojit: {error}", file=sys.stderr)
        sys.exit(2)
    os.execv(ROOT / "bin/grpojit", ["grpojit", *arguments])
