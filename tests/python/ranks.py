"""Starts the ranks of test_distributed.py: RANKS DEVICE RENDEZVOUS_FILE."""

import copy
import datetime
import itertools
import sys

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from support import OPERATIONS, assert_near, make_batch, make_ids, mix, tolerance_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import grpojit
import grpojit.verl

rank, ranks, device = None, int(sys.argv[1]), sys.argv[2]


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Linear(32, 32)
        self.head = torch.nn.Linear(32, 203)

    def forward(self, batch, rows, **keywords):
        return grpojit.linear_grpo_loss(
            self.body(batch.hidden[rows].detach()),
            self.head.weight,
            batch.token_ids[rows],
            batch.advantages[rows],
            bias=self.head.bias,
            mask=batch.mask[rows],
            **keywords,
        )[0]


def check_data_parallel(wrap, loss_type):
    batch = make_batch(shape=(7, 10))
    alone = Policy()
    model = wrap(copy.deepcopy(alone))
    want = alone(batch, slice(None), loss_type=loss_type)
    want.backward()
    # The ranks have unequal numbers of sequences, and of tokens.
    loss = model(
        batch, slice(rank, None, ranks), loss_type=loss_type, data_parallel_group=dist.group.WORLD
    )
    loss.backward()
    mean = loss.detach() / ranks
    dist.all_reduce(mean)
    assert_near(mean, want)
    for got, wanted in zip(model.parameters(), alone.parameters(), strict=True):
        assert_near(
            got.grad.full_tensor() if hasattr(got.grad, "full_tensor") else got.grad, wanted.grad
        )


def check_counts(packed, **settings):
    """The mean of the ranks' losses is the whole batch's, also when some sequences are empty."""

    def loss_of(rows, **keywords):
        tensors = [each[rows] for each in (batch.logits, batch.token_ids, batch.mask)]
        if packed:
            keywords["cu_seqlens"] = 10 * torch.arange(len(tensors[0]) + 1)
            tensors = [each.flatten(0, 1) for each in tensors]
        *scored, mask = tensors
        advantages = batch.advantages[rows, None]
        return grpojit.grpo_loss(*scored, advantages, mask=mask, **settings, **keywords)[0]

    batch = make_batch(shape=(7, 10))
    batch.mask[:3] = False
    mean = loss_of(slice(rank, None, ranks), data_parallel_group=dist.group.WORLD).detach() / ranks
    dist.all_reduce(mean)
    assert_near(mean, loss_of(slice(None)))
    with pytest.raises(ValueError, match="num_sequences"):
        loss_of(slice(None), data_parallel_group=dist.group.WORLD, num_items_in_batch=99)


def check_vocabulary_parallel(operation, widths, compiled=False, **keywords):
    batch = make_batch(device)
    want, gradients = batch.expected(operation)
    axis = 0 if operation.startswith("linear") else -1

    def own_part(whole, filler):
        padding = [0, 0] * (axis == 0) + [0, sum(widths) - 203]
        return torch.nn.functional.pad(whole.detach(), padding, value=filler).split(widths, axis)[
            rank
        ]

    *replicated, whole = batch.leaves(operation)
    shard = own_part(whole, torch.nan).clone().requires_grad_()
    step = (
        torch.compile(batch.loss, fullgraph=True, backend="aot_eager") if compiled else batch.loss
    )
    loss = step(operation, *replicated, shard, process_group=dist.group.WORLD, **keywords)
    assert_near(loss, want, 2e-4)
    for _ in range(1 if compiled else 2):
        got = torch.autograd.grad(loss * 3, [*replicated, shard], retain_graph=not compiled)
        for gradient, wanted in zip(
            got, [*gradients[:-1], own_part(gradients[-1], 0)], strict=True
        ):
            assert_near(gradient, 3 * wanted, tolerance_of(shard.dtype))


def check_token_stats(operation, widths, with_support):
    """Each rank's answers are those of the whole vocabulary."""
    batch = make_batch(device)
    support_ids, score_ids = make_ids(batch)
    keywords = {"mask": batch.mask, "score_ids": score_ids, "outputs": grpojit.TokenStats._fields}
    keywords["temperature"] = torch.linspace(0.7, 1.3, 4, device=device)
    keywords["support_ids"] = support_ids if with_support else None
    *replicated, whole = batch.leaves(operation)
    shard = whole.split(widths, 0 if replicated else -1)[rank]
    function = getattr(grpojit, operation)
    got = function(*replicated, shard, batch.token_ids, process_group=dist.group.WORLD, **keywords)
    want = function(*replicated, whole, batch.token_ids, **keywords)
    for pair in zip(got, want, strict=True):
        assert_near(*pair)
    got, want = (torch.autograd.grad(mix(each), [*replicated, whole]) for each in (got, want))
    dist.all_reduce(summed := got[-1].float())
    for pair in zip([*got[:-1], summed], want, strict=True):
        assert_near(*pair, 2 * tolerance_of(whole.dtype))


def check_divergence(widths):
    batch = make_batch(device)
    teacher = batch.hidden.detach().flip(-1), batch.weight.detach()
    heads = [each.split(widths)[rank] for each in (batch.weight, teacher[1])]
    keywords = {"kind": "jsd", "mask": batch.mask}
    got, _ = grpojit.linear_divergence(
        batch.hidden, heads[0], teacher[0], heads[1], process_group=dist.group.WORLD, **keywords
    )
    want, _ = grpojit.linear_divergence(batch.hidden, batch.weight, *teacher, **keywords)
    assert_near(got, want)
    got, want = (torch.autograd.grad(each.sum(), batch.leaves("linear")) for each in (got, want))
    dist.all_reduce(summed := got[1].float())
    for pair in zip([got[0], summed], want, strict=True):
        assert_near(*pair, 2 * tolerance_of(batch.weight.dtype))


def check_verls_even_shards():
    batch = make_batch(device, vocab=204)
    shard = batch.weight.chunk(ranks)[rank]
    got, _ = grpojit.verl.linear_cross_entropy(
        batch.hidden, shard, batch.token_ids, 1.0, "sum", dist.group.WORLD
    )
    (term,) = torch.autograd.grad(got, batch.hidden)
    dist.all_reduce(term := term.float())
    wide = batch.hidden.double()
    want = batch.statistics(wide, batch.weight.double())[0].sum()
    assert_near(got, want)
    assert_near(term, torch.autograd.grad(want, wide)[0], tolerance_of(shard.dtype))


def check_all(own_rank):
    global rank
    rank = own_rank
    dist.init_process_group(
        "gloo", f"file://{sys.argv[3]}", datetime.timedelta(seconds=120), ranks, rank
    )
    if device == "cpu":
        for packed, counts_empty in itertools.product([False, True], [True, "false"]):
            check_counts(packed, loss_type="grpo", count_empty_sequences=counts_empty)
        for loss_type in ["dapo", "grpo"]:
            check_data_parallel(torch.nn.parallel.DistributedDataParallel, loss_type)
            if torch.__version__ < "2.7":
                print("SKIPPED: FSDP2, which runs on the CPU from PyTorch 2.7")
                continue
            check_data_parallel(
                lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (ranks,))), loss_type
            )
    for operation in OPERATIONS:
        check_vocabulary_parallel(operation, [150, 53] if ranks == 2 else [100, 3, 100])
        check_vocabulary_parallel(operation, [128] * ranks, vocab_size=203)
    check_vocabulary_parallel(
        "linear_logprobs", [128] * ranks, compiled=True, vocab_size=203, vocab_offset=128 * rank
    )
    for operation in ["token_stats", "linear_token_stats"]:
        for with_support in [False, True]:
            check_token_stats(operation, [150, 53] if ranks == 2 else [100, 3, 100], with_support)
    check_divergence([150, 53] if ranks == 2 else [100, 3, 100])
    check_verls_even_shards()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which take longer than the checks. CUDA cannot be forked.
    method = "spawn" if torch.cuda.is_available() else "fork"
    torch.multiprocessing.start_processes(check_all, nprocs=ranks, start_method=method)
