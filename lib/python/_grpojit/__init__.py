"""The native files of grpojit. They are a package apart, so that the command needs no PyTorch."""

import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent


def cuda_wheel_directories() -> list[Path]:
    """Where NVIDIA's wheels, which PyTorch brings, keep NVRTC and cuBLASLt."""
    spec = importlib.util.find_spec("nvidia")
    roots = spec.submodule_search_locations if spec else None
    parts = ["cu13", "cuda_nvrtc", "cublas"]
    directories = [Path(root, part, "lib") for root in roots or [] for part in parts]
    return [directory for directory in directories if directory.is_dir()]


def main() -> None:
    """Becomes the `grpojit` command."""
    paths = [os.environ.get("LD_LIBRARY_PATH", ""), *map(str, cuda_wheel_directories())]
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}
    os.execve(ROOT / "bin/grpojit", ["grpojit", *sys.argv[1:]], environment)
