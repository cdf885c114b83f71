"""The `torch.library` operators: `torch.ops.grpojit.logprobs` and the rest."""

from collections.abc import Callable
from typing import Any

import torch

from grpojit import _autograd
from grpojit._layout import Tensors
from grpojit._settings import Options
from grpojit._tracing import LIBRARY, decode, encode, is_eager

_ROLLOUT = (
    "mask cu_seqlens old_logprobs ref_logprobs importance_weights sampling_logprobs token_weights"
    " loss_scale num_items_in_batch num_sequences"
)


class Operator:
    def __init__(
        self,
        name: str,
        body: Callable[[_autograd.Request], tuple[torch.Tensor, ...]],
        required: str,
        optional: str,
    ) -> None:
        self.name = name
        self.tensor_names = (*required.split(), *optional.split())
        self._body = body
        parameters = [f"Tensor {each}" for each in required.split()]
        parameters += [f"Tensor? {each}=None" for each in optional.split()]
        LIBRARY.define(
            f"{name}({', '.join(parameters)}, *, str settings='', float[] numbers=[]) -> Tensor[]"
        )
        # Tracing sees through it, to the calls of its forward and backward.
        LIBRARY.impl(name, self._dispatched, "CompositeImplicitAutograd")

    def _dispatched(
        self, *tensors: Any, settings: str = "", numbers: Any = ()
    ) -> list[torch.Tensor]:
        given = zip(self.tensor_names, tensors, strict=False)
        inputs = {name: tensor for name, tensor in given if tensor is not None}
        return list(
            self._body(
                _autograd.Request(inputs, decode(settings, numbers), is_eager(inputs.values()))
            )
        )

    def __call__(self, inputs: Tensors, options: Options) -> tuple[torch.Tensor, ...]:
        if is_eager(inputs.values()):
            return self._body(_autograd.Request(inputs, options, True))
        settings, numbers = encode(options)
        operator = getattr(torch.ops.grpojit, self.name)
        return tuple(
            operator(
                *[inputs.get(name) for name in self.tensor_names],
                settings=settings,
                numbers=numbers,
            )
        )


LOGPROBS = Operator("logprobs", _autograd.logprobs, "logits token_ids", "mask cu_seqlens")
LINEAR_LOGPROBS = Operator(
    "linear_logprobs", _autograd.logprobs, "hidden weight token_ids", "bias mask cu_seqlens"
)
GRPO_LOSS = Operator("grpo_loss", _autograd.loss, "logits token_ids advantages", _ROLLOUT)
LINEAR_GRPO_LOSS = Operator(
    "linear_grpo_loss", _autograd.loss, "hidden weight token_ids advantages", f"bias {_ROLLOUT}"
)
GROUP_ADVANTAGES = Operator(
    "group_advantages", _autograd.group_advantages, "rewards", "group_offsets"
)
