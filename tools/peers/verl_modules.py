"""Imports verl's kernel modules without its package's start-up, which needs Ray and much else."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any


def import_verl(name: str) -> Any:
    spec = importlib.util.find_spec("verl") if "verl" not in sys.modules else None
    if spec and spec.submodule_search_locations:
        for package, directory in [("verl", ""), ("verl.utils", "utils")]:
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [
                str(Path(spec.submodule_search_locations[0], directory))
            ]
        # Only a type annotation uses it.
        if importlib.util.find_spec("tensordict") is None:
            sys.modules["tensordict"] = types.ModuleType("tensordict")
            vars(sys.modules["tensordict"])["TensorDict"] = dict
    return importlib.import_module(f"verl.{name}")
