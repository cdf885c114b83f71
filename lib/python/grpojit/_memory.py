"""Makes sure that the library can read a tensor where it lies."""

import torch

from grpojit._layout import Tensors

# A tensor whose storage was freed has a null base, so its address is its offset: below this.
FREED_ADDRESSES = 1 << 40

_BY_ROWS = ("logits", "hidden", "weight", "bias")


def require_storage(name: str, tensor: torch.Tensor) -> None:
    """PyTorch's own copies and casts crash without one, so this comes before those too."""
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"{name} has shape {list(tensor.shape)}, but its storage was freed. FSDP does that to a"
            " parameter outside the forward and backward of its module."
        )


def make_rows_dense(inputs: Tensors) -> None:
    """Copies the tensors whose V or H axis is not contiguous. Any other strides need no copy."""
    for name in _BY_ROWS:
        tensor = inputs.get(name)
        if tensor is None or tensor.is_contiguous():
            continue
        if tensor.stride(-1) != 1 or (name == "weight" and tensor.stride(0) < tensor.shape[-1]):
            require_storage(name, tensor)
            inputs[name] = tensor.contiguous()
