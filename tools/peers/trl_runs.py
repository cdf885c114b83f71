"""Trains with stock TRL and with grpojit's trainer from the same start, and compares the two.

python tools/peers/trl_runs.py agree   # SmolLM2-135M-Instruct, in fp32 on the CPU
python tools/peers/trl_runs.py speed   # a random model with a 151936-token head, on a GPU
"""

import argparse
import copy
import gc
import statistics
import sys
import tempfile
import time
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl

import grpojit.trl

TRAINERS = {"stock": trl.GRPOTrainer, "grpojit": grpojit.trl.GRPOTrainer}
PROMPTS = ["The capital of France is", "Two plus two makes", "A good dog is", "Once upon a time"]


def numbered_tokenizer(vocab: int) -> Any:
    """For a random model: its words are numbers, and any other word is 2."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(vocab)}, unk_token="2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def make_trainer(
    name: str, model: Any, tokenizer: Any, settings: dict[str, Any], **keywords: Any
) -> Any:
    defaults = {
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 12,
        "max_steps": 4,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    transformers.set_seed(0)
    trainer = TRAINERS[name](
        model=copy.deepcopy(model),
        processing_class=tokenizer,
        reward_funcs=reward,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS * 8}),
        args=trl.GRPOConfig(output_dir=tempfile.gettempdir(), **defaults | settings),
        **keywords,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def history(trainer: Any) -> list[dict[str, float]]:
    trainer.train()
    return [
        {name: step[name] for name in ("loss", "grad_norm", "entropy")}
        for step in trainer.state.log_history
        if "loss" in step
    ]


def agree() -> bool:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # Two passes over each rollout, and a reference, use the policy, old and reference log-probs.
    settings = {
        "max_steps": 6,
        "num_iterations": 2,
        "beta": 0.04,
        "temperature": 0.9,
        "learning_rate": 1e-5,
    }
    stock, ours = (history(make_trainer(each, model, tokenizer, settings)) for each in TRAINERS)
    worst = dict.fromkeys(stock[0], 0.0)
    for want, got in zip(stock, ours, strict=True):
        print("  ".join(f"{key} {want[key]:.6f} {got[key]:.6f}" for key in want))
        # A loss is near 0 while the policy is the sampler, so its error is taken as it is.
        worst = {
            key: max(worst[key], abs(got[key] - want[key]) / max(abs(want[key]), 1)) for key in want
        }
    print("worst differences:", ", ".join(f"{key} {value:.1e}" for key, value in worst.items()))
    return max(worst.values()) < 1e-3


def measure_steps(name: str, model: Any, tokenizer: Any, **keywords: Any) -> None:
    """Times the steps that reuse a rollout, since sampling is the same work for both."""
    length, steps = 1024, 10
    settings = {
        "use_cpu": False,
        "bf16": True,
        "per_device_train_batch_size": 8,
        "num_generations": 8,
        "max_completion_length": length,
        "num_iterations": steps,
        "max_steps": steps,
    }

    def sample(prompts: list[str], _trainer: Any) -> dict[str, Any]:
        ids = torch.randint(3, model.config.vocab_size, (len(prompts), length)).tolist()
        return {"prompt_ids": [[2] * 32] * len(prompts), "completion_ids": ids, "logprobs": None}

    seconds: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            if len(seconds) == 2:
                torch.cuda.reset_peak_memory_stats()
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            torch.cuda.synchronize()
            seconds[-1] += time.perf_counter()

    log = history(
        make_trainer(
            name, model, tokenizer, settings, rollout_func=sample, callbacks=[Clock()], **keywords
        )
    )
    print(
        f"{name} {keywords or ''}: {statistics.median(seconds[2:]) * 1e3:.1f} ms a step,"
        f" peak {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB,"
        f" loss {log[-1]['loss']:.5f} and gradient norm {log[-1]['grad_norm']:.4f} at the end"
    )
    gc.collect()


def speed() -> bool:
    # The shape of Qwen2.5-0.5B.
    config = transformers.Qwen2Config(
        vocab_size=151936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model, tokenizer = model.cpu(), numbered_tokenizer(config.vocab_size)
    measure_steps("stock", model, tokenizer)
    measure_steps("grpojit", model, tokenizer)
    measure_steps("grpojit", model, tokenizer, workspace_limit=256 << 20)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", choices=["agree", "speed"])
    sys.exit(0 if {"agree": agree, "speed": speed}[parser.parse_args().run]() else 1)
