"""Trains with TRL's own head and with grpojit's, and compares the two.

python tools/peers/trl_runs.py agree   # SmolLM2-135M-Instruct, in fp32 on the CPU
python tools/peers/trl_runs.py speed   # whole steps of random models of Qwen2.5's shapes, on a GPU
python tools/peers/trl_runs.py head    # the head of those steps alone
"""

import argparse
import copy
import gc
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils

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

DEVICE = "cuda"
VOCAB, COMPLETIONS, COMPLETION_LENGTH = 151936, 8, 1024
SIZE_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
QWEN_SIZES = {"0.5B": (896, 4864, 24, 14), "1.5B": (1536, 8960, 28, 12)}
# Each head goes first in every other round. A head's first turn compiles, and is not timed.
ORDER = ("stock", "grpojit", "grpojit", "stock")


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
    """Gives the steps of one run to each head in turn, so that both meet the same card and host."""

    def __init__(self, rounds: int, workspace_limit: int | None) -> None:
        # Enabled once, as in a real run, since each `enable` checks the model anew.
        grpojit.trl.enable(workspace_limit=workspace_limit)
        self.heads = {"stock": ChunkedLogProbFunction, "grpojit": utils._ChunkedLogProbFunction}
        self.turns = list(itertools.islice(itertools.cycle(ORDER), 2 + 2 * rounds))
        self.steps: list[tuple[float, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        utils._ChunkedLogProbFunction = self.heads[self.turns[len(self.steps)]]
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        milliseconds = (time.perf_counter() - self.start) * 1e3
        self.steps.append((milliseconds, torch.cuda.max_memory_allocated() / 2**20))

    def report(self, label: str, held_mebibytes: float = 0) -> bool:
        """Prints each head's fastest step and highest peak. True if ours wins on both."""
        best: dict[str, tuple[float, float, float]] = {}
        for name in self.heads:
            own = [step for turn, step in zip(self.turns, self.steps, strict=True) if turn == name]
            times, peaks = zip(*own[1:], strict=True)
            best[name] = min(times), max(times), max(peaks) - held_mebibytes
        won = best["grpojit"][0] < best["stock"][0] and best["grpojit"][2] <= best["stock"][2]
        cells = (
            f"| {name} {fastest:6.1f} ms (slowest {slowest:6.1f}) {peak:6.0f} MiB"
            for name, (fastest, slowest, peak) in best.items()
        )
        print(f"{label:24}", *cells, "" if won else "MISSED", flush=True)
        return won


def random_rollout(prompts: list[str], _trainer: Any) -> dict[str, Any]:
    ids = torch.randint(3, VOCAB, (len(prompts), COMPLETION_LENGTH)).tolist()
    return {"prompt_ids": [[2] * 32] * len(prompts), "completion_ids": ids, "logprobs": None}


def random_qwen(size: str, dtype: torch.dtype) -> Any:
    sizes = dict(zip(SIZE_NAMES, QWEN_SIZES[size], strict=True))
    config = transformers.Qwen2Config(
        vocab_size=VOCAB, num_key_value_heads=2, tie_word_embeddings=True, **sizes
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def time_steps(given: argparse.Namespace) -> Iterator[bool]:
    """Times the steps that reuse a rollout, since sampling is the same work for both heads."""
    tokenizer = numbered_tokenizer(VOCAB)
    for size, lora, checkpointing in itertools.product(given.sizes, (False, True), (False, True)):
        clock = TakeTurns(given.rounds, given.workspace_limit)
        settings = {
            "use_cpu": DEVICE == "cpu",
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
        model = random_qwen(size, getattr(torch, given.dtype))
        log = history(make_trainer(trl.GRPOTrainer, model, tokenizer, settings, **keywords))
        del model
        gc.collect()
        norms = [step["grad_norm"] for step in log]
        if not max(norms) < 1.02 * min(norms):
            raise RuntimeError(f"the heads disagree: the gradient norms are {norms}")
        yield clock.report(
            f"{size} {'LoRA' if lora else 'full'} {'checkpointed' if checkpointing else ''}"
        )


def time_heads(given: argparse.Namespace) -> Iterator[bool]:
    """A forward and backward. The peak is that above the inputs, and includes their gradients."""
    made = {"dtype": getattr(torch, given.dtype), "device": DEVICE}
    for size, trained in itertools.product(given.sizes, (True, False)):
        width = QWEN_SIZES[size][0]
        hidden = torch.randn(COMPLETIONS * COMPLETION_LENGTH, width, **made).requires_grad_()
        weight = (torch.randn(VOCAB, width, **made) / width**0.5).requires_grad_(trained)
        ids = torch.randint(VOCAB, (len(hidden),), device=DEVICE)
        arguments = hidden, weight, None, ids, 1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE
        clock = TakeTurns(given.rounds, given.workspace_limit)
        for _ in clock.turns:
            clock.on_step_begin()
            with torch.autocast(DEVICE, torch.bfloat16):
                scores = utils._ChunkedLogProbFunction.apply(*arguments, None, 1.0, ("entropy",))
            scores[0].sum().backward()
            clock.on_step_end()
            scores = hidden.grad = weight.grad = None
        label = f"{size} {'trained' if trained else 'frozen'}"
        yield clock.report(label, torch.cuda.memory_allocated() / 2**20)


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", choices=["agree", "speed", "head"])
    parser.add_argument("--sizes", nargs="+", choices=QWEN_SIZES, default=list(QWEN_SIZES))
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=8, help="timed steps for each head")
    parser.add_argument("--workspace-limit", type=int, help="in bytes, for `enable`")
    given = parser.parse_args(arguments)
    if given.run == "agree":
        return agree()
    print(f"{torch.cuda.get_device_name()}, {given.dtype} weights under bf16 autocast")
    wins = list({"speed": time_steps, "head": time_heads}[given.run](given))
    return all(wins)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
