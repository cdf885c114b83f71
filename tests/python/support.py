"""A small batch, and its answers from plain PyTorch in float64."""

from dataclasses import dataclass

import pytest
import torch

import grpojit

# The tensors are tiny, and pytest's other workers want the other cores.
torch.set_num_threads(1)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
OPERATIONS = ["logprobs", "linear_logprobs", "grpo_loss", "linear_grpo_loss"]
each_operation = pytest.mark.parametrize("operation", OPERATIONS)


def assert_near(got, want, tolerance=1e-4):
    assert got.shape == want.shape
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    assert (got - want).norm() <= tolerance * want.norm() + 1e-7


def tolerance_of(dtype):
    return 1e-4 if dtype == torch.float32 else 5e-3


@dataclass
class Batch:
    hidden: torch.Tensor
    weight: torch.Tensor
    logits: torch.Tensor
    token_ids: torch.Tensor
    mask: torch.Tensor
    advantages: torch.Tensor
    old_logprobs: torch.Tensor

    def leaves(self, operation):
        return [self.hidden, self.weight] if operation.startswith("linear") else [self.logits]

    def loss(self, operation, *leaves, **keywords):
        """A scalar through one operation: the DAPO loss, less a bonus for entropy."""
        leaves = leaves or self.leaves(operation)
        function = getattr(grpojit, operation)
        if operation.endswith("logprobs"):
            return self.formula(*function(*leaves, self.token_ids, mask=self.mask, **keywords))
        keywords.update(mask=self.mask, old_logprobs=self.old_logprobs, entropy_coef=0.01)
        return function(*leaves, self.token_ids, self.advantages, **keywords)[0]

    def formula(self, logprobs, entropy):
        ratio, advantages = (logprobs - self.old_logprobs).exp(), self.advantages[:, None]
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return -((gain + 0.01 * entropy) * self.mask).sum() / self.mask.sum()

    def statistics(self, *leaves):
        logits = leaves[0] if len(leaves) == 1 else leaves[0] @ leaves[1].T
        every = logits.log_softmax(-1)
        return every.gather(-1, self.token_ids[..., None])[..., 0], -(every.exp() * every).sum(-1)

    def expected(self, operation, *leaves):
        """The loss and its gradients."""
        wide = [
            leaf.detach().double().requires_grad_() for leaf in leaves or self.leaves(operation)
        ]
        loss = self.formula(*self.statistics(*wide))
        return loss, torch.autograd.grad(loss, wide)

    def check(self, operation, loss, factor=1.0, **options):
        leaves = self.leaves(operation)
        want, gradients = self.expected(operation)
        assert_near(loss, want, 2e-4)
        got = torch.autograd.grad(loss * factor, leaves, **options)
        for leaf, gradient, wanted in zip(leaves, got, gradients, strict=True):
            assert gradient.dtype == leaf.dtype
            assert_near(gradient, wanted * factor, tolerance_of(leaf.dtype))
        return got


def make_batch(device="cpu", dtype=None, shape=(4, 24), width=32, vocab=203, seed=0):
    """On a GPU the default dtype is bf16, which takes the fused route."""
    dtype = dtype or (torch.bfloat16 if device == "cuda" else torch.float32)
    random = torch.Generator().manual_seed(seed)
    hidden = (2 * torch.randn(*shape, width, generator=random)).to(dtype)
    weight = (torch.randn(vocab, width, generator=random) / width**0.5).to(dtype)
    logits = hidden.float() @ weight.float().T
    token_ids = torch.multinomial(logits.softmax(-1).flatten(0, 1), 1, generator=random).view(shape)
    # Far enough from the clip bounds that no rounding decides a gradient.
    drift = torch.tensor([-0.5, -0.05, 0.05, 0.5])[torch.randint(4, shape, generator=random)]
    return Batch(
        *(
            tensor.to(device, dtype, copy=True).requires_grad_()
            for tensor in (hidden, weight, logits)
        ),
        token_ids.to(device),
        (torch.rand(shape, generator=random) < 0.8).to(device),
        torch.randn(shape[0], generator=random).to(device),
        (logits.log_softmax(-1).gather(-1, token_ids[..., None])[..., 0] + drift).to(device),
    )


def make_ids(batch, width=12, scored=3, seed=0):
    """Supports in any order, with padding, repeats and an empty row, and score ids from them."""
    random = torch.Generator().manual_seed(seed)
    shape = (*batch.token_ids.shape, width)
    support_ids = torch.randint(len(batch.weight), shape, generator=random)
    support_ids[..., 1] = batch.token_ids.cpu()
    support_ids[..., -1] = support_ids[..., 0]
    support_ids[torch.rand(shape, generator=random) < 0.4] = -1
    support_ids.view(-1, width)[1] = -1
    support_ids = support_ids.to(batch.token_ids.device)
    return support_ids, support_ids[..., :scored].contiguous()


def mix(stats):
    """A scalar in which each element of each differentiable output has its own weight."""
    total = 0
    for step, output in [(1, stats[0]), (2, stats[1]), (3, stats[5])]:
        if output is not None:
            weights = (torch.arange(output.numel(), device=output.device) * step).cos()
            total = total + (output * weights.view_as(output)).sum()
    return total
