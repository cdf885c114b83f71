"""A training script of release 0.1.0, which must take the steps that stock TRL takes."""

import datasets
import pytest
import tokenizers
import transformers
import trl

import grpojit
from grpojit.trl import GRPOTrainer


def train(trainer_class, directory, **keywords):
    transformers.set_seed(0)
    words = tokenizers.models.WordLevel({str(i): i for i in range(53)}, unk_token="2")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=53, num_hidden_layers=1, initializer_range=0.5, eos_token_id=1, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    trainer = trainer_class(
        str(directory),
        lambda completion_ids, **_: [float(ids[0] % 5) for ids in completion_ids],
        args=trl.GRPOConfig(
            output_dir=directory,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=6,
            max_steps=2,
            beta=0.04,
            temperature=0.8,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            report_to="none",
            save_strategy="no",
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["3", "4"]}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
        ),
        **keywords,
    )
    trainer.train()
    steps = trainer.state.log_history[:2]
    return [step[name] for step in steps for name in ("loss", "grad_norm", "entropy")]


def linear_calls():
    routes = grpojit.counters()["calls_by_route"]
    return routes["portable"] + routes["portable_lean"]


def test_the_trainer_follows_stock_trl(tmp_path):
    stock, before = train(trl.GRPOTrainer, tmp_path), linear_calls()
    ours = train(GRPOTrainer, tmp_path, workspace_limit=1 << 26)
    assert issubclass(GRPOTrainer, trl.GRPOTrainer)
    assert linear_calls() > before
    assert ours == pytest.approx(stock, rel=1e-3, abs=1e-5)
