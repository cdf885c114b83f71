"""Trains with TRL's own head and with grpojit's, and compares the two.

python tools/peers/trl_runs.py agree   # SmolLM2-135M-Instruct, in fp32 on the CPU
python tools/peers/trl_runs.py speed   # random models of Qwen2.5's shapes, on a GPU
"""

import argparse
import copy
import gc
import itertools
import statistics
import sys
import tempfile
import time
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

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

VOCAB, COMPLETIONS, COMPLETION_LENGTH = 151936, 8, 1024
SIZE_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN_SIZES = {"0.5B": (896, 4864, 24, 14), "1.5B": (1536, 8960, 28, 12)}
# The options of `enable`, or None for TRL's own head.
HEADS: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "enable()": {},
    "4 GiB": {"workspace_limit": 4 << 30},
}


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
    kind: Any, model: Any, tokenizer: Any, settings: dict[str, Any], **keywords: Any
) -> Any:
    """`kind` is TRL's GRPOTrainer or ours."""
    defaults = QUIET_ON_THE_CPU | {"num_generations": 4, "max_completion_length": 12}
    transformers.set_seed(0)
    return kind(
        model=model,
        processing_class=tokenizer,
        reward_funcs=reward,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS * 8}),
        args=trl.GRPOConfig(**defaults | settings),
        **keywords,
    )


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


class TakeTurns(transformers.TrainerCallback):
    """Gives the steps of one run to each head in turn, so that all meet the same card and host."""

    def __init__(self, turns: list[str]) -> None:
        self.turns = turns
        self.milliseconds: list[float] = []
        self.peaks: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        options = HEADS[self.turns[len(self.peaks)]]
        if options is None:
            grpojit.trl.disable()
        else:
            grpojit.trl.enable(**options)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self.milliseconds.append((time.perf_counter() - self.start) * 1e3)
        self.peaks.append(torch.cuda.max_memory_allocated() / 2**20)


def random_rollout(prompts: list[str], _trainer: Any) -> dict[str, Any]:
    ids = torch.randint(3, VOCAB, (len(prompts), COMPLETION_LENGTH)).tolist()
    return {"prompt_ids": [[2] * 32] * len(prompts), "completion_ids": ids, "logprobs": None}


def measure_steps(
    model: Any, tokenizer: Any, lora: bool, checkpointing: bool, rounds: int
) -> dict[str, tuple[float, float, float]]:
    """Each head's median ms a step, peak MiB and gradient norm, on steps that reuse a rollout."""
    # The first round makes the rollout and the optimiser's state, and compiles. The order changes
    # from round to round, so that no head always follows the same one.
    orders = itertools.islice(itertools.cycle(itertools.permutations(HEADS)), 1 + rounds)
    clock = TakeTurns([name for order in orders for name in order])
    settings = {
        "use_cpu": model.device.type == "cpu",
        "bf16": True,
        "gradient_checkpointing": checkpointing,
        "per_device_train_batch_size": COMPLETIONS,
        "num_generations": COMPLETIONS,
        "max_completion_length": COMPLETION_LENGTH,
        "num_iterations": len(clock.turns),
        "max_steps": len(clock.turns),
        # Every step is then the same work, with no clipped token for grpojit to skip.
        "learning_rate": 0.0,
    }
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    keywords = {
        "rollout_func": random_rollout,
        "callbacks": [clock],
        "peft_config": adapters if lora else None,
    }
    log = history(make_trainer(trl.GRPOTrainer, model, tokenizer, settings, **keywords))
    results = {}
    for name in HEADS:
        steps = [step for step, turn in enumerate(clock.turns) if turn == name][1:]
        results[name] = (
            statistics.median(clock.milliseconds[step] for step in steps),
            max(clock.peaks[step] for step in steps),
            log[steps[-1]]["grad_norm"],
        )
    return results


def random_qwen(size: str, dtype: str) -> Any:
    sizes = dict(zip(SIZE_NAMES, QWEN_SIZES[size], strict=True))
    config = transformers.Qwen2Config(
        vocab_size=VOCAB, num_key_value_heads=2, tie_word_embeddings=True, **sizes
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))


def speed(sizes: list[str], dtype: str, rounds: int) -> bool:
    """Whether the default is faster than stock in every case, in no more memory."""
    tokenizer, wins = numbered_tokenizer(VOCAB), True
    print(f"{torch.cuda.get_device_name()}, {dtype} weights: ms a step, peak MiB, gradient norm")
    for size, lora, checkpointing in itertools.product(sizes, (False, True), (False, True)):
        results = measure_steps(random_qwen(size, dtype), tokenizer, lora, checkpointing, rounds)
        gc.collect()
        ours, stock = results["enable()"], results["stock"]
        won = ours[0] < stock[0] and ours[1] <= stock[1]
        wins &= won
        print(
            f"{size} {'LoRA' if lora else 'full'} {'checkpointed' if checkpointing else '':12}",
            *(
                f"| {name} {ms:6.1f} {peak:6.0f} {norm:.4f}"
                for name, (ms, peak, norm) in results.items()
            ),
            "" if won else "MISSED",
            flush=True,
        )
    return wins


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    runs = parser.add_subparsers(dest="run", required=True)
    runs.add_parser("agree")
    timed = runs.add_parser("speed")
    timed.add_argument("--sizes", nargs="+", choices=QWEN_SIZES, default=list(QWEN_SIZES))
    timed.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    timed.add_argument("--rounds", type=int, default=6, help="timed steps for each head")
    given = parser.parse_args()
    return agree() if given.run == "agree" else speed(given.sizes, given.dtype, given.rounds)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
