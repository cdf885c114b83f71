"""Two gloo ranks that train under each wrapper, for test_trl_distributed.py.

Usage: trl_ranks.py FOLDER, which holds the model, and gets the results.
"""

import contextlib
import copy
import datetime
import gc
import importlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
import trl
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl_steps import grouped_trainer, half_equal_rewards, step_logs
from trl_support import SETTINGS, counted_calls, enabled

import grpojit.trl


def zero(stage):
    return {
        "deepspeed": {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": "auto",
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": stage,
                # So that ZeRO-3 partitions even this tiny head, and its buffers are tiny too.
                "stage3_param_persistence_threshold": 0,
                "stage3_max_reuse_distance": 0,
                "reduce_bucket_size": 10000,
                "allgather_bucket_size": 10000,
            },
        }
    }


def fsdp(version, **config):
    return {
        "fsdp": True,
        "fsdp_config": {"version": version, "sync_module_states": False, **config},
    }


WRAPPERS = {
    "ddp": {},
    "fsdp1": fsdp(1),
    "fsdp2": fsdp(2),
    "fsdp2-head-unit": fsdp(2, transformer_layer_cls_to_wrap=["LlamaDecoderLayer", "Linear"]),
    "zero2": zero(2),
    "zero3": zero(3),
}


def uneven_rewards(prompts, completion_ids, trainer_state, **_):
    """In step 0 the second rank has nothing to learn, and in step 2 neither has."""
    step, rank = trainer_state.global_step, torch.distributed.get_rank()
    if (step, rank) == (0, 1) or step == 2:
        return [1.0] * len(prompts)
    return half_equal_rewards(prompts, completion_ids) if rank else [*map(sum, completion_ids)]


CASES = {
    # The old and the reference pass, and a gradient for every sequence.
    "reference": (SETTINGS | {"max_steps": 3}, ("stock", "enable", "hook")),
    "skipping": ({"max_steps": 4, "gradient_checkpointing": True}, ("stock", "trainer")),
}


def train(folder, wrapper, settings, run):
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    kind = trl.GRPOTrainer if run in ("stock", "enable") else grpojit.trl.GRPOTrainer
    small = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    settings = settings | small | {"use_cpu": wrapper == "ddp"} | copy.deepcopy(WRAPPERS[wrapper])
    trainer = grouped_trainer(folder, settings, kind, uneven_rewards)
    trainer.remove_callback(transformers.PrinterCallback)
    if run == "hook":
        # It changes nothing, but makes grpojit run the wrapped head for its logits.
        for model in trainer.model, trainer.ref_model:
            model.get_output_embeddings().register_forward_hook(lambda *_: None)
    with enabled() if run == "enable" else contextlib.nullcontext(), counted_calls() as calls:
        trainer.train()
    ids = torch.arange(3, 35)[None]
    with torch.no_grad():
        trained = trainer.model_wrapped(input_ids=ids, labels=ids, fused_lm_head=True)
    return {
        "logs": step_logs(trainer.state),
        "trained": trained.log_probs[0].tolist(),
        "heads": [name for name, count in calls.items() if count],
        "wrapper": type(trainer.model_wrapped).__name__,
    }


def run_on_the_cpu():
    """accelerate offers FSDP and DeepSpeed only with GPUs, though both run on a CPU."""
    choose = PartialState._prepare_backend
    PartialState._prepare_backend = lambda state, cpu, *rest: (
        choose(state, cpu, *rest) if cpu else ("gloo", DistributedType.MULTI_GPU)
    )
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    # DeepSpeed would compile an all-reduce of its own.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def main(rank, folder):
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank
    )
    for wrapper in WRAPPERS:
        results = {case: {} for case in CASES}
        for case, (settings, runs) in CASES.items():
            for run in runs:
                # A trainer leaves its choice of wrapper in the environment.
                with mock.patch.dict(os.environ):
                    results[case][run] = train(folder, wrapper, settings, run)
        Path(folder, f"{wrapper}-{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


run_on_the_cpu()
gc.freeze()
# Forked ranks share the imports, which take as long as the training.
torch.multiprocessing.start_processes(main, sys.argv[1:], nprocs=2, start_method="fork")
