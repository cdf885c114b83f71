"""A batch on which a gradient tolerance saves work."""

import dataclasses

import torch
from support import make_batch

TOLERANCE = 1e-2
VOCAB = 4096


def rank_logits():
    """A policy that follows Zipf's law, steeply, over ids in no order."""
    return -4 * torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0)).log1p()


def peaked_batch(device="cpu", positions=160):
    batch = make_batch(device, shape=(4, positions), vocab=VOCAB)
    with torch.no_grad():
        batch.hidden[..., 0], batch.weight[:, 0] = 64, rank_logits() / 64
        every = (batch.hidden.float() @ batch.weight.float().T).log_softmax(-1)
    torch.manual_seed(0)
    ids = every.exp().flatten(0, 1).multinomial(1).view_as(batch.token_ids)
    old_logprobs = every.gather(-1, ids[..., None])[..., 0]
    return dataclasses.replace(batch, token_ids=ids, old_logprobs=old_logprobs)


def unwritten(device="cpu"):
    return torch.full((2,), torch.nan, device=device)
