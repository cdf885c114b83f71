"""Times updates of verl's FSDP2 engine on one GPU, stock against the plug-in, with no Ray.

The two take turns on one model with random weights, at a learning rate of 0. Stock has its padding
removed, and FlashAttention-2. PyTorch's FlashAttention-2 stands in for the flash_attn package, and
grpojit's in-place `logprobs` for that package's cross-entropy.

It fails if their gradient norms differ, or if the plug-in misses a target.
"""

import argparse
import contextlib
import functools
import gc
import statistics
import sys
import tempfile
import time
from typing import Any
from unittest import mock

import torch

if not torch.cuda.is_available():
    import verl_cpu  # noqa: F401

import transformers
from flash_stand_in import use_flash
from step_workloads import GROUP_SIZE, SIZES, TINY_SHRINK, WORKLOADS
from verl.workers.config import ActorConfig
from verl.workers.engine import FSDPEngine
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import response_from_nested
from verl_engines import make_batch, make_engine

import grpojit.verl

# The most that the plug-in may take of stock's update, at 1.5B.
TARGETS = {"short": 0.58, "reasoning": 0.80, "context": 0.22, "agent": 0.36}
ON_GPU = torch.cuda.is_available()


def random_model(config: Any, torch_dtype: Any, **_: Any) -> Any:
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch_dtype)
    use_flash(model)
    return model


def random_engine(folder: str, size: str) -> Any:
    sizes = SIZES[size]
    config = transformers.Qwen3Config(
        tie_word_embeddings=True, architectures=["Qwen3ForCausalLM"], **sizes
    )
    config.save_pretrained(folder)
    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
    # If TRL is there, verl imports from it what only an older one has.
    sys.modules["trl"] = None  # type: ignore[assignment]
    torch.manual_seed(0)
    engine = make_engine(
        folder,
        {"external_lib": "grpojit.verl_plugin"},
        {"use_no_sync_for_gradient_accumulation": False},
    )
    with mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", random_model):
        engine.initialize()
    return engine


def batch_of(engine: Any, label: str, vocab: int, shrink: int, max_tokens: int | None) -> Any:
    rollout = WORKLOADS[label].draw(vocab, shrink)
    rewards = torch.tensor(rollout.rewards).view(-1, GROUP_SIZE)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    batch = make_batch(
        rollout,
        advantages.flatten().tolist(),
        temperature=1.0,
        global_batch_size=rewards.numel(),
        use_dynamic_bsz=max_tokens is not None,
        max_token_len_per_gpu=max_tokens,
        micro_batch_size_per_gpu=WORKLOADS[label].micro_batch,
    )
    with engine.eval_mode():
        old = engine.infer_batch(batch)["model_output"]["log_probs"].cpu()
    batch["old_log_probs"] = response_from_nested(old, batch["response_mask"])
    return batch


def update(engine: Any, batch: Any, is_stock: bool) -> dict[str, Any]:
    actor = ActorConfig(strategy="fsdp2", rollout_n=GROUP_SIZE, use_dynamic_bsz=True)
    with contextlib.ExitStack() as stack:
        if is_stock:
            stock = functools.partial(FSDPEngine.forward_backward_batch, engine)
            stack.enter_context(mock.patch.object(engine, "forward_backward_batch", stock))
            in_place = grpojit.verl.logprobs_from_logits
            stack.enter_context(mock.patch.object(transformer_impl, in_place.__name__, in_place))
        stack.enter_context(engine.train_mode())
        if ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        metrics = engine.train_batch(batch.copy(), functools.partial(ppo_loss, actor))["metrics"]
        if ON_GPU:
            torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0
        return {"ms": (time.perf_counter() - start) * 1e3, "peak": peak, **metrics}


def compare(engine: Any, label: str, batch: Any, rounds: int, target: float | None) -> list[str]:
    # One layer meets every shape and kernel of the update, for a fraction of its time.
    with mock.patch.object(engine.module.config, "num_hidden_layers", 1):
        for is_stock in True, False:
            update(engine, batch, is_stock)
    runs: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
    # Every other round is in reverse, since a card slows as it warms.
    for number in range(rounds):
        for is_stock in (True, False)[:: (-1) ** number]:
            runs[is_stock].append(update(engine, batch, is_stock))
    times = [statistics.median(run["ms"] for run in each) for each in runs.values()]
    stock, ours, ratio = runs[True][0], runs[False][0], times[1] / times[0]
    print(
        f"{label:10}{times[0]:9.0f}{times[1]:9.0f}{ratio:7.3f}{target or '':7}"
        f"{ours['grpojit/computed_tokens'][0]:8.3f}{stock['peak']:7.1f}{ours['peak']:6.1f}"
        f"{stock['grad_norm']:11.5g}{ours['grad_norm']:10.5g}",
        flush=True,
    )
    faults = [f"{label}: the target is missed"] if target and ratio > target else []
    # The gradients come from bf16 products.
    if not abs(ours["grad_norm"] - stock["grad_norm"]) < 0.02 * stock["grad_norm"]:
        faults.append(f"{label}: the gradient norms differ")
    return faults


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--size", choices=SIZES, default="1.5B" if ON_GPU else "tiny")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=1, help="timed updates for each side")
    parser.add_argument("--max-tokens", type=int, help="a dynamic batch size, not the workload's")
    given = parser.parse_args(arguments)
    vocab, shrink = SIZES[given.size]["vocab_size"], TINY_SHRINK if given.size == "tiny" else 1
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        engine = random_engine(folder, given.size)
        if ON_GPU:
            # The allocator keeps this, as it would keep the memory of a run's earlier steps.
            torch.empty(torch.cuda.mem_get_info()[0] * 3 // 4, dtype=torch.uint8, device="cuda")
        # A few tokens through all the layers make AdamW's state, and run the one-time checks.
        few = batch_of(engine, "short", vocab, TINY_SHRINK, None)
        for is_stock in True, False:
            update(engine, few, is_stock)
        # Else a collection that walks all of transformers would fall into some update.
        gc.freeze()
        print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, {given.size}")
        print(
            "           stock ms  ours ms  ratio target  tokens     peak GiB       gradient norms"
        )
        for label in given.workloads:
            batch = batch_of(engine, label, vocab, shrink, given.max_tokens)
            target = TARGETS.get(label) if given.size == "1.5B" and not given.max_tokens else None
            faults += compare(engine, label, batch, given.rounds, target)
        torch.distributed.destroy_process_group()
    print(*faults, sep="\n")
    return not faults


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
