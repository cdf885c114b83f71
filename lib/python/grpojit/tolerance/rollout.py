"""The inputs of a model's head on its own samples, and the file that holds them."""

import dataclasses
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

# The axes and the dtype of each tensor.
_FORMAT = {
    "hidden": ("BTH", torch.bfloat16),
    "weight": ("VH", torch.bfloat16),
    "token_ids": ("BT", torch.int64),
    "mask": ("BT", torch.uint8),
    "advantages": ("B", torch.float32),
}


@dataclasses.dataclass(frozen=True)
class Rollout:
    hidden: Tensor
    weight: Tensor
    token_ids: Tensor
    mask: Tensor
    advantages: Tensor

    def __post_init__(self) -> None:
        sizes: dict[str, int] = {}
        for name, (axes, dtype) in _FORMAT.items():
            tensor = getattr(self, name)
            shape = [sizes.setdefault(axis, size) for axis, size in zip(axes, tensor.shape)]
            if tensor.dtype != dtype or tensor.ndim != len(axes) or shape != list(tensor.shape):
                wanted = ", ".join(str(sizes.get(axis, axis)) for axis in axes)
                raise ValueError(
                    f"{name} must be {dtype} of shape [{wanted}], "
                    f"not {tensor.dtype} of shape {list(tensor.shape)}"
                )
        live = self.mask != 0
        if not (live & (self.advantages != 0)[:, None]).any():
            raise ValueError("no live token has an advantage, so there is no gradient to compare")
        ids = self.token_ids[live]
        if ids.min() < 0 or ids.max() >= len(self.weight):
            raise ValueError(f"token_ids has a live id outside [0, {len(self.weight)})")
        read = {"hidden": self.hidden[live], "weight": self.weight, "advantages": self.advantages}
        for name, tensor in read.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name} holds a NaN or an infinity")

    @classmethod
    def load(cls, path: Path | str, device: torch.device | str = "cpu") -> "Rollout":
        try:
            with safe_open(path, "pt") as file:
                return cls(**{name: file.get_tensor(name).to(device) for name in _FORMAT})
        except (OSError, SafetensorError, ValueError) as error:
            raise ValueError(f"cannot read the rollout {path}: {error}") from error

    def save(self, path: Path | str) -> None:
        try:
            save_file({name: getattr(self, name).contiguous() for name in _FORMAT}, path)
        except SafetensorError as error:
            raise ValueError(f"cannot write {path}: {error}") from error

    def widened(self, hidden_size: int) -> "Rollout":
        """The same logits, but for rounding, from a wider head: a stand-in for a larger model."""
        own = self.weight.shape[1]
        if hidden_size < own:
            raise ValueError(f"the hidden size cannot shrink from {own} to {hidden_size}")
        if hidden_size == own:
            return self
        # A matrix with orthonormal columns keeps every dot product.
        basis = torch.linalg.qr(torch.randn(hidden_size, own)).Q.T.to(self.weight.device)
        hidden, weight = ((each.float() @ basis).bfloat16() for each in (self.hidden, self.weight))
        return dataclasses.replace(self, hidden=hidden, weight=weight)
