"""The plug-in inside verl's FSDP engine, against stock, on two CPU ranks. verl_ranks.py trains."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from step_workloads import WORKLOADS
from support import assert_near
from torch.nn.utils.rnn import pad_sequence

from grpojit import prefix_tree
from grpojit.verl._rounds import Dealer, block_for, sketch

# The cases that keep stock's micro-batches, and a part of the last warning that each gives.
KEPT = {
    ("untied", "by-width"): "without a loss_scale_factor",
    ("untied", "one-rank-shifted"): "positions that do not count from 0",
    ("untied", "reads-logits"): "calculate_sum_pi_squared reads the logits",
    ("untied", "geo_mean"): "the loss geo_mean",
    ("padded", "geo_mean"): None,
    ("softcap", "geo_mean"): None,
    ("head-adapter", "plain"): "it has an adapter",
    ("ulysses", "plain"): "Ulysses",
}


def check_case(key, stock, ours):
    assert ours["tensors"].keys() == stock["tensors"].keys()
    for name, want in stock["tensors"].items():
        assert_near(ours["tensors"][name], want)
    assert (ours["share"] is None) == (key in KEPT or key[1] in ("old", "evaluated"))
    if KEPT.get(key):
        assert KEPT[key] in ours["warnings"][-1]
    else:
        assert not ours["warnings"]


def test_two_ranks_get_stocks_gradients_and_metrics_from_fewer_tokens(tmp_path):
    pytest.importorskip("ray", reason="verl cannot start without Ray")
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name("verl_ranks.py"), tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for results, changed_loss, sharded_head in ranks:
        assert "not the loss that grpojit knows" in changed_loss
        assert sharded_head < 1e-5
        for key, pair in results.items():
            try:
                check_case(key, *pair)
            except AssertionError as error:
                raise AssertionError(key) from error

    def total(name, case, side=1):
        return sum(results["untied", case][side][name] for results, *_ in ranks)

    # No rank alone could get so far: each owns half of every group.
    assert total("share", "plain") / 2 < 0.55
    backward = {case: total("backward_tokens", case) for case in ("none-learns", "plain", "kl")}
    assert backward["none-learns"] == 4
    assert backward["plain"] < 0.7 * backward["kl"] < 0.4 * total("backward_tokens", "kl", side=0)


@pytest.mark.parametrize(("ranks", "max_rows"), [(1, 99), (3, 99), (8, 2), (64, 99)])
def test_rounds_hold_each_sequence_once_and_keep_to_the_limits(ranks, max_rows):
    prompts, completions, _ = WORKLOADS["agent"].draw(shrink=8)
    sequences = [np.array(a + b) for a, b in zip(prompts, completions, strict=True)]
    block = block_for(longest := max(map(len, sequences)))
    max_tokens, rows = 2 * longest, list(range(len(sequences)))
    dealer = Dealer([sketch(ids, block) for ids in sequences], block, ranks, max_tokens, max_rows)
    alone = [[[row] if row in rows else [] for row in range(i, i + ranks)] for i in rows[::ranks]]
    rounds = dealer.deal(rows, alone)
    assert {len(each) for each in rounds} == {ranks}
    pieces = [piece for each in rounds for piece in each if piece]
    assert sorted(row for piece in pieces for row in piece) == rows
    for piece in pieces:
        ids = pad_sequence([torch.from_numpy(sequences[row]) for row in piece], batch_first=True)
        assert len(piece) <= max_rows
        assert len(prefix_tree(ids, ids != 0).tokens) < max_tokens + block
    # With a rank for each sequence, nothing can be gained.
    assert dealer.duration(rounds) <= (1 if ranks > len(rows) else 0.8) * dealer.duration(alone)
