"""Each way from hidden states to a sampled token and its log-prob, timed in a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from answers import Outcome
from contenders import Work
from torch import Tensor
from workloads import Decoding

import grpojit


def in_a_graph(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outcome = work()

    # It holds `work`, and so the inputs that the graph reads.
    def replay(_work: Work = work) -> Outcome:
        graph.replay()
        return outcome

    return replay


def bare_gemm(d: Decoding) -> Work:
    """The floor: cuBLAS's logits alone."""

    def work() -> Outcome:
        d.hidden @ d.weight.T
        return Outcome()

    return in_a_graph(work)


def grpojit_sample(d: Decoding) -> Work:
    seeds = torch.arange(len(d.hidden), device=d.hidden.device)

    def work() -> Outcome:
        drawn = grpojit.linear_sample(d.hidden, d.weight, seeds, top_p=d.top_p)
        return Outcome(drawn.logprobs, token_ids=drawn.token_ids)

    return in_a_graph(work)


def _draw(logits: Tensor) -> tuple[Tensor, Tensor]:
    """By the Gumbel trick, as vLLM does, since `multinomial` waits for the device."""
    every = logits.log_softmax(-1)
    ids = (every - torch.empty_like(every).exponential_().log()).argmax(-1, keepdim=True)
    return every.gather(-1, ids), ids


def sample_plainly(logits: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    if top_p == 1:
        return _draw(logits.float())
    ordered, order = logits.sort(descending=True)
    shares = ordered.float().softmax(-1)
    logprobs, places = _draw(ordered.float().where(shares.cumsum(-1) - shares < top_p, -torch.inf))
    return logprobs, order.gather(-1, places)


def _plain(hidden: Tensor, weight: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    return sample_plainly(hidden @ weight.T, top_p)


@functools.cache
def _compiled() -> Any:
    # Each batch size gets a graph of its own, as it does in a server.
    return torch.compile(_plain, dynamic=False)


def _in_pytorch(sample: Callable[..., tuple[Tensor, Tensor]], d: Decoding) -> Work:
    def work() -> Outcome:
        logprobs, ids = sample(d.hidden, d.weight, d.top_p)
        return Outcome(logprobs, token_ids=ids)

    return in_a_graph(work)


DECODERS: dict[str, Callable[[Decoding], Work]] = {
    "grpojit sample": grpojit_sample,
    "eager sampling": functools.partial(_in_pytorch, _plain),
    "compiled sampling": lambda d: _in_pytorch(_compiled(), d),
}
