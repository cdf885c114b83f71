"""How the head keeps to TRL's memory. tools/peers/trl_speed.py measures the two peaks."""

import pytest
import torch
from support import assert_near, make_batch, make_ids, mix, on_each_device
from trl.trainer import utils
from trl_support import counted_calls, enabled

import grpojit
from grpojit.trl import _memory

OUTPUTS = ("entropy", "mean_logits", "is_top1")


@pytest.mark.parametrize(
    ("dtype", "width", "trained", "mebibytes"),
    [
        (torch.bfloat16, 896, True, 803),
        (torch.bfloat16, 896, False, 284),
        (torch.float32, 896, True, 94),
        (torch.float32, 1536, True, None),
    ],
)
def test_the_default_limit_is_what_trls_head_takes(monkeypatch, dtype, width, trained, mebibytes):
    """At Qwen2.5-0.5B's width, TRL's head was measured at 804 and 284 MiB in bf16."""
    monkeypatch.setattr(_memory, "linear_token_stats", lambda *_, **keywords: keywords)
    hidden = torch.empty((), dtype=dtype, requires_grad=True).expand(8192, width)
    weight = torch.empty((), dtype=dtype, requires_grad=trained).expand(151936, width)
    with torch.autocast("cpu", torch.bfloat16):
        keywords = _memory.within_stock_memory(hidden, weight, None, 32768, {})
    assert keywords.get("workspace_limit", 0) >> 20 == (mebibytes or 0)
    assert ("_caller" in keywords) == (mebibytes is None)


@on_each_device
@pytest.mark.parametrize(
    ("trained", "extra"), [(True, "scores"), (True, "squares"), (True, ""), (False, "")]
)
@pytest.mark.parametrize(
    ("supported", "entropy_over"), [(False, None), (True, None), (True, "support")]
)
def test_a_head_that_is_cast_in_tiles_gives_what_one_cast_does(
    monkeypatch, device, trained, extra, supported, entropy_over
):
    batch = make_batch(device, torch.float32, shape=(1, 50), vocab=200)
    hidden, ids = batch.hidden[0], batch.token_ids[0]
    weight = batch.weight.requires_grad_(trained)
    bias = torch.linspace(-1, 1, 200, device=device).requires_grad_(trained)
    support_ids, score_ids = (each[0] for each in make_ids(batch))
    support_ids = support_ids if supported else None
    score_ids = score_ids if extra == "scores" else None
    names = (*OUTPUTS, "log_sum_sq_probs") if extra == "squares" else OUTPUTS
    if supported:
        support_ids[3, -1] = grpojit.WHOLE_VOCABULARY
    # Three runs of tokens, and four parts of the vocabulary.
    monkeypatch.setattr(_memory, "_TILE_ROWS", 20)
    arguments = hidden, weight, bias, ids, 0.8, 75, 9.0, 1.5, names, support_ids, score_ids
    results, leaves = [], [hidden, weight, bias] if trained else [hidden]
    for limit, count in (None, 24 if extra else 12), (1 << 30, 1):
        options = {"workspace_limit": limit, "entropy_over": entropy_over}
        with enabled(**options), torch.autocast(device, torch.bfloat16), counted_calls() as calls:
            outputs = utils._ChunkedLogProbFunction.apply(*arguments)
        assert calls["fused"] == count
        losses = mix(outputs), outputs[0].sum()
        gradients = [torch.autograd.grad(each, leaves, retain_graph=True) for each in losses]
        results.append((outputs, gradients[0] + gradients[1]))
    (got, gradients), (want, wanted) = results
    for ours, whole in zip(got, want, strict=True):
        if whole is not None:
            assert_near(ours, whole)
    for pair in zip(gradients, wanted, strict=True):
        assert_near(*pair, 5e-3)


@on_each_device
@pytest.mark.parametrize("tokens", [0, 600])
def test_supports_too_wide_for_trls_memory_are_scored_as_stock_does(monkeypatch, device, tokens):
    batch = make_batch(device, torch.float32, shape=(1, 600))
    hidden, ids = batch.hidden[0, :tokens], batch.token_ids[0, :tokens]
    support_ids = torch.full((tokens, 2048), -1, device=device)
    support_ids[:, :3] = (ids[:, None] + torch.arange(3, device=device)) % 203
    arguments = hidden, batch.weight, None, ids, 1.0, 64, None, 1.0, ("entropy",), support_ids, None
    want = utils._ChunkedLogProbFunction.apply(*arguments)
    monkeypatch.setattr(_memory, "_TILE_ROWS", 512)
    with enabled(), counted_calls() as calls:
        got = utils._ChunkedLogProbFunction.apply(*arguments)
    assert calls["fused"] == (2 if tokens else 1)
    assert_near(got[0], want[0])
    gradients = (torch.autograd.grad(each[0].sum(), batch.leaves("linear")) for each in (got, want))
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)
