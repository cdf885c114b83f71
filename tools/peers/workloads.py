"""The benchmark's batches, on a peaked policy, and their answers in float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

EPSILON = 0.2
_CHECKED_TOKENS = 1024


@dataclass(frozen=True)
class Workload:
    hidden: Tensor
    weight: Tensor
    token_ids: Tensor
    mask: Tensor
    advantages: Tensor  # [B, 1] or [B, T].
    old_logprobs: Tensor

    def loss_of(self, logprobs: Tensor) -> Tensor:
        """DAPO, for the peers that give only log-probs."""
        ratio, advantages = (logprobs.view_as(self.mask) - self.old_logprobs).exp(), self.advantages
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantages)
        return -(gain * self.mask).sum() / self.mask.sum()

    def head(self) -> "Workload":
        """Its first tokens, few enough for float64."""
        hidden, ids, mask, old = (
            each[:1, :_CHECKED_TOKENS].detach()
            for each in (self.hidden, self.token_ids, self.mask, self.old_logprobs)
        )
        return Workload(hidden.requires_grad_(), self.weight, ids, mask, self.advantages[:1], old)

    def live_rows(self) -> "Workload":
        """Only the unmasked tokens, packed into one sequence with an advantage for each."""
        hidden, ids, mask, old, advantages = (
            each.detach()[self.mask][None]
            for each in (
                self.hidden,
                self.token_ids,
                self.mask,
                self.old_logprobs,
                self.advantages.expand_as(self.mask),
            )
        )
        return Workload(hidden.requires_grad_(), self.weight, ids, mask, advantages, old)


def make_workload(tokens: int, width: int, vocab: int, *, rollout: bool = False) -> Workload:
    torch.manual_seed(0)
    positions = min(tokens, 1024)
    with torch.device("cuda"):
        weight = (torch.randn(vocab, width) / width**0.5).bfloat16()
        peaks = weight[torch.randint(vocab, (tokens,))] * torch.empty(tokens, 1).uniform_(12, 26)
        hidden = (2 * torch.randn(tokens, width) + peaks).bfloat16()
        ids, old = [], []
        for part in hidden.split(2048):
            every = torch.mm(part, weight.T, out_dtype=torch.float32).log_softmax(-1)
            ids.append(
                (every - torch.empty_like(every).exponential_().log()).argmax(-1, keepdim=True)
            )
            old.append(every.gather(-1, ids[-1]) + 0.02 * torch.randn(len(part), 1))
        shape = (tokens // positions, positions)
        mask = torch.ones(shape, dtype=torch.bool)
        advantages = torch.randn(shape[0], 1)
        if rollout:
            # 40% are masked. The last three sequences hold 40% of the rest, with no advantage.
            lengths = torch.tensor([0.576] * 5 + [0.64] * 3) * positions
            mask = torch.arange(positions) < lengths[:, None]
            advantages[5:] = 0
    return Workload(
        hidden.view(*shape, width).requires_grad_(),
        weight.requires_grad_(),
        torch.cat(ids).view(shape),
        mask,
        advantages,
        torch.cat(old).view(shape),
    )


@torch.no_grad()
def answers(workload: Workload) -> tuple[Tensor, Tensor]:
    """The log-probs and the hidden gradient of its first tokens, in float64."""
    head = workload.head()
    hidden, weight = head.hidden[0].double(), workload.weight.double()
    every = (hidden @ weight.T).log_softmax(-1)
    ids = head.token_ids[0]
    logprobs = every.gather(-1, ids[:, None]).view(1, -1)
    with torch.enable_grad():
        (slopes,) = torch.autograd.grad(head.loss_of(logprobs.requires_grad_()), logprobs)
    gradient = slopes.T * (weight[ids] - every.exp_() @ weight)
    return logprobs[0].detach(), gradient * head.mask.sum() / workload.mask.sum()
