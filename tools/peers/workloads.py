"""The benchmark's batches: a made-up peaked policy, or a real model's rollout."""

import dataclasses
from pathlib import Path

import torch
from torch import Tensor

from grpojit.tolerance.rollout import Rollout

DEVICE = "cuda"
EPSILON = 0.2
# As published for top-p 0.95: nearly half of the supports are one id, and the mean is 8.
_SUPPORT_WIDTH, _SHARE_ALONE, _MEAN_MORE_IDS = 128, 0.47, 13
_ROWS_AT_ONCE = 2048


@dataclasses.dataclass(frozen=True)
class Workload:
    """A loss and its gradients. A weight in fp32 is used under autocast."""

    hidden: Tensor
    weight: Tensor
    token_ids: Tensor
    mask: Tensor
    advantages: Tensor  # [B, 1] or [B, T].
    old_logprobs: Tensor
    support_ids: Tensor | None = None
    # Whether each sequence is a call of its own, and the weight gradients are summed.
    in_micro_batches: bool = False
    # How many multiprocessors a kernel on another stream holds meanwhile.
    held: int = 0

    def loss_of(self, logprobs: Tensor) -> Tensor:
        """DAPO, for the peers that give only log-probs."""
        ratio, advantages = (logprobs.view_as(self.mask) - self.old_logprobs).exp(), self.advantages
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantages)
        return -(gain * self.mask).sum() / self.mask.sum()

    def sequences(self, start: int, stop: int) -> "Workload":
        hidden, ids, mask, advantages, old = (
            each[start:stop].detach()
            for each in (self.hidden, self.token_ids, self.mask, self.advantages, self.old_logprobs)
        )
        supports = None if self.support_ids is None else self.support_ids[start:stop]
        return Workload(hidden.requires_grad_(), self.weight, ids, mask, advantages, old, supports)

    def calls(self) -> list["Workload"]:
        if not self.in_micro_batches:
            return [self]
        return [self.sequences(index, index + 1) for index in range(len(self.mask))]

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

    def frozen(self) -> "Workload":
        return dataclasses.replace(self, weight=self.weight.detach())

    def micro_batches(self, dtype: torch.dtype) -> "Workload":
        weight = self.weight.detach().to(dtype).requires_grad_()
        return dataclasses.replace(self, weight=weight, in_micro_batches=True)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """One step of sampling: a token and its log-prob for each of the [N, H] rows."""

    hidden: Tensor
    weight: Tensor
    top_p: float


def support_logprobs(logits: Tensor, token_ids: Tensor, support_ids: Tensor) -> Tensor:
    """Normalised over each row's support, which holds its token once and is padded with -1."""
    inside = logits.gather(-1, support_ids.clamp(min=0))
    inside = inside.to(torch.promote_types(inside.dtype, torch.float32))
    chosen = inside.where(support_ids == token_ids[..., None], 0).sum(-1)
    return chosen - inside.masked_fill(support_ids < 0, -torch.inf).logsumexp(-1)


def _logits_of(hidden: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(hidden.detach(), weight.detach().T, out_dtype=torch.float32)


def _old_logprobs(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, support_ids: Tensor | None = None
) -> Tensor:
    """The true ones, with a little noise."""
    parts = []
    for start in range(0, token_ids.numel(), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        logits, ids = _logits_of(hidden.flatten(0, 1)[rows], weight), token_ids.flatten()[rows]
        if support_ids is None:
            parts.append(logits.log_softmax(-1).gather(-1, ids[:, None])[:, 0])
        else:
            parts.append(support_logprobs(logits, ids, support_ids.flatten(0, 1)[rows]))
    true = torch.cat(parts).view_as(token_ids)
    return true + 0.02 * torch.randn_like(true)


def make_workload(tokens: int, width: int, vocab: int, *, rollout: bool = False) -> Workload:
    torch.manual_seed(0)
    positions = min(tokens, 1024)
    shape = (tokens // positions, positions)
    with torch.device(DEVICE):
        weight = (torch.randn(vocab, width) / width**0.5).bfloat16()
        peaks = weight[torch.randint(vocab, (tokens,))] * torch.empty(tokens, 1).uniform_(12, 26)
        hidden = (2 * torch.randn(tokens, width) + peaks).bfloat16()
        parts = hidden.split(_ROWS_AT_ONCE)
        ids = torch.cat([_logits_of(part, weight).softmax(-1).multinomial(1) for part in parts])
        mask = torch.ones(shape, dtype=torch.bool)
        advantages = torch.randn(shape[0], 1)
        if rollout:
            # 40% are masked. The last three sequences hold 40% of the rest, with no advantage.
            lengths = torch.tensor([0.576] * 5 + [0.64] * 3) * positions
            mask = torch.arange(positions) < lengths[:, None]
            advantages[5:] = 0
    head = hidden.view(*shape, width).requires_grad_(), weight.requires_grad_(), ids.view(shape)
    return Workload(*head, mask, advantages, _old_logprobs(*head))


def real_workload(path: Path) -> Workload:
    torch.manual_seed(0)
    real = Rollout.load(path, DEVICE)
    head = real.hidden.requires_grad_(), real.weight.requires_grad_(), real.token_ids
    return Workload(*head, real.mask != 0, real.advantages[:, None], _old_logprobs(*head))


def replay_supports(token_ids: Tensor, others: Tensor) -> Tensor:
    """Each token's own id and, for some, the first few `others`. Padded with -1."""
    own = token_ids[..., None]
    sizes = 2 + torch.empty_like(own, dtype=torch.float32).exponential_(1 / _MEAN_MORE_IDS).long()
    sizes[torch.rand_like(own, dtype=torch.float32) < _SHARE_ALONE] = 1
    ids = torch.cat([own, others[..., : _SUPPORT_WIDTH - 1]], -1)
    return ids.masked_fill(torch.arange(_SUPPORT_WIDTH, device=own.device) >= sizes, -1)


def with_supports(w: Workload, size: int | None = None) -> Workload:
    """Of the most probable ids: `size` for every token, or else as many as a sampler leaves."""
    others = torch.stack(
        [
            _logits_of(hidden, w.weight)
            .scatter_(1, ids[:, None], -torch.inf)
            .topk((size or _SUPPORT_WIDTH) - 1)
            .indices
            for hidden, ids in zip(w.hidden, w.token_ids, strict=True)
        ]
    )
    if size is None:
        supports = replay_supports(w.token_ids, others)
    else:
        supports = torch.cat([w.token_ids[..., None], others], -1)
    old = _old_logprobs(w.hidden, w.weight, w.token_ids, supports)
    return dataclasses.replace(w, old_logprobs=old, support_ids=supports)
