"""PyTorch's own FlashAttention-2 behind the flash_attn package's functions, and SDPA on a CPU."""

import itertools
from typing import Any

import torch
from transformers import modeling_flash_attention_utils as flash_utils


def flash_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Any:
    if q.device.type != "cpu":
        sequences = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
        attend = torch.ops.aten._flash_attention_forward
        return attend(q, k, v, *sequences, 0.0, causal, False, scale=softmax_scale)[0]
    outputs = []
    bounds = (itertools.pairwise(each.tolist()) for each in (cu_seqlens_q, cu_seqlens_k))
    for queries, keys in zip(*bounds, strict=True):
        parts = q[slice(*queries)], k[slice(*keys)], v[slice(*keys)]
        rows, columns = len(parts[0]), len(parts[1])
        # FlashAttention's causal mask ends in the bottom right corner.
        mask = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows) if causal else None
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                *(each[None].transpose(1, 2) for each in parts),
                attn_mask=mask,
                scale=softmax_scale,
                enable_gqa=True,
            )
        )
    return torch.cat(outputs, 2)[0].transpose(0, 1).contiguous()


def flash(q: Any, k: Any, v: Any, **options: Any) -> Any:
    batch, length = q.shape[:2]
    bounds = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return flash_varlen(*packed, bounds, bounds, length, length, **options).view(q.shape)


def use_flash(model: Any) -> None:
    functions = flash, flash_varlen, None, flash_utils._pad_input, flash_utils._unpad_input
    flash_utils._lazy_imports = lambda *_, **__: functions
    model.config._attn_implementation_internal = "flash_attention_2"
