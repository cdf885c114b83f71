"""Cross-entropy, against PyTorch's in float64."""

import pytest
import torch
from support import assert_near, make_batch, on_each_device, tolerance_of

import grpojit

each_function = pytest.mark.parametrize("function", ["cross_entropy", "linear_cross_entropy"])


def pytorchs(leaves, target, **keywords):
    logits = leaves[0].double() if len(leaves) == 1 else leaves[0].double() @ leaves[1].double().T
    return torch.nn.functional.cross_entropy(logits.movedim(-1, 1), target, **keywords)


def assert_same(got, want, leaves):
    assert_near(got, want)
    upstream = torch.linspace(1, 2, got.numel(), device=got.device).view_as(got)
    gradients = (torch.autograd.grad(each, leaves, upstream.to(each)) for each in (got, want))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, tolerance_of(ours.dtype))


@on_each_device
@each_function
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("flat", "ignored"), [(False, {}), (True, {"ignore_index": 7})])
def test_it_is_pytorchs(device, function, reduction, flat, ignored):
    batch = make_batch(device)
    rows, *rest = batch.leaves(function)
    target = batch.token_ids.where(batch.mask, ignored.get("ignore_index", -100))
    if flat:
        rows, target = rows.flatten(0, 1), target.flatten()
    got = getattr(grpojit, function)(rows, *rest, target, reduction=reduction, **ignored)
    want = pytorchs([rows, *rest], target, reduction=reduction, **ignored)
    assert_same(got, want, batch.leaves(function))


def test_micro_batches_add_up_and_compile():
    batch = make_batch()
    leaves, target = batch.leaves("linear"), batch.token_ids.where(batch.mask, -100)

    def step(hidden, target):
        count = batch.mask.sum()
        return grpojit.linear_cross_entropy(hidden, batch.weight, target, num_items_in_batch=count)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    got = step(batch.hidden[:1], target[:1]) + compiled(batch.hidden[1:], target[1:])
    assert_same(got, pytorchs(leaves, target), leaves)


def test_the_loss_computes_its_gradients_in_the_forward():
    batch, buffer = make_batch(), torch.zeros(203, 32)
    leaves = batch.leaves("linear")
    grpojit.linear_cross_entropy(
        *leaves, batch.token_ids, grad_weight_buffer=buffer, accumulate_in_forward=True
    )
    assert_near(buffer, torch.autograd.grad(pytorchs(leaves, batch.token_ids), batch.weight)[0])


@each_function
def test_only_ignored_tokens_give_zeros_and_a_bad_id_gives_nan(function):
    batch = make_batch()
    leaves, ignored = batch.leaves(function), torch.full_like(batch.token_ids, -100)
    loss = getattr(grpojit, function)(*leaves, ignored)
    assert loss == 0
    assert not any(each.any() for each in torch.autograd.grad(loss, leaves))
    assert getattr(grpojit, function)(*leaves, ignored, ignore_index=-1).isnan()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"reduction": "batchmean"}, "reduction is batchmean"),
        ({"label_smoothing": 0.1}, "does not take label_smoothing$"),
        ({"weight": torch.ones(203)}, "does not take weight"),
        ({"beta": 0.1}, "does not take beta"),
        ({"ignore_index": 0.5}, "whole number"),
        ({"reduction": "sum", "num_items_in_batch": 9}, 'needs reduction="mean"'),
        ({"reduction": "none", "loss_scale": 2}, "loss_scale is a setting of the loss"),
    ],
)
def test_a_mistake_is_named(keywords, cause):
    batch = make_batch()
    with pytest.raises((TypeError, ValueError), match=cause):
        grpojit.cross_entropy(batch.logits, batch.token_ids, **keywords)
