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
import trl
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl_runs import history, make_trainer
from trl_support import SETTINGS, TOKENIZER, counted_calls, enabled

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


def train(folder, wrapper, run):
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    kind = trl.GRPOTrainer if run in ("stock", "enable") else grpojit.trl.GRPOTrainer
    settings = {"max_steps": 3, "max_completion_length": 5, "use_cpu": wrapper == "ddp"}
    settings |= SETTINGS | WRAPPERS[wrapper]
    trainer = make_trainer(kind, folder, TOKENIZER, copy.deepcopy(settings))
    if run == "hook":
        # It changes nothing, but makes grpojit run the wrapped head for its logits.
        for model in trainer.model, trainer.ref_model:
            model.get_output_embeddings().register_forward_hook(lambda *_: None)
    with enabled() if run == "enable" else contextlib.nullcontext(), counted_calls() as calls:
        steps = history(trainer)
    return {"steps": steps, "calls": calls, "wrapper": type(trainer.model_wrapped).__name__}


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
        results = {}
        for run in "stock", "enable", "trainer", "hook":
            # A trainer leaves its choice of wrapper in the environment.
            with mock.patch.dict(os.environ):
                results[run] = train(folder, wrapper, run)
        Path(folder, f"{wrapper}-{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


run_on_the_cpu()
gc.freeze()
# Forked ranks share the imports, which take as long as the training.
torch.multiprocessing.start_processes(main, sys.argv[1:], nprocs=2, start_method="fork")
