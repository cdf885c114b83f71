"""The prefix tree and the micro-batches from Python. tests/tree checks the algorithms closely."""

import io
import random
import sys

import pytest
import torch
from support import on_each_device

import grpojit


def prefixes_of(ids, mask, positions):
    """For each row of the batch, each live column's visible past."""
    result = []
    for row in zip(ids.tolist(), mask.tolist(), positions.tolist(), strict=True):
        past, prefixes = (), {}
        for column, (token, live, position) in enumerate(zip(*row, strict=True)):
            if live:
                prefixes[column] = past = (*past, (token, position))
        result.append(prefixes)
    return result


def assert_is_the_trie(tree, ids, mask, positions):
    pairs = list(zip(tree.tokens.tolist(), tree.positions.tolist(), strict=True))
    ends = tree.subtree_ends.tolist()
    seen = [tuple(pairs[j] for j in range(i + 1) if i < ends[j]) for i in range(len(ends))]
    wanted = prefixes_of(ids, mask, positions)
    assert sorted(seen) == sorted({past for each in wanted for past in each.values()})
    for rows, prefixes in zip(tree.rows.view_as(ids).tolist(), wanted, strict=True):
        assert {column: seen[row] for column, row in enumerate(rows) if row != -1} == prefixes


def random_batch(seed):
    torch.manual_seed(seed)
    shape = random.Random(seed).choices(range(9), k=2)
    mask = torch.rand(shape) < [1, 0.9, 0.5][seed % 3]
    garbage = torch.randint(-(2**62), 2**62, shape)
    ids = torch.where(mask, (torch.rand(shape) < 0.2).long(), garbage)
    return ids, mask, torch.arange(shape[1]).expand(shape)


@on_each_device
def test_padded_and_packed_batches_give_their_trie(device):
    for seed in range(60):
        ids, mask, columns = (each.to(device) for each in random_batch(seed))
        tree = grpojit.prefix_tree(ids, mask)
        assert [each.dtype for each in tree] == [torch.int64, torch.int64, torch.int32, torch.int64]
        assert {each.device.type for each in tree} == {device}
        assert_is_the_trie(tree, ids, mask, columns)

        counted = mask.cumsum(1) - 1
        padded = grpojit.prefix_tree(ids, mask, position_ids=counted)
        assert_is_the_trie(padded, ids, mask, counted)
        offsets = torch.tensor([0, *mask.sum(1).tolist()]).cumsum(0).int()
        for flat in (ids[mask], ids[mask][None]):
            packed = grpojit.prefix_tree(flat, cu_seqlens=offsets)
            assert all(map(torch.equal, packed[:3], padded[:3]))
            assert torch.equal(packed.rows, padded.rows[mask].view_as(flat))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16])
def test_dtypes_strides_and_one_row_of_positions_change_nothing(mask_dtype):
    ids = torch.tensor([[5, 6, 7, 0], [5, 6, 8, 9], [0, 5, 6, 7]])
    wanted = grpojit.prefix_tree(ids, ids != 0)
    transposed, mask = ids.int().T.contiguous().T, (ids != 0).repeat_interleave(2, 1).to(mask_dtype)
    with torch.device("meta"):
        got = grpojit.prefix_tree(
            transposed, mask[:, ::2], position_ids=torch.arange(4, device="cpu")[None]
        )
    assert all(map(torch.equal, got, wanted))
    torch.save(got, io.BytesIO())


@on_each_device
def test_micro_batches_hold_each_sequence_once_and_keep_their_limits(device):
    for seed in range(60):
        ids, mask, _ = (each.to(device) for each in random_batch(seed))
        at_least, loads = seed % 5, mask.sum(1)
        lists = grpojit.micro_batches(
            ids, mask, max_tokens=12, at_least=at_least, loads=loads, max_load=20
        )
        assert sorted(index for each in lists for index in each) == list(range(len(ids)))
        assert len(lists) >= at_least and lists.count([]) == max(0, at_least - len(ids))
        for each in lists:
            assert len(grpojit.prefix_tree(ids[each], mask[each]).tokens) <= 12
            assert loads[each].sum() <= 20


def test_micro_batches_take_packed_ids_and_a_list_of_loads():
    ids, offsets = torch.tensor([1, 2, 7, 8, 1, 3, 7, 9]), torch.tensor([0, 2, 4, 6, 8])
    assert grpojit.micro_batches(ids, cu_seqlens=offsets, max_tokens=5) == [[0, 2], [1, 3]]
    assert grpojit.micro_batches(
        ids, cu_seqlens=offsets, max_tokens=sys.maxsize + 2, loads=[3, 1, 1, 1], max_load=3
    ) == [[0], [1, 2, 3]]


IDS = torch.tensor([[1, 2, 3], [1, 2, 4]])


@pytest.mark.parametrize(
    "keywords, error, cause",
    [
        ({"input_ids": [[1]]}, TypeError, "input_ids is a list"),
        ({"input_ids": IDS.float()}, ValueError, "input_ids has dtype fp32"),
        ({"input_ids": IDS[:1, :1].expand(2**16, 2**15)}, ValueError, "2147483647 tokens"),
        ({"attention_mask": IDS[None, None]}, ValueError, r"attention_mask has shape \[1, 1, 2, 3"),
        ({"attention_mask": IDS / 2}, ValueError, "attention_mask is 0.5 at token 0 of sequence 0"),
        ({"position_ids": IDS.cfloat()}, ValueError, "dtype of position_ids"),
        ({"max_tokens": 2}, ValueError, "sequence 0 has 3 tokens"),
        ({"max_tokens": 3.5}, ValueError, "max_tokens is 3.5"),
        ({"loads": [1, 1]}, TypeError, "loads and max_load"),
        ({"loads": [1, 5], "max_load": 4}, ValueError, "sequence 1 has a load of 5"),
    ],
)
def test_bad_input_is_named(keywords, error, cause):
    with pytest.raises(error, match=cause):
        grpojit.micro_batches(**{"input_ids": IDS, "max_tokens": 9} | keywords)
