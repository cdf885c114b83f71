"""Does in a fresh interpreter what a verl worker does, and saves the results for test_verl.py.

Usage: verl_worker.py FOLDER EXTERNAL_LIB...
It trains with each `external_lib` in turn, where an empty one is none.
"""

import functools
import gc
import itertools
import sys
from types import SimpleNamespace

import torch
import transformers
from megatron.core import parallel_state
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class Processor(PlatformCUDA):
    """verl has no platform for a CPU."""

    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return "cpu"


set_platform(Processor())
# If TRL is there, verl imports from it what only an older one has.
sys.modules["trl"] = None

# As in a worker, the engines bind their functions before any config is read.
from verl.models.mcore import model_forward_1f1b_overlap, model_forward_fused  # noqa: E402
from verl.trainer.config import CheckpointConfig  # noqa: E402
from verl.utils import tensordict_utils  # noqa: E402
from verl.utils.config import omega_conf_to_dataclass  # noqa: E402
from verl.workers.config import ActorConfig, FSDPEngineConfig, FSDPOptimizerConfig  # noqa: E402
from verl.workers.engine import FSDPEngineWithLMHead  # noqa: E402
from verl.workers.utils.losses import ppo_loss  # noqa: E402

import grpojit  # noqa: E402

PROMPTS, RESPONSES = [3, 5, 2], [6, 4, 7]
BACKENDS = [None, "torch", "triton"]
# Whether sequences are packed, and whether the entropy is wanted. Without it, verl lets the
# gradient overwrite the logits.
BATCHES = [(True, True), (True, False), (False, True)]


def rollout(**settings):
    torch.manual_seed(0)

    def each(lengths, make):
        return torch.nested.as_nested_tensor([make(n) for n in lengths], layout=torch.jagged)

    prompts, responses = (each(n, lambda n: torch.randint(96, (n,))) for n in (PROMPTS, RESPONSES))
    ids = [torch.cat(pair) for pair in zip(prompts.unbind(), responses.unbind(), strict=True)]
    batch = TensorDict(
        prompts=prompts,
        responses=responses,
        input_ids=torch.nested.as_nested_tensor(ids, layout=torch.jagged),
        position_ids=each(map(len, ids), torch.arange),
        loss_mask=each(RESPONSES, torch.ones),
        response_mask=each(RESPONSES, torch.ones),
        advantages=each(RESPONSES, torch.randn),
        old_log_probs=each(RESPONSES, lambda n: torch.randn(n) - 6),
        ref_log_prob=each(RESPONSES, lambda n: torch.randn(n) - 6),
        batch_size=[len(ids)],
    )
    tensordict_utils.assign_non_tensor(
        batch,
        temperature=0.7,
        global_batch_size=len(ids),
        micro_batch_size_per_gpu=len(ids),
        use_dynamic_bsz=False,
        return_model_output=True,
        **settings,
    )
    return batch


def train_step(folder, external_lib, backend, packed, entropy):
    settings = {"use_fused_kernels": backend is not None, "use_remove_padding": packed}
    model = {
        "_target_": "verl.workers.config.HFModelConfig",
        "path": folder,
        "external_lib": external_lib,
        "load_tokenizer": False,
        "override_config": {"attn_implementation": "sdpa"},
        "fused_kernel_options": {"impl_backend": backend},
    }
    engine = FSDPEngineWithLMHead(
        omega_conf_to_dataclass(OmegaConf.create(model | settings)),
        FSDPEngineConfig(
            strategy="fsdp2", use_torch_compile=False, mixed_precision={"param_dtype": "fp32"}
        ),
        FSDPOptimizerConfig(),
        CheckpointConfig(),
    )
    engine.initialize()
    actor = ActorConfig(
        strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, use_kl_loss=True, entropy_coeff=0.1
    )
    before = sum(grpojit.counters()["calls_by_route"].values())
    output = engine.forward_backward_batch(
        rollout(calculate_entropy=entropy, **settings), functools.partial(ppo_loss, actor)
    )
    return {
        "calls": sum(grpojit.counters()["calls_by_route"].values()) - before,
        "tensors": {
            "loss": torch.tensor(output["loss"]),
            **{name: values.values() for name, values in output["model_output"].items()},
            **{name: each.grad.full_tensor() for name, each in engine.module.named_parameters()},
        },
    }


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
    # Under FSDP2, verl's own fused forward fails on a head that is not tied.
    config = transformers.LlamaConfig(
        vocab_size=96, num_hidden_layers=1, initializer_range=0.5, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    plain_forward = transformers.LlamaForCausalLM.forward
    results = {lib: {} for lib in external_libs}
    for lib, backend, (packed, entropy) in itertools.product(external_libs, BACKENDS, BATCHES):
        # verl's engine takes the Triton backend only when packed, and its own needs a GPU.
        if backend != "triton" or (packed and "grpojit.verl_plugin" in sys.modules):
            results[lib][backend, packed, entropy] = train_step(
                folder, lib or None, backend, packed, entropy
            )
        # verl puts its fused forward on the class.
        transformers.LlamaForCausalLM.forward = plain_forward
    results["megatron"] = megatron_step()
    torch.save(results, f"{folder}/results.pt")


# Each engine collects garbage, and would spend most of its time on what the imports hold.
gc.freeze()
main(*sys.argv[1:])
