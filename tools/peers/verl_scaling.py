"""Computes what an update would cost on many ranks, with verl's partitioners and grpojit's.

Nothing is timed. A pass costs its tokens and their attention, by the formula that verl balances by,
and a quarter of that with no backward. A round lasts as long as its longest pass.
"""

import argparse
import dataclasses
import itertools
import random
from typing import Any

import numpy as np
import torch
from step_workloads import GROUP_SIZE, WORKLOADS, Workload
from tensordict import TensorDict
from verl.utils import seqlen_balancing as balancing
from verl_engines import nested

from grpojit import prefix_tree
from grpojit.verl._rounds import Dealer, Rounds, Rows, block_for, sketch

# verl's defaults for ppo_mini_batch_size and ppo_max_token_len_per_gpu.
GROUPS, MAX_TOKENS = 256, 16384
# Under gradient checkpointing.
FORWARD_SHARE = 0.25


def stock_rounds(sequences: list[Any], ranks: int) -> Rounds:
    workloads = balancing.calculate_workload(torch.tensor([len(ids) for ids in sequences]))
    owned = balancing.get_seqlen_balanced_partitions(workloads.tolist(), ranks, equal_size=True)
    batches = [
        TensorDict({"input_ids": nested([sequences[i] for i in rows])}, len(rows)) for rows in owned
    ]
    cuts: list[list[Rows]] = []
    # The ranks would agree on the count through collectives.
    while len(set(map(len, cuts))) != 1:
        count = max(map(len, cuts), default=None)
        cuts = [
            balancing.rearrange_micro_batches(batch, MAX_TOKENS, min_num_micro_batch=count)[1]
            for batch in batches
        ]
    pieces = [
        [[rows[i] for i in piece] for piece in cut] for rows, cut in zip(owned, cuts, strict=True)
    ]
    return [list(each) for each in zip(*pieces, strict=True)]


def line_of(sequences: list[Any], learns: list[bool], ranks: int) -> str:
    def tree_size(rows: Rows) -> int:
        bounds = torch.tensor([0, *itertools.accumulate(len(sequences[row]) for row in rows)])
        ids = torch.from_numpy(np.concatenate([sequences[row] for row in rows]))
        return len(prefix_tree(ids, cu_seqlens=bounds).tokens)

    everyone, stock = list(range(len(sequences))), stock_rounds(sequences, ranks)
    block = block_for(max(map(len, sequences)))
    limits = ranks, MAX_TOKENS, len(sequences)
    dealer = Dealer([sketch(ids, block) for ids in sequences], block, *limits)
    trained = dealer.deal([row for row in everyone if learns[row]], stock)
    scored = dealer.deal([row for row in everyone if not learns[row]], stock)

    cost = Dealer(sequences, 1, *limits).cost
    stocks = np.array([[sum(cost([row]) for row in rows) for rows in each] for each in stock])
    ours = np.array([[cost(rows) for rows in each] for each in trained + scored])
    ours[len(trained) :] *= FORWARD_SHARE
    tokens = sum(map(len, sequences))
    computed = sum(tree_size(rows) for each in trained + scored for rows in each if rows)
    kept = (tokens - computed) / (tokens - tree_size(everyone))
    imbalances = [costs.max(1).sum() / costs.mean(1).sum() for costs in (stocks, ours)]
    figures = *imbalances, computed / tokens, kept, ours.max(1).sum() / stocks.max(1).sum()
    return "".join(f"{figure:10.2f}" for figure in figures)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--groups", type=int, default=GROUPS, help="in the batch")
    parser.add_argument(
        "--mini-batches", type=int, default=1, help="take one of so many, drawn at random"
    )
    given = parser.parse_args(arguments)
    print("                     imbalance:          computed   sharing   cost over")
    print("workload  ranks     stock      ours    tokens      kept   stock's")
    for label, workload in WORKLOADS.items():
        if not isinstance(workload, Workload):
            continue
        equal = given.groups * workload.equal_groups // workload.groups
        rollout = dataclasses.replace(workload, groups=given.groups, equal_groups=equal).draw()
        count = given.groups * GROUP_SIZE
        rows = sorted(random.Random(0).sample(range(count), count // given.mini_batches))
        sequences = [np.array(rollout.prompts[row] + rollout.completions[row]) for row in rows]
        learns = [row < count - equal * GROUP_SIZE for row in rows]
        for ranks in given.ranks:
            print(f"{label:10}{ranks:5}{line_of(sequences, learns, ranks)}", flush=True)


if __name__ == "__main__":
    main()
