"""Trains SmolLM2-135M-Instruct with TRL's own head and with grpojit's, and compares the two.

It runs in fp32 on the CPU. steps.py times whole steps, and trl_speed.py the two heads.
"""

import copy
import sys
import tempfile
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from step_workloads import Rollout

import grpojit.trl

PROMPTS = ["The capital of France is", "Two plus two makes", "A good dog is", "Once upon a time"]
QUIET_ON_THE_CPU = {
    "output_dir": tempfile.gettempdir(),
    "per_device_train_batch_size": 4,
    "max_steps": 4,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def numbered_tokenizer(vocab: int) -> Any:
    """For a random model: its words are numbers, and any other word is 2."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(vocab)}, unk_token="2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="0",
        eos_token="1",
        model_input_names=["input_ids", "attention_mask"],
    )


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def make_trainer(
    kind: Any, model: Any, tokenizer: Any, settings: dict[str, Any], **keywords: Any
) -> Any:
    """`kind` is TRL's GRPOTrainer or ours."""
    defaults = QUIET_ON_THE_CPU | {"num_generations": 4, "max_completion_length": 12}
    transformers.set_seed(0)
    return kind(
        model=model,
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS * 8}),
        args=trl.GRPOConfig(**defaults | settings),
        **{"reward_funcs": reward} | keywords,
    )


def replaying(rollout: Rollout) -> dict[str, Any]:
    """The keywords of a trainer whose every generation gives this rollout."""
    ids = {"prompt_ids": rollout.prompts, "completion_ids": rollout.completions, "logprobs": None}
    return {"rollout_func": lambda *_: ids, "reward_funcs": lambda **_: rollout.rewards}


def history(trainer: Any) -> list[dict[str, float]]:
    """Trains, and returns each step's loss, gradient norm and, if it is logged, entropy."""
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [
        {name: step[name] for name in ("loss", "grad_norm", "entropy") if name in step}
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
    stock, ours = (
        history(make_trainer(kind, copy.deepcopy(model), tokenizer, settings))
        for kind in (trl.GRPOTrainer, grpojit.trl.GRPOTrainer)
    )
    worst = dict.fromkeys(stock[0], 0.0)
    for want, got in zip(stock, ours, strict=True):
        print("  ".join(f"{key} {want[key]:.6f} {got[key]:.6f}" for key in want))
        # A loss is near 0 while the policy is the sampler, so its error is taken as it is.
        worst = {
            key: max(worst[key], abs(got[key] - want[key]) / max(abs(want[key]), 1)) for key in want
        }
    print("worst differences:", ", ".join(f"{key} {value:.1e}" for key, value in worst.items()))
    return max(worst.values()) < 1e-3


if __name__ == "__main__":
    sys.exit(0 if agree() else 1)
