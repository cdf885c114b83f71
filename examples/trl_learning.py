"""Trains SmolLM2-135M-Instruct on small sums, with stock TRL and with grpojit.

    pip install trl matplotlib
    python examples/trl_learning.py --cpu --plot learning.svg

Both runs start from the same weights and seed, in fp32. A completion earns 1 if its last number
is the sum, and 0 otherwise.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import datasets
import transformers
import trl

import grpojit.trl

Curves = dict[str, list[float]]


def sums() -> Any:
    def chat(a: int, b: int) -> list[dict[str, str]]:
        question = {"role": "user", "content": f"What is {a} plus {b}?"}
        return [{"role": "system", "content": "Be brief."}, question]

    rows = [{"prompt": chat(a, b), "answer": a + b} for a in range(12) for b in range(12)]
    return datasets.Dataset.from_list(rows)


def is_correct(completions: list[list[dict[str, str]]], answer: list[int], **_: Any) -> list[float]:
    numbers = [re.findall(r"\d+", chat[-1]["content"]) for chat in completions]
    return [float(found[-1:] == [str(want)]) for found, want in zip(numbers, answer, strict=True)]


def train(model: str, steps: int, on_cpu: bool) -> list[float]:
    """Returns each step's mean reward."""
    transformers.set_seed(0)
    trainer = trl.GRPOTrainer(
        model=model,
        reward_funcs=is_correct,
        train_dataset=sums(),
        args=trl.GRPOConfig(
            output_dir=tempfile.gettempdir(),
            use_cpu=on_cpu,
            bf16=False,
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=10,
            learning_rate=1e-5,
            max_steps=steps,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    return [step["reward"] for step in trainer.state.log_history if "reward" in step]


def plot(curves: Curves, title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "grpojit"})
    axes = plt.subplots(figsize=(8, 3), layout="constrained")[1]
    # The curves may coincide, so the lower one is the wider.
    styles = [{"color": "#e69f00", "lw": 5}, {"color": "#0072b2", "marker": "."}]
    for (name, rewards), style in zip(curves.items(), styles, strict=True):
        axes.plot(range(1, len(rewards) + 1), rewards, label=name, **style)
    axes.set(title=title, xlabel="step", ylabel="share of right answers", ylim=(-0.05, 1.05))
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False)
    axes.figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description="Rewards with stock TRL and with grpojit")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--cpu", action="store_true", help="train on the CPU, and not on a GPU")
    parser.add_argument("--plot", type=Path, help="draw the curves here, with their JSON beside it")
    options = parser.parse_args()

    curves = {"stock TRL": train(options.model, options.steps, options.cpu)}
    grpojit.trl.enable()
    curves["grpojit"] = train(options.model, options.steps, options.cpu)

    for name, rewards in curves.items():
        print(f"{name}: {mean(rewards[:5]):.2f} in the first five steps,", end=" ")
        print(f"{mean(rewards[-5:]):.2f} in the last five")
    if options.plot:
        options.plot.with_suffix(".json").write_text(json.dumps(curves) + "\n")
        plot(curves, f"{Path(options.model).name} learns to add", options.plot)


if __name__ == "__main__":
    main()
