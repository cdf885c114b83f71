"""Which devices the trainers' plug-ins take over. On any other they leave the trainer's code."""

import torch


def unserved_name(device_type: str) -> str | None:
    """What to call a type of device that has no kernels here, and None for one that has."""
    # A ROCm build of PyTorch calls its GPUs "cuda".
    if torch.version.hip is not None:
        return "ROCm"
    return None if device_type in ("cpu", "cuda") else device_type
