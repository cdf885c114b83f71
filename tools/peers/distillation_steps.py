"""Times whole optimizer steps of TRL's DistillationTrainer, for `distillation.py --step`.

A student of 1.5B learns from a teacher of 4B, with random weights and a learning rate of 0. The
completions are those of the workload `short`, each after a prompt of its own.
"""

import gc
import statistics
import time
from typing import Any

import datasets
import torch
import transformers
import trl
from step_profile import ON_GPU
from step_workloads import SIZES, TINY_SHRINK, WORKLOADS
from trl_runs import QUIET_ON_THE_CPU, history, numbered_tokenizer

import grpojit.trl

WORKLOAD = WORKLOADS["short"]
SHRINK = 1 if ON_GPU else TINY_SHRINK


def random_model(size: str) -> Any:
    sizes = SIZES[size if ON_GPU else "tiny"]
    config = transformers.Qwen3Config(tie_word_embeddings=True, **sizes)
    with torch.device("cuda" if ON_GPU else "cpu"):
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def fixed_batch(vocab: int, device: torch.device) -> dict[str, torch.Tensor]:
    prompts, completions, _ = WORKLOAD.draw(vocab, SHRINK)
    own = -(-40 // SHRINK)
    # Only the system prompt is shared.
    prompts = [[*ids[:own], 3 + row, *ids[own + 1 :]] for row, ids in enumerate(prompts)]
    batch: dict[str, torch.Tensor] = {}
    for name, rows, side in ("prompt", prompts, "left"), ("completion", completions, "right"):
        ids = trl.trainer.utils.pad([torch.tensor(row) for row in rows], 0, side).to(device)
        batch |= {f"{name}_ids": ids, f"{name}_mask": (ids != 0).long()}
    return batch | {"num_items_in_batch": batch["completion_mask"].sum()}


class Alternate(transformers.TrainerCallback):
    """Stock takes the even steps, and grpojit the odd ones."""

    def __init__(self) -> None:
        self.milliseconds: list[float] = []
        self.peaks: list[float] = []

    def on_step_begin(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
        (grpojit.trl.enable if state.global_step % 2 else grpojit.trl.disable)()
        if ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.milliseconds.append((time.perf_counter() - self.start) * 1e3)
        self.peaks.append(torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0)


def time_steps(rounds: int) -> bool:
    """Whether the two agree on the loss and the gradient's norm."""
    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    student, clock = random_model("1.5B"), Alternate()
    batch = fixed_batch(student.config.vocab_size, student.device)
    sequences = len(batch["prompt_ids"])
    settings = {
        "use_cpu": not ON_GPU,
        "bf16": ON_GPU,
        "gradient_checkpointing": True,
        "per_device_train_batch_size": WORKLOAD.micro_batch,
        "gradient_accumulation_steps": sequences // WORKLOAD.micro_batch,
        "max_steps": 2 + 2 * rounds,
        "learning_rate": 0.0,
    }
    trainer = trl.DistillationTrainer(
        model=student,
        teacher_model=random_model("4B"),
        processing_class=numbered_tokenizer(3),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["2"] * sequences}),
        args=trl.DistillationConfig(**QUIET_ON_THE_CPU | settings),
        callbacks=[clock],
    )
    trainer._generate_and_score_completions = lambda _: dict(batch)
    gc.freeze()
    logs = history(trainer)
    grpojit.trl.disable()
    # The first step of each warms up.
    times = [statistics.median(clock.milliseconds[first::2]) for first in (2, 3)]
    for name, own, peak, log in zip(
        ["stock", "grpojit"], times, clock.peaks[-2:], logs[-2:], strict=True
    ):
        print(
            f"step {name:8} {own:8.1f} ms  {own / times[0]:5.3f} of stock  peak {peak:5.2f} GiB"
            f"  loss {log['loss']:.5g}  grad norm {log['grad_norm']:.5g}"
        )
    return all(abs(logs[-1][name] / logs[-2][name] - 1) < 0.02 for name in ("loss", "grad_norm"))
