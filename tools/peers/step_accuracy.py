"""Measures how far one GRPO step's gradient is from that of stock TRL in fp32, on a real model.

It runs on the CPU. The model samples its own completions, and one group has equal rewards. It fails
if grpojit's fp32 gradient is off by more than 1e-4, or its bf16 one by more than stock's.
"""

import argparse
import copy
import statistics
import sys
import warnings
from typing import Any

import torch
import transformers
import trl
from step_workloads import Rollout, rewards_of
from torch import Tensor
from trl_runs import history, make_trainer, replaying

import grpojit.trl
from grpojit.tolerance.prompts import TOPICS, prompts_on

SYSTEM_PROMPT = "You are a patient tutor. Think before you answer, and keep to plain words."
GROUPS, GROUP_SIZE, MAX_COMPLETION = 3, 4, 40


def use_fp32_products() -> Any:
    """Sums bf16 products in fp32 and rounds once, as a GPU does, while the result is kept.

    On a CPU without instructions for bf16, PyTorch's own take up to 30 times as long.
    """

    def mm(left: Tensor, right: Tensor) -> Tensor:
        product = torch.empty(len(left), right.shape[1])
        return torch.mm(left.float(), right.float(), out=product).to(left.dtype)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", mm, "CPU")
    return library


def sample(model: Any, tokenizer: Any, draw: int) -> Rollout:
    transformers.set_seed(draw)
    questions = prompts_on(TOPICS)
    prompts, completions = [], []
    for group in range(GROUPS):
        question = questions[(draw * GROUPS + group) % len(questions)]
        chat = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        for row in model.generate(
            **inputs,
            do_sample=True,
            top_k=None,
            num_return_sequences=GROUP_SIZE,
            max_new_tokens=MAX_COMPLETION,
        ).tolist():
            completion = row[len(prompt) :]
            if tokenizer.eos_token_id in completion:
                del completion[completion.index(tokenizer.eos_token_id) + 1 :]
            prompts.append(prompt)
            completions.append(completion)
    return Rollout(prompts, completions, rewards_of(GROUPS, 1, GROUP_SIZE))


class KeepGradient(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        self.gradient = [parameter.grad for parameter in model.parameters()]
        # The optimizer then has nothing to do.
        model.zero_grad()


def gradient_of(kind: Any, model: Any, tokenizer: Any, rollout: Rollout, bf16: bool) -> Any:
    """The gradient before it is clipped, and the share of the tokens that was computed."""
    settings = {
        "bf16": bf16,
        "num_generations": GROUP_SIZE,
        "per_device_train_batch_size": GROUP_SIZE,
        "gradient_accumulation_steps": GROUPS,
        "max_completion_length": MAX_COMPLETION,
        "max_steps": 1,
        "max_grad_norm": 0.0,
    }
    model = copy.deepcopy(model)
    # As loading in bf16 does, this leaves the rotary frequencies in fp32.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.bfloat16 if bf16 else torch.float32)
    kept = KeepGradient()
    trainer = make_trainer(kind, model, tokenizer, settings, callbacks=[kept], **replaying(rollout))
    history(trainer)
    return kept.gradient, trainer.state.log_history[0].get("grpojit/computed_tokens", 1)


def distance(got: list[Tensor], want: list[Tensor]) -> float:
    error = sum((a.double() - b).square().sum() for a, b in zip(got, want, strict=True))
    return float((error / sum(part.double().square().sum() for part in want)) ** 0.5)


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draws", type=int, default=1, help="rollouts, each of other prompts")
    given = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    # PyTorch warns that its kernel is replaced.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _kept = use_fp32_products()
    ours = grpojit.trl.GRPOTrainer
    runs = {
        "stock bf16": (trl.GRPOTrainer, True),
        "grpojit bf16": (ours, True),
        "grpojit fp32": (ours, False),
    }
    distances: dict[str, list[float]] = {name: [] for name in runs}
    for draw in range(given.draws):
        rollout = sample(model, tokenizer, draw)
        want, _ = gradient_of(trl.GRPOTrainer, model, tokenizer, rollout, bf16=False)
        for name, (kind, bf16) in runs.items():
            got, computed = gradient_of(kind, model, tokenizer, rollout, bf16)
            distances[name].append(distance(got, want))
            line = f"draw {draw}  {name:12} {distances[name][-1]:.3e}  computed {computed:.2f}"
            print(line, flush=True)
    means = {name: statistics.mean(each) for name, each in distances.items()}
    print("means:", ", ".join(f"{name} {mean:.3e}" for name, mean in means.items()))
    return max(distances["grpojit fp32"]) <= 1e-4 and means["grpojit bf16"] <= means["stock bf16"]


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
