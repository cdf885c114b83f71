"""Runs verl's own GRPO trainer under Ray on two CPU workers, stock and then with the plug-in.

Only the rollout server is a stand-in. It fails if the runs' metrics or last weights differ. Any
arguments are further settings of verl's, for both runs.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

# Before Ray is imported. With the first, it takes the loopback address and looks for no other.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_OFFLINE="1",
    VERL_USE_EXTERNAL_MODULES="verl_cpu,verl_rollout",
    PYTHONPATH=os.pathsep.join(sys.path),
)

import hydra
import pandas
import ray
import tokenizers
import torch
import transformers
from verl.trainer import main_ppo

STEPS, PROMPTS, GROUP_SIZE, TOLERANCE = 4, 4, 4, 1e-4
WORDS = ["pad", "end", *(f"w{number}" for number in range(14))]
SHOWN = ("critic/score/mean", "actor/entropy", "actor/pg_loss", "actor/grad_norm")
# Ties in length leave the order of a batch to chance, and with it the means over micro-batches.
COMPARED = (*SHOWN, "actor/loss", "actor/lr", "response_length/mean", "critic/advantages/mean")
SHARE = "actor/grpojit/computed_tokens"


def prepare(folder: Path) -> None:
    """A tiny model with an untied head, and prompts of which every fourth cannot be answered."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "pad")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end", chat_template=template
    ).save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
        eos_token_id=WORDS.index("end"),
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    source = random.Random(0)
    system = {"role": "system", "content": " ".join(source.choices(WORDS[2:], k=12))}
    rows = [
        {
            "data_source": "words",
            "prompt": [
                system,
                {"role": "user", "content": " ".join(source.choices(WORDS[2:], k=9))},
            ],
            "reward_model": {"ground_truth": "w3 w4 w5" if index % 4 else "none"},
            "extra_info": {"index": index},
        }
        for index in range(STEPS * PROMPTS)
    ]
    pandas.DataFrame(rows).to_parquet(folder / "prompts.parquet")


def settings(folder: Path) -> list[str]:
    in_fp32 = "fsdp_config.mixed_precision={param_dtype:fp32}"
    worker = f"""
        model.path={folder}/model +model.override_config.attn_implementation=sdpa
        actor.strategy=fsdp2 actor.optim.lr=5e-4 actor.ppo_mini_batch_size={PROMPTS}
        actor.ppo_epochs=2 actor.use_dynamic_bsz=True actor.ppo_max_token_len_per_gpu=70
        actor.fsdp_config.use_torch_compile=False +actor.{in_fp32}
        ref.fsdp_config.use_torch_compile=False ref.fsdp_config.model_dtype=fp32 +ref.{in_fp32}
        rollout.name=stand_in rollout.n={GROUP_SIZE} rollout.temperature=0.8
        rollout.tensor_model_parallel_size=2 rollout.agent.num_workers=1
        rollout.calculate_log_probs=True
    """
    others = f"""
        algorithm.adv_estimator=grpo data.train_files={folder}/prompts.parquet
        data.val_files={folder}/prompts.parquet data.train_batch_size={PROMPTS} data.shuffle=False
        data.max_prompt_length=32 data.max_response_length=10 data.dataloader_num_workers=0
        reward.num_workers=1 reward.custom_reward_function.path=pkg://verl_rollout
        transfer_queue.backend.SimpleStorage.num_data_storage_units=1
        trainer.device=cpu trainer.n_gpus_per_node=2 trainer.nnodes=1 trainer.logger=[file]
        trainer.val_before_train=False trainer.total_epochs=1 trainer.resume_mode=disable
    """
    prefixed = [f"{'+' * (s[0] == '+')}actor_rollout_ref.{s.lstrip('+')}" for s in worker.split()]
    return prefixed + others.split()


def train(folder: Path, more: list[str]) -> tuple[list[dict[str, float]], dict[str, Any]]:
    """Each step's metrics, and the last weights."""
    os.environ["VERL_FILE_LOGGER_PATH"] = str(log := folder / "metrics.jsonl")
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", settings(folder) + more)
    try:
        # Even with the dashboard and the statistics off, its process asks which cloud it is in.
        # So would the search for TPUs. The GPUs are only counts that verl's scheduling asks for.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(
                "local",
                num_cpus=16,
                num_gpus=2,
                resources={"TPU": 0},
                object_store_memory=200 << 20,
                include_dashboard=False,
                _node_ip_address="127.0.0.1",
                _system_config={"prestart_worker_first_driver": False},
            )
        main_ppo.main(config)
    finally:
        ray.shutdown()
    metrics = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    return metrics, torch.load(folder / "model/rollout.pt")[1]


def main(more: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
        first = transformers.LlamaForCausalLM.from_pretrained(folder / "model").state_dict()
        stock, stock_weights = train(folder, more)
        plugin = "actor_rollout_ref.model.external_lib=grpojit.verl_plugin"
        ours, our_weights = train(folder, [*more, plugin])

    print("step", *(f"{name:>23}" for name in SHOWN), "  computed tokens")
    for step, (want, got) in enumerate(zip(stock, ours, strict=True), 1):
        pairs = (f"{want[name]:11.7f} {got[name]:11.7f}" for name in SHOWN)
        print(f"{step:4}", *pairs, f"{got[SHARE]:7.3f}")
    metric_error = max(
        abs(got[name] - want[name])
        for want, got in zip(stock, ours, strict=True)
        for name in COMPARED
    )

    def distance(weights: dict[str, Any]) -> float:
        return float(sum((weights[k] - x).square().sum() for k, x in stock_weights.items()) ** 0.5)

    weight_error = distance(our_weights) / distance(first)
    print(f"Each pair is stock's and ours. The metrics differ by at most {metric_error:.1e},")
    print(f"and the last weights by {weight_error:.1e} of the distance that they moved.")
    shares = all(got[SHARE] < 1 for got in ours)
    return len(ours) == STEPS and shares and max(metric_error, weight_error) < TOLERANCE


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
