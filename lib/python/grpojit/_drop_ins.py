"""What the drop-ins for other libraries share."""

import os
from collections.abc import Callable
from typing import Any

import torch


def unserved_name(device_type: str) -> str | None:
    """What to call a type of device that has no kernels here, and None for one that has."""
    # A ROCm build of PyTorch calls its GPUs "cuda".
    if torch.version.hip is not None:
        return "ROCm"
    return None if device_type in ("cpu", "cuda") else device_type


def drop_in_autotune() -> str:
    """A trainer's step should not stall for a tuning, unless GRPOJIT_AUTOTUNE asks for that."""
    return "default" if os.environ.get("GRPOJIT_AUTOTUNE") else "background"


def with_head_like_hidden(
    operation: Callable[..., Any], hidden: Any, weight: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Outside autocast, TRL and Liger cast the head to the dtype of the hidden states."""
    kind = hidden.device.type
    if weight is None or hidden.dtype == weight.dtype or torch.is_autocast_enabled(kind):
        return operation(hidden, weight, *arguments, **keywords)
    if hidden.dtype == torch.float32:
        return operation(hidden, weight.float(), *arguments, **keywords)
    # Unlike a cast of ours, autocast leaves an fp32 head's gradient unrounded.
    with torch.autocast(kind, hidden.dtype):
        return operation(hidden, weight, *arguments, **keywords)


def with_heads_like_hidden(
    operation: Callable[..., Any],
    hidden: Any,
    weight: Any,
    teacher_hidden: Any,
    teacher_weight: Any,
    **keywords: Any,
) -> Any:
    """The same for a student and its teacher."""
    if not torch.is_autocast_enabled(hidden.device.type):
        teacher_weight = teacher_weight.to(teacher_hidden.dtype)
    return with_head_like_hidden(
        operation, hidden, weight, teacher_hidden, teacher_weight, **keywords
    )


def divergence_of_beta(beta: float) -> dict[str, Any]:
    """For TRL and Liger, the two ends of the JSD's range stand for the two KLs."""
    if beta in (0, 1):
        return {"kind": "reverse_kl" if beta else "forward_kl"}
    return {"kind": "jsd", "jsd_beta": beta}


def whole(parameter: Any) -> Any:
    """Of a head that is read while FSDP2 has it sharded. Its gradient is the mean of the ranks'."""
    mesh = getattr(parameter, "device_mesh", None)
    if mesh is None:
        return parameter
    if mesh.mesh_dim_names == ("tp",):
        return parameter.full_tensor()
    mean = torch.distributed.tensor.Partial("avg")
    return parameter.full_tensor(grad_placements=[mean] * mesh.ndim)
