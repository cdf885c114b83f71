"""`gradient_tolerance` and `gradient_work`, in the functions and the Liger and verl drop-ins."""

import pytest
import torch
from peaked_policy import TOLERANCE, peaked_batch, unwritten
from support import assert_near, make_batch, on_each_device

import grpojit
import grpojit.liger
import grpojit.verl

each_linear = pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
# A GPU sorts so small a batch only if a route is named.
SORTING = {"cpu": {}, "cuda": {"route": "fused"}}


def assert_within_tolerance(got, want, leaves):
    """The same loss, and gradients that differ, but only by the tolerance and their rounding."""
    assert torch.equal(got, want)
    pairs = list(zip(*(torch.autograd.grad(each, leaves) for each in (got, want)), strict=True))
    for ours, exact in pairs:
        assert_near(ours, exact, TOLERANCE + (exact.dtype == torch.bfloat16) * 2**-8)
    assert not all(torch.equal(*pair) for pair in pairs)


@on_each_device
@each_linear
@pytest.mark.parametrize("frozen", [False, True])
def test_a_tolerance_leaves_work_out(device, operation, frozen):
    batch, work, exact_work = peaked_batch(device), unwritten(device), unwritten(device)
    batch.weight.requires_grad_(not frozen)
    got = batch.loss(operation, gradient_tolerance=TOLERANCE, gradient_work=work, **SORTING[device])
    want = batch.loss(operation, gradient_work=exact_work, **SORTING[device])
    assert_within_tolerance(got, want, batch.leaves(operation)[: 2 - frozen])
    assert exact_work[0] == 1
    assert 0 < work[0] < 0.8
    assert frozen or 0 < work[1] <= exact_work[1] == 1


@on_each_device
@each_linear
def test_a_tolerance_that_would_be_slower_is_left_unused(device, operation):
    batch, work = peaked_batch(device, positions=512), unwritten(device)
    batch.loss(operation, gradient_tolerance=TOLERANCE, gradient_work=work).backward()
    assert work.tolist() == [1, 1]


@each_linear
def test_it_goes_with_a_gradient_buffer_and_autocast(operation):
    batch, work = peaked_batch(), unwritten()
    totals = torch.zeros(2, *batch.weight.shape)
    for total, tolerance in zip(totals, [0, TOLERANCE], strict=True):
        keywords = {"gradient_tolerance": tolerance, "grad_weight_buffer": total}
        with torch.autocast("cpu", torch.bfloat16):
            loss = batch.loss(operation, gradient_work=work, **keywords)
        (3 * loss).backward()
    assert_near(totals[1], totals[0], TOLERANCE)
    assert work[0] < 0.8


@on_each_device
@each_linear
def test_a_compiled_tolerance_may_change_and_be_zero(device, operation):
    def step(tolerance):
        return batch.loss(operation, gradient_tolerance=tolerance, **SORTING[device])

    torch.compiler.reset()
    batch = peaked_batch(device)
    leaves = batch.leaves(operation)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for i, tolerance in enumerate([1e-2, 2e-2, 1e-1, 0.0, 3e-2]):
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            got = torch.autograd.grad(compiled(tolerance), leaves)
        assert all(map(torch.equal, got, torch.autograd.grad(step(tolerance), leaves)))


def test_a_compiled_step_can_see_its_work():
    batch, work = peaked_batch(), unwritten()
    keywords = {"gradient_tolerance": TOLERANCE, "gradient_work": work}
    step = torch.compile(lambda: batch.loss("linear_logprobs", **keywords), backend="aot_eager")
    step().backward()
    assert work[0] < 0.8


def test_with_no_gradient_the_work_is_left_alone():
    batch, work = make_batch(), unwritten()
    with torch.no_grad():
        batch.loss("linear_grpo_loss", gradient_tolerance=TOLERANCE, gradient_work=work)
    batch.loss("linear_logprobs", gradient_tolerance=TOLERANCE, gradient_work=work)
    assert work.isnan().all()


@pytest.mark.parametrize(
    ("operation", "keywords", "error", "message"),
    [
        ("linear_logprobs", {"gradient_tolerance": -1}, ValueError, "from 0 to 1"),
        ("linear_grpo_loss", {"gradient_tolerance": torch.nan}, ValueError, "from 0 to 1"),
        ("linear_logprobs", {"gradient_work": [0, 0]}, TypeError, "gradient_work is a list"),
        ("linear_logprobs", {"gradient_work": torch.zeros(3)}, ValueError, r"float32, \[2\]"),
        ("linear_logprobs", {"gradient_work": torch.tensor([0, 0])}, ValueError, "int64"),
        ("logprobs", {"gradient_tolerance": 1e-3}, TypeError, "on hidden states"),
        ("grpo_loss", {"gradient_work": torch.zeros(2)}, TypeError, "on hidden states"),
    ],
)
def test_what_is_wrong_is_refused_before_the_backward(operation, keywords, error, message):
    with pytest.raises(error, match=message):
        make_batch().loss(operation, **keywords)


def test_ligers_loss_takes_one():
    batch, work = peaked_batch(), unwritten()
    arguments = batch.hidden, batch.weight, batch.token_ids, batch.mask, batch.advantages
    got, want = (
        grpojit.liger.LigerFusedLinearGRPOLoss(0, use_ref_model=False, **keywords)(*arguments)[0]
        for keywords in ({"gradient_tolerance": TOLERANCE, "gradient_work": work}, {})
    )
    assert_within_tolerance(got, want, [batch.hidden, batch.weight])
    assert work[0] < 0.8


@pytest.mark.parametrize(
    "head", [grpojit.verl.FusedLinearForPPO(), grpojit.verl.linear_cross_entropy]
)
def test_verls_heads_take_one(monkeypatch, head):
    batch, work = peaked_batch(), unwritten()
    want = head(batch.hidden, batch.weight, batch.token_ids)[0].sum()
    monkeypatch.setattr(grpojit.verl, "gradient_tolerance", TOLERANCE)
    monkeypatch.setattr(grpojit.verl, "gradient_work", work)
    got = head(batch.hidden, batch.weight, batch.token_ids)[0].sum()
    assert_within_tolerance(got, want, [batch.hidden, batch.weight])
    assert work[0] < 0.8


def test_ligers_loss_refuses_a_wrong_one_at_once():
    with pytest.raises(ValueError, match="gradient_tolerance is 2"):
        grpojit.liger.LigerFusedLinearGRPOLoss(gradient_tolerance=2)
