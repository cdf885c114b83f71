"""Times TRL's own head and grpojit's on a GPU.

python tools/peers/trl_speed.py steps  # whole GRPO steps of models with random weights
python tools/peers/trl_speed.py head   # the head of those steps alone

A random model's policy is flat, and a gradient tolerance saves nothing there. With --rollout, a
model of SmolLM2-360M's shape gets that file's head, and its hidden states in place of its own.
"""

import argparse
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
import transformers
import trl
from contenders import TOLERANCE
from torch import Tensor
from trl.trainer import utils
from trl_runs import history, make_trainer, numbered_tokenizer
from workloads import DEVICE, Workload, real_workload, replay_supports

import grpojit.trl

VOCAB, COMPLETIONS, COMPLETION_LENGTH = 151936, 8, 1024
SIZE_NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
# Qwen2.5's two, and SmolLM2's.
SIZES = {
    "0.5B": (896, 4864, 24, 14, 2),
    "1.5B": (1536, 8960, 28, 12, 2),
    "360M": (960, 2560, 32, 15, 5),
}
REAL_SIZE = "360M"
SETUPS = ["full", "full-checkpointed", "LoRA", "LoRA-checkpointed"]


class Turn(NamedTuple):
    name: str
    # Those of `enable`, and None for TRL's own head.
    options: dict[str, Any] | None
    has_support: bool = False


def list_turns(limit: int | None, *, peaked: bool, supports: bool) -> list[Turn]:
    ours: dict[str, Any] = {"workspace_limit": limit}
    turns = [Turn("stock", None), Turn("enable()", ours)]
    if peaked:
        # A tolerance also lifts the memory limit, so this shows how much is owed to that.
        turns.append(Turn("enable(), 4 GiB", {"workspace_limit": 4 << 30}))
        turns.append(Turn("enable(), tolerance", ours | {"gradient_tolerance": TOLERANCE}))
    if supports:
        turns += [Turn("stock, support", None, True), Turn("enable(), support", ours, True)]
    return turns


class TakeTurns(transformers.TrainerCallback):
    """Gives the steps of one run to each head in turn, so that all meet the same card and host."""

    def __init__(self, turns: list[Turn], rounds: int) -> None:
        # Each is enabled once, as in a real run, since each `enable` checks the model anew.
        self.heads = {}
        for turn in turns:
            if turn.options is not None:
                grpojit.trl.enable(**turn.options)
                self.heads[turn.name] = grpojit.trl._enabled
        # Every other round is in reverse. The first one compiles, and is not timed.
        self.turns = [turn for i in range(1 + rounds) for turn in turns[:: (-1) ** i]]
        self.steps: list[tuple[float, float]] = []

    @property
    def turn(self) -> Turn:
        return self.turns[len(self.steps)]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        grpojit.trl._enabled = self.heads.get(self.turn.name)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        milliseconds = (time.perf_counter() - self.start) * 1e3
        self.steps.append((milliseconds, torch.cuda.max_memory_allocated() / 2**20))

    def report(self, label: str, held_mebibytes: float = 0) -> bool:
        """Prints each head's times and peak. True if `enable()` is faster, in no more memory."""
        best = {}
        for name in dict.fromkeys(turn.name for turn in self.turns):
            own = [
                step for turn, step in zip(self.turns, self.steps, strict=True) if turn.name == name
            ]
            times, peaks = zip(*own[1:], strict=True)
            best[name] = min(times), max(peaks) - held_mebibytes
            print(
                f"{label:24} {name:20} {min(times):6.1f} ms (median"
                f" {statistics.median(times):6.1f}, slowest {max(times):6.1f})"
                f" {best[name][1]:6.0f} MiB",
                flush=True,
            )
        return all(
            ours <= stock for ours, stock in zip(best["enable()"], best["stock"], strict=True)
        )


class ReplayingTrainer(trl.GRPOTrainer):
    """Every step trains on the same completions, and if `real` is set, on its hidden states."""

    clock: TakeTurns
    real: Workload | None = None
    supports: Tensor | None = None

    def compute_loss(self, model: Any, inputs: dict[str, Any], **keywords: Any) -> Any:
        if self.supports is None:
            self._prepare_replay(inputs["completion_ids"])
        # With no old log-probs no token is clipped, and so none is skipped.
        inputs = inputs | {"old_per_token_logps": None}
        if self.clock.turn.has_support:
            # TRL takes these only from vLLM.
            inputs["sampling_mask"] = self.supports
        return super().compute_loss(model, inputs, **keywords)

    def _prepare_replay(self, ids: Tensor) -> None:
        offsets = torch.arange(1, 128, device=ids.device) * 97
        vocab = self.model.config.vocab_size
        self.supports = replay_supports(ids, (ids[..., None] + offsets) % vocab)
        if self.real is None:
            return
        # TRL has shuffled the completions.
        order = (ids[:, None] == self.real.token_ids).all(-1).byte().argmax(-1)
        recorded = self.real.hidden.detach()[order]

        def substitute(_norm: Any, _inputs: Any, own: Tensor) -> Tensor:
            values = own.detach().clone()
            values[:, -recorded.shape[1] - 1 : -1] = recorded
            return values + (own - own.detach())

        self.model.get_decoder().norm.register_forward_hook(substitute)


def random_model(size: str, dtype: torch.dtype, real: Workload | None) -> Any:
    config = transformers.Qwen2Config(
        vocab_size=len(real.weight) if real else VOCAB,
        tie_word_embeddings=True,
        **dict(zip(SIZE_NAMES, SIZES[size], strict=True)),
    )
    if real and real.weight.shape[1] != config.hidden_size:
        raise SystemExit(f"the rollout's hidden size must be {config.hidden_size}")
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if real:
        model.lm_head.weight.detach().copy_(real.weight.detach())
    return model


def time_run(given: argparse.Namespace, size: str, setup: str, real: Workload | None) -> bool:
    """Times the steps that reuse a rollout, since sampling is the same work for every head."""
    ids = real.token_ids if real else torch.randint(3, VOCAB, (COMPLETIONS, COMPLETION_LENGTH))
    turns = list_turns(given.workspace_limit, peaked=real is not None, supports=True)
    clock = TakeTurns(turns, given.rounds)
    settings = {
        "use_cpu": DEVICE == "cpu",
        "bf16": True,
        "gradient_checkpointing": setup.endswith("checkpointed"),
        "per_device_train_batch_size": len(ids),
        "num_generations": len(ids),
        "max_completion_length": ids.shape[1],
        "num_iterations": len(clock.turns),
        "max_steps": len(clock.turns),
        # Every step is then the same work.
        "learning_rate": 0.0,
    }
    rollout = {
        "prompt_ids": [[2] * 32] * len(ids),
        "completion_ids": ids.tolist(),
        "logprobs": None,
    }
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = random_model(size, getattr(torch, given.dtype), real)
    trainer = make_trainer(
        ReplayingTrainer,
        model,
        numbered_tokenizer(model.config.vocab_size),
        settings,
        rollout_func=lambda _prompts, _trainer: rollout,
        callbacks=[clock],
        peft_config=adapters if setup.startswith("LoRA") else None,
    )
    trainer.clock, trainer.real = clock, real
    steps = list(zip(clock.turns, history(trainer), strict=True))
    for has_support in (False, True):
        norms = [step["grad_norm"] for turn, step in steps if turn.has_support == has_support]
        if not max(norms) < 1.02 * min(norms):
            raise RuntimeError(f"the heads disagree: the gradient norms are {norms}")
    if real:
        print(f"{size} {setup}: the policy's entropy is {steps[0][1]['entropy']:.2f}")
    return clock.report(f"{size} {setup}")


def time_steps(given: argparse.Namespace, size: str, real: Workload | None) -> Iterator[bool]:
    for setup in given.setups:
        yield time_run(given, size, setup, real)
        gc.collect()


def time_heads(given: argparse.Namespace, size: str, real: Workload | None) -> Iterator[bool]:
    """A forward and backward. The peak is that above the inputs, and includes their gradients."""
    if real:
        hidden, weight, ids = real.hidden.flatten(0, 1), real.weight, real.token_ids.flatten()
    else:
        width = SIZES[size][0]
        hidden = torch.randn(COMPLETIONS * COMPLETION_LENGTH, width, device=DEVICE)
        weight = torch.randn(VOCAB, width, device=DEVICE) / width**0.5
        ids = torch.randint(VOCAB, (len(hidden),), device=DEVICE)
    hidden, weight = (each.detach().to(getattr(torch, given.dtype)) for each in (hidden, weight))
    for trained in (True, False):
        head = hidden.requires_grad_(), weight.requires_grad_(trained), None, ids
        settings = 1.0, utils._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy",)
        turns = list_turns(given.workspace_limit, peaked=real is not None, supports=False)
        clock = TakeTurns(turns, given.rounds)
        for _ in clock.turns:
            clock.on_step_begin()
            with torch.autocast(DEVICE, torch.bfloat16):
                scores = utils._ChunkedLogProbFunction.apply(*head, *settings)
            scores[0].sum().backward()
            clock.on_step_end()
            scores = hidden.grad = weight.grad = None
        label = f"{size} {'trained' if trained else 'frozen'}"
        yield clock.report(label, torch.cuda.memory_allocated() / 2**20)


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    qwens = [size for size in SIZES if size != REAL_SIZE]
    parser.add_argument("run", choices=["steps", "head"])
    parser.add_argument("--sizes", nargs="*", choices=qwens, default=qwens)
    parser.add_argument("--rollout", type=Path, help="of SmolLM2-360M, at its own hidden size")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=8, help="timed steps for each head")
    parser.add_argument("--workspace-limit", type=int, help="in bytes, for `enable`")
    given = parser.parse_args(arguments)
    print(f"{torch.cuda.get_device_name()}, {given.dtype} weights under bf16 autocast")
    models: dict[str, Workload | None] = dict.fromkeys(given.sizes)
    if given.rollout:
        models[REAL_SIZE] = real_workload(given.rollout)
    run = {"steps": time_steps, "head": time_heads}[given.run]
    return all(list(itertools.chain.from_iterable(run(given, *model) for model in models.items())))


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
