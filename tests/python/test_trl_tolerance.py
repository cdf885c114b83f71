"""`gradient_tolerance` in TRL's trainer."""

import pytest
import torch
import transformers
import trl
from peaked_policy import TOLERANCE, VOCAB, rank_logits, unwritten
from trl_runs import history, make_trainer
from trl_support import SIZES, enabled, numbered_tokenizer, tiny_model

import grpojit.trl


def test_trl_trains_with_one():
    def steps(kind, **keywords):
        # Phi's head has a bias, which makes its policy peaked.
        model = tiny_model(transformers.PhiConfig(**SIZES | {"vocab_size": VOCAB}))
        with torch.no_grad():
            model.lm_head.bias.copy_(rank_logits().clamp(max=-8))
            model.lm_head.weight.mul_(0.2)
        settings = {"max_steps": 1, "max_completion_length": 32}
        return history(make_trainer(kind, model, numbered_tokenizer(VOCAB), settings, **keywords))

    works = unwritten(), unwritten()
    (stock,) = steps(trl.GRPOTrainer)
    with enabled(gradient_tolerance=TOLERANCE, gradient_work=works[0]):
        (first,) = steps(trl.GRPOTrainer)
    (second,) = steps(grpojit.trl.GRPOTrainer, gradient_tolerance=TOLERANCE, gradient_work=works[1])
    assert stock["grad_norm"] > 0
    assert first == second == pytest.approx(stock, rel=TOLERANCE, abs=1e-5)
    assert all(work[0] < 0.8 for work in works)
