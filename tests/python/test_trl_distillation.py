"""TRL's DistillationTrainer takes the same steps under `enable`."""

import contextlib

import datasets
import pytest
import torch
import transformers
import trl
from trl.trainer import distillation_trainer
from trl_runs import QUIET_ON_THE_CPU, history
from trl_support import SIZES, TOKENIZER, assert_same_steps, counted_calls, enabled, tiny_model

PROMPTS = [f"7 8 9 10 11 12 {' '.join(map(str, range(20 + i, 24 + 2 * i)))}" for i in range(8)]


def run(context, **settings):
    # A softcap on one side, and a scale on the other.
    student = tiny_model(
        transformers.Gemma2Config(**SIZES, head_dim=16, final_logit_softcapping=9.0)
    )
    teacher = tiny_model(
        transformers.GraniteConfig(**SIZES | {"hidden_size": 48}, logits_scaling=2.0)
    )
    settings |= {"max_steps": 2, "max_completion_length": 5, "gradient_accumulation_steps": 2}
    transformers.set_seed(0)
    trainer = trl.DistillationTrainer(
        model=student,
        teacher_model=teacher,
        processing_class=TOKENIZER,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS * 2}),
        args=trl.DistillationConfig(**QUIET_ON_THE_CPU | settings, learning_rate=1e-3),
    )
    with context, counted_calls() as calls:
        return history(trainer), calls, trainer.state.log_history[0]


@pytest.mark.parametrize(("beta", "share_prefixes"), [(1.0, True), (0.3, False)])
def test_the_losses_and_logs_are_stocks(beta, share_prefixes):
    got, calls, logs = run(enabled(share_prefixes=share_prefixes), beta=beta, temperature=0.8)
    want, stock_calls, stock_logs = run(contextlib.nullcontext(), beta=beta, temperature=0.8)
    assert_same_steps(got, want)
    assert calls["fused"] >= 4
    assert stock_calls["fused"] == 0
    assert logs.keys() - {"grpojit/computed_tokens"} == stock_logs.keys()
    assert (logs.get("grpojit/computed_tokens", 1) < 0.8) == share_prefixes


@pytest.mark.parametrize("tokens", [0, 4])
def test_the_loss_function_gives_stocks_results_from_mixed_dtypes(tokens):
    torch.manual_seed(0)
    hidden = torch.randn(2, 3, 8).bfloat16().requires_grad_()
    weight = torch.randn(50, 8).bfloat16().float().requires_grad_()
    teacher = torch.randn(2, 3, 16).bfloat16(), torch.randn(50, 16).bfloat16().float()
    mask = (torch.arange(6) < tokens).view(2, 3).int()

    def results():
        loss, *rest = distillation_trainer._chunked_divergence_loss(
            hidden,
            teacher[0],
            weight,
            teacher[1],
            mask,
            0.0,
            torch.tensor(0.5),
            torch.arange(50.0) % 2,
        )
        return loss, *rest, *torch.autograd.grad(loss, [hidden, weight])

    with enabled():
        got = results()
    for ours, theirs in zip(got, results(), strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).float().norm() <= 0.02 * theirs.float().norm()
