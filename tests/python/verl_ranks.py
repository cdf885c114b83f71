"""Runs verl's engine on two CPU ranks, stock and then with the plug-in, for test_verl_engine.py.

Usage: verl_ranks.py FOLDER
"""

import datetime
import functools
import gc
import random
import sys
import warnings
from unittest import mock

import torch
import transformers
import verl_cpu  # noqa: F401
from step_workloads import Rollout
from verl.trainer.ppo import core_algos
from verl.utils import tensordict_utils
from verl.utils.metric import Metric
from verl.workers.config import ActorConfig, PolicyLossConfig
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import left_right_2_no_padding
from verl_engines import make_batch, make_engine, nested

import grpojit

VOCAB, SEQUENCES = 96, 12
MODEL_SETTINGS = "use_remove_padding", "use_fused_kernels"
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
MODELS = {
    "untied": transformers.LlamaConfig(tie_word_embeddings=False, **SIZES),
    "bias": transformers.PhiConfig(**SIZES),
    "softcap": transformers.Gemma2Config(final_logit_softcapping=2.0, head_dim=16, **SIZES),
    "scale": transformers.GraniteConfig(logits_scaling=4.0, tie_word_embeddings=True, **SIZES),
}
EAGER = {"override_config": {"attn_implementation": "eager"}}
LORA = {"lora_rank": 2, "target_modules": ["q_proj", "v_proj"]}
# Each engine's model, its model's and its own settings, and the cases that it runs.
ENGINES = {
    "untied": ("untied", {}, {}, None),
    "padded": ("bias", {"use_remove_padding": False}, {}, ["plain", "static", "geo_mean"]),
    "softcap": ("softcap", {"use_fused_kernels": True, **EAGER}, {}, ["plain", "geo_mean"]),
    "fsdp1": ("scale", {}, {"strategy": "fsdp"}, ["plain", "one-learns"]),
    "lora": ("untied", LORA, {"use_no_sync_for_gradient_accumulation": False}, ["plain"]),
    "head-adapter": ("scale", LORA | {"target_modules": ["q_proj", "lm_head"]}, {}, ["plain"]),
    "ulysses": ("untied", {}, {}, ["plain"]),
}
GEO_MEAN = PolicyLossConfig(loss_mode="geo_mean")
# The actor's settings, and the batch's.
CASES = {
    "old": (None, {"calculate_entropy": True}),
    "evaluated": ({"policy_loss": GEO_MEAN}, {}),
    "plain": ({}, {}),
    "static": ({"loss_agg_mode": "seq-mean-token-mean"}, {"use_dynamic_bsz": False}),
    "kl": ({"use_kl_loss": True, "kl_loss_coef": 0.3}, {"return_model_output": True}),
    "bonus": ({"entropy_coeff": 0.1}, {"calculate_entropy": True}),
    "left-right": ({"loss_agg_mode": "seq-mean-token-sum-norm"}, {"calculate_entropy": True}),
    "one-learns": ({}, {}),
    "none-learns": ({}, {}),
    "by-width": ({"loss_agg_mode": "seq-mean-token-sum-norm"}, {}),
    "one-rank-shifted": ({}, {}),
    "reads-logits": ({}, {"calculate_sum_pi_squared": True, "temperature": 1.0}),
    "geo_mean": ({"policy_loss": GEO_MEAN}, {"return_model_output": True}),
    **{
        mode: ({"policy_loss": PolicyLossConfig(loss_mode=mode, dro_beta=0.5)}, {})
        for mode in ("gspo", "sapo", "cispo", "dro", "dppo_kl")
    },
}


def in_left_right_padding(batch):
    """As verl's older trainer sends it."""

    def padded(name, side):
        return torch.nn.utils.rnn.pad_sequence(batch[name].unbind(), True, padding_side=side)

    for name, value in list(batch.items()):
        if getattr(value, "is_nested", False):
            batch[name] = padded(name, "left" if name == "prompts" else "right")
    batch["input_ids"] = torch.cat([batch["prompts"], batch["responses"]], 1)
    batch["attention_mask"] = (batch["input_ids"] != 0).long()
    batch["position_ids"] = batch["attention_mask"].cumsum(1) - 1
    return left_right_2_no_padding(batch)


def batch_of(case, rank, ranks):
    """Three groups, each split over the ranks. The last has no advantage."""
    source = random.Random(0)
    torch.manual_seed(rank)

    def ids(length):
        return source.choices(range(1, VOCAB), k=length)

    system = ids(4)
    prompts = [prompt for length in (12, 9, 15) for prompt in [system + ids(length)] * 4]
    responses = [ids(source.randint(1, 7)) for _ in prompts]
    responses[2], responses[4] = responses[0], responses[6] + ids(2)
    # The same width on every rank.
    responses[8], responses[9] = ids(9), ids(9)
    advantages = [source.gauss(0, 1) for _ in range(8)] + [0] * 4
    if case.endswith("-learns"):
        advantages = [case == "one-learns"] + [0] * (SEQUENCES - 1)
    own = slice(rank, None, ranks)
    batch = make_batch(
        Rollout(prompts[own], responses[own], []),
        advantages[own],
        temperature=0.7,
        global_batch_size=SEQUENCES,
        max_token_len_per_gpu=50,
        micro_batch_size_per_gpu=2,
    )
    for name, mean in ("old_log_probs", -5), ("ref_log_prob", -5), ("rollout_is_weights", 3):
        batch[name] = nested([torch.randn(len(line)) + mean for line in responses[own]])
    # A tool's output, in the middle of a response.
    masks = [torch.arange(len(line)).ne(2).long() for line in responses[own]]
    batch["response_mask"] = batch["loss_mask"] = nested(masks)
    if case == "one-rank-shifted":
        batch["position_ids"] = batch["position_ids"] + 3 * rank
    tensordict_utils.assign_non_tensor(batch, **CASES[case][1])
    return in_left_right_padding(batch) if case == "left-right" else batch


def reading_logits(loss, model_output, **keywords):
    """Its last term's backward needs the logits after that of the log-probs has run."""
    value, metrics = loss(model_output=model_output, **keywords)
    return value + model_output["sum_pi_squared"].values().sum(), metrics


def run(engine, case):
    ranks = engine.get_data_parallel_size()
    batch = batch_of(case, torch.distributed.get_rank() % ranks, ranks)
    settings = {name: getattr(engine.model_config, name) for name in MODEL_SETTINGS}
    tensordict_utils.assign_non_tensor(batch, **settings)
    backward_tokens, actor = [], CASES[case][0]

    def count(_, inputs):
        if torch.is_grad_enabled():
            backward_tokens.append(inputs[0].numel())

    config = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True, **actor or {})
    loss = None if actor is None else functools.partial(ppo_loss, config=config)
    loss = functools.partial(reading_logits, loss) if case == "reads-logits" else loss
    trains = case not in ("old", "evaluated")
    with (
        engine.train_mode() if trains else engine.eval_mode(),
        warnings.catch_warnings(record=True) as caught,
        engine.module.get_input_embeddings().register_forward_pre_hook(count),
    ):
        output, gradients = (engine.train_batch if trains else engine.infer_batch)(batch, loss), {}
        if trains:
            gradients = {
                name: getattr(each.grad, "full_tensor", each.grad.clone)()
                for name, each in engine.module.named_parameters()
                if each.requires_grad
            }
    metrics = {
        name: x.values if isinstance(x, Metric) else x for name, x in output["metrics"].items()
    }
    return {
        "share": metrics.pop("grpojit/computed_tokens", [None])[0],
        "backward_tokens": sum(backward_tokens),
        "warnings": [str(each.message) for each in caught if "grpojit" in str(each.message)],
        "tensors": {
            **{name: torch.tensor(x) for name, x in (metrics | {"loss": output["loss"]}).items()},
            **{name: x.values() for name, x in output["model_output"].items()},
            **gradients,
        },
    }


def engine_named(folder, name, external_lib):
    model, model_settings, settings, _ = ENGINES[name]
    # Stock is right only without its fused kernels.
    more = {"external_lib": external_lib} if external_lib else {"use_fused_kernels": False}
    settings = settings | {"mixed_precision": {"param_dtype": "fp32"}}
    if name == "ulysses":
        settings["ulysses_sequence_parallel_size"] = 2
    engine = make_engine(f"{folder}/{model}", model_settings | more, settings)
    torch.manual_seed(0)
    engine.initialize()
    with torch.no_grad():
        for name, parameter in engine.module.named_parameters():
            if "lora_B" in name or "lm_head.bias" in name:
                parameter.to_local().normal_()
    return engine


def error_of_a_changed_loss(folder):
    def by_micro_batch(loss_mat, loss_mask, **_):
        return (loss_mat * loss_mask).sum() / loss_mask.sum()

    with mock.patch.object(core_algos, "agg_loss", by_micro_batch):
        try:
            run(engine_named(folder, "untied", "grpojit.verl_plugin"), "plain")
        except RuntimeError as error:
            return str(error)


def error_of_a_sharded_head(rank):
    """Of the gradient of a head that verl reads without calling it, as other engines do."""
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(32, VOCAB, bias=False), torch.randn(2, 9, 32)
    ids = torch.randint(VOCAB, (2, 9))
    loss = head(hidden).log_softmax(-1).gather(-1, ids[..., None]).sum() / 2
    (want,) = torch.autograd.grad(loss, head.weight)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    torch.distributed.fsdp.fully_shard(head, mesh=mesh)
    grpojit.verl.FusedLinearForPPO()(hidden[rank], head.weight, ids[rank])[0].sum().backward()
    return ((head.weight.grad.full_tensor() - want).norm() / want.norm()).item()


def main(rank, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank
    )
    results = {}
    for external_lib in None, "grpojit.verl_plugin":
        for name, (*_, cases) in ENGINES.items():
            engine = engine_named(folder, name, external_lib)
            for case in CASES if cases is None else cases:
                results.setdefault((name, case), []).append(run(engine, case))
    errors = error_of_a_changed_loss(folder), error_of_a_sharded_head(rank)
    torch.save((results, *errors), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


for name, config in MODELS.items():
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(f"{sys.argv[1]}/{name}")
# Each engine collects garbage, and would spend most of its time on what the imports hold.
gc.freeze()
# Forked ranks share the imports, which take as long as the training.
torch.multiprocessing.start_processes(main, sys.argv[1:], nprocs=2, start_method="fork")
