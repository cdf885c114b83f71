"""scikit-build-core, and NVIDIA's header wheels on a machine that has no CUDA toolkit."""

import os
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    requirements: list[str] = build.get_requires_for_build_wheel(config_settings)
    include = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if all((include / name).is_file() for name in ("nvrtc.h", "cublasLt.h", "nvtx3/nvToolsExt.h")):
        return requirements
    return requirements + Path(__file__).with_name("cuda-wheels.txt").read_text().split()
