"""Importing this module lets verl's workers run on a CPU, for which verl has no platform."""

import functools
import os
import sys
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, _init_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.utils import distributed, fsdp_utils


class _Device:
    """`torch.cpu`, with zero for the memory figures and the calls that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name, lambda *_: 0)

    def get_device_name(self) -> str:
        return "CPU"

    def mem_get_info(self) -> tuple[int, int]:
        return 0, 0


class _Processor(PlatformCUDA):
    device_name = "cpu"

    @property
    def device_module(self) -> Any:
        return _Device()

    def current_device(self) -> str:
        return "cpu"

    def is_available(self) -> bool:
        return True

    def set_allocator_settings(self, settings: str) -> None:
        pass


set_platform(_Processor())
os.environ.update(VERL_ENGINE_DEVICE="cuda", GLOO_SOCKET_IFNAME="lo")
# If TRL is there, verl imports from it what only an older one has.
sys.modules["trl"] = None  # type: ignore[assignment]
# transformers would ask its hub for kernels, and fail on the ranks whose weights are not loaded.
os.environ.update(USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1")
# FSDP1 takes it that only a GPU can broadcast the first rank's weights.
_init_utils._check_module_states_for_sync_module_states = lambda _: None
# Only a GPU's driver can pin memory, as verl asks for the reference model.
fsdp_utils.CPUOffloadPolicy = lambda pin_memory: CPUOffloadPolicy(pin_memory=False)
# It would name the CPU twice among the backends.
distributed.initialize_global_process_group_ray = functools.partial(
    distributed.initialize_global_process_group_ray, backend="gloo"
)
