"""The `torch.library` operators: `torch.ops.grpojit.logprobs` and the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from grpojit import _autograd, _interfaces, _samples
from grpojit._arguments import sort_keywords
from grpojit._layout import Tensors
from grpojit._request import Request
from grpojit._settings import Settings
from grpojit._tracing import LIBRARY, MORE_NUMBERS, decode, encode, is_eager


class Operator:
    def __init__(
        self, interface: _interfaces.Interface, body: Callable[[Request], Sequence[torch.Tensor]]
    ) -> None:
        self.interface = interface
        self.body = body
        self._tensor_names = interface.required + interface.optional
        parameters = [f"Tensor {name}" for name in interface.required]
        parameters += [f"Tensor? {name}=None" for name in interface.optional]
        LIBRARY.define(
            f"{interface.name}({', '.join(parameters)}, *, str settings='', Scalar[]? numbers=None,"
            f" {MORE_NUMBERS}) -> Tensor[]"
        )
        # Tracing sees through it, to the calls of its forward and backward.
        LIBRARY.impl(interface.name, self._dispatched, "CompositeImplicitAutograd")

    def _dispatched(self, *tensors: Any, **settings: Any) -> list[torch.Tensor]:
        given = zip(self._tensor_names, tensors)
        inputs = {name: tensor for name, tensor in given if tensor is not None}
        plain = sort_keywords(self.interface, inputs, decode(**settings))
        return list(self.body(Request(inputs, plain, is_eager(inputs.values()))))

    def run(self, inputs: Tensors, settings: Settings) -> Sequence[torch.Tensor]:
        if is_eager(inputs.values()):
            return self.body(Request(inputs, settings, True))
        outputs: list[torch.Tensor] = getattr(torch.ops.grpojit, self.interface.name)(
            *[inputs.get(name) for name in self._tensor_names],
            **encode(settings),
        )
        return outputs


LOGPROBS = Operator(_interfaces.LOGPROBS, _autograd.token_stats)
LINEAR_LOGPROBS = Operator(_interfaces.LINEAR_LOGPROBS, _autograd.token_stats)
TOKEN_STATS = Operator(_interfaces.TOKEN_STATS, _autograd.token_stats)
LINEAR_TOKEN_STATS = Operator(_interfaces.LINEAR_TOKEN_STATS, _autograd.token_stats)
GRPO_LOSS = Operator(_interfaces.GRPO_LOSS, _autograd.loss)
LINEAR_GRPO_LOSS = Operator(_interfaces.LINEAR_GRPO_LOSS, _autograd.loss)
GROUP_ADVANTAGES = Operator(_interfaces.GROUP_ADVANTAGES, _autograd.group_advantages)
SAMPLE = Operator(_interfaces.SAMPLE, _samples.draw)
LINEAR_SAMPLE = Operator(_interfaces.LINEAR_SAMPLE, _samples.draw)
