"""The cache of a call that asked for none, but whose config would have made one."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_FIELDS = frozenset(vars(DynamicCache()))


class DeferredCache(DynamicCache):
    """Training never reads it. If a decoding loop does, it runs the call as it was, and becomes
    that call's cache."""

    def __init__(self, backbone: Callable[..., Any], call: dict[str, Any], field: str) -> None:
        kind = call["input_ids"].device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # A loop may write its next tokens over these.
        call = {name: v.clone() if isinstance(v, Tensor) else v for name, v in call.items()}
        self._deferred = backbone, call, field, autocast, torch.is_grad_enabled()

    @torch.compiler.disable
    def fill(self) -> None:
        backbone, call, field, autocast, grad = self._deferred
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(torch.autocast(*autocast, cache_enabled=False))
            cache = backbone(**call | {"use_cache": True, "return_dict": True})[field]
        self.__dict__, self.__class__ = vars(cache), type(cache)

    def __getattr__(self, name: str) -> Any:
        # Wrappers search every output for `to`, `dtype` and the like.
        if name not in _FIELDS:
            raise AttributeError(name)
        self.fill()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.fill()
        return self.__reduce_ex__(protocol)
