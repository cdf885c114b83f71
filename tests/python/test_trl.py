"""The TRL trainer against the stock one, on tiny random models."""

import warnings

import peft
import pytest
import torch
import transformers
from trl_runs import TRAINERS, history, make_trainer, numbered_tokenizer

import grpojit

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
SETTINGS = {"num_iterations": 2, "beta": 0.04, "temperature": 0.8, "learning_rate": 1e-3}


def tiny_model(directory, config):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def calls():
    return grpojit.counters()["calls_by_route"]


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (transformers.LlamaConfig(**SIZES), {"entropy_coef": 0.1, "top_entropy_quantile": 0.6}),
        (transformers.Gemma2Config(**SIZES, head_dim=16, final_logit_softcapping=3.0), {}),
        (transformers.CohereConfig(**SIZES, logit_scale=0.3), {"cast_lm_head_to_fp32": True}),
        (transformers.GraniteConfig(**SIZES, logits_scaling=4.0), {"loss_type": "grpo"}),
        (transformers.MixtralConfig(**SIZES, num_local_experts=4), {"router_aux_loss_coef": 0.5}),
    ],
    ids=["plain", "softcap", "scale", "divisor", "experts"],
)
def test_every_step_matches_stock_trl(tmp_path, config, settings):
    model, before = tiny_model(tmp_path, config), calls()["portable"]
    stock, ours = (
        history(make_trainer(name, model, numbered_tokenizer(96), SETTINGS | settings))
        for name in TRAINERS
    )
    # Four forwards and backwards, and an old and a reference pass for each of two rollouts.
    assert calls()["portable"] - before == 12
    assert len(stock) == 4
    for got, want in zip(ours, stock, strict=True):
        assert got == pytest.approx(want, rel=1e-3, abs=1e-5)


def test_an_adapter_on_the_head_takes_the_logits_op_with_one_warning(tmp_path):
    model, before = tiny_model(tmp_path, transformers.LlamaConfig(**SIZES)), calls()
    adapters = peft.LoraConfig(target_modules=["q_proj", "lm_head"], task_type="CAUSAL_LM")
    trainer = make_trainer("grpojit", model, numbered_tokenizer(96), SETTINGS, peft_config=adapters)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert sum("cannot be fused" in str(warning.message) for warning in caught) == 1
    assert calls()["portable"] == before["portable"]
    assert trainer.model.get_output_embeddings().lora_B["default"].weight.any()
