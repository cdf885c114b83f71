"""Does in a fresh interpreter what a verl worker does, and saves the results for test_verl.py.

Usage: verl_worker.py FOLDER EXTERNAL_LIB...
It trains with each `external_lib` in turn, where an empty one is none.
"""

import functools
import gc
import sys
from types import SimpleNamespace

import torch
import transformers
import verl_cpu  # noqa: F401
from megatron.core import parallel_state
from step_workloads import Rollout

# As in a worker, the engines bind their functions before any config is read.
from verl.models.mcore import model_forward_1f1b_overlap, model_forward_fused
from verl.workers.config import ActorConfig
from verl.workers.utils.losses import ppo_loss
from verl_engines import make_batch, make_engine

ROLLOUT = Rollout([[5, 6, 7, 8]] * 3, [[9, 10], [11], [9, 12, 13]], [])


def train_step(folder, external_lib):
    model = {"external_lib": external_lib or None}
    engine = make_engine(folder, model, {"mixed_precision": {"param_dtype": "fp32"}})
    engine.initialize()
    settings = {"temperature": 0.7, "global_batch_size": 3, "max_token_len_per_gpu": 20}
    batch = make_batch(ROLLOUT, [1, -1, 0], **settings)
    batch["old_log_probs"] = batch["advantages"] * 0
    actor = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True)
    metrics = engine.train_batch(batch, functools.partial(ppo_loss, actor))["metrics"]
    return metrics["grad_norm"], metrics.get("grpojit/computed_tokens")


def megatron_step():
    """The step that ends Megatron's fused forward, on a tensor-parallel group of one rank."""
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(9, 1, 32), torch.randn(96, 32), torch.randint(96, (1, 9))
    output = model_forward_fused.fused_output_processor(
        hidden_states=hidden,
        output_layer=None,
        output_weight=weight,
        labels=labels,
        context=SimpleNamespace(temperature=0.7),
        config=SimpleNamespace(sequence_parallel=False),
    )
    every = (hidden[:, 0].double() @ weight.double().T / 0.7).log_softmax(-1)
    return {
        "got": output.log_probs,
        "want": every.gather(1, labels.T)[:, 0],
        "bound": [
            module.linear_cross_entropy.__module__
            for module in (model_forward_fused, model_forward_1f1b_overlap)
        ],
    }


def main(folder, *external_libs):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    results = {lib: train_step(folder, lib) for lib in external_libs}
    results["megatron"] = megatron_step()
    torch.save(results, f"{folder}/results.pt")
    torch.distributed.destroy_process_group()


# Each engine collects garbage, and would spend most of its time on what the imports hold.
gc.freeze()
main(*sys.argv[1:])
