"""The table in docs/objectives.md, against TRL's own losses and advantages from its own configs."""

import math

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from support import assert_near, make_batch

import grpojit

LOSS_TYPES = ["dapo", "bnpo", "grpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"]
SAMPLER_MODES = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
ITEMS_IN_GENERATION = 333


def settings_of(config, accumulation_steps):
    settings = {
        "loss_type": config.loss_type,
        "importance_sampling_level": config.importance_sampling_level,
        "epsilon_low": config.epsilon,
        "epsilon_high": config.epsilon if config.epsilon_high is None else config.epsilon_high,
        "log_ratio_min": -math.inf,
        "log_ratio_max": math.inf,
        "token_level_kl_correction": True,
        "entropy_aggregation": "micro_batch_token_mean",
        "vespo_drop_zero_weights": True,
        "loss_scale": 1 / accumulation_steps,
    }
    if config.loss_type in ("dapo", "cispo", "vespo"):
        settings["num_items_in_batch"] = ITEMS_IN_GENERATION
        settings["world_size"] = config.world_size * config.steps_per_generation
    namesakes = """delta beta use_bias_correction_kl entropy_coef top_entropy_quantile
        off_policy_mask_threshold max_completion_length sapo_temperature_pos sapo_temperature_neg
        vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg"""
    return settings | {name: getattr(config, name) for name in namesakes.split()}


def sampler_settings_of(config):
    level, correction = config.vllm_importance_sampling_mode.split("_")
    return {
        "sampler_level": level,
        "sampler_correction": correction,
        "sampler_ratio_min": config.vllm_importance_sampling_clip_min,
        "sampler_ratio_max": config.vllm_importance_sampling_clip_max,
    }


@pytest.fixture(scope="module")
def make_trainer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(vocab_size=4, num_hidden_layers=1, **sizes)
    ).save_pretrained(directory)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate("abcd")}))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="a", eos_token="c"
    )

    def make(reward_funcs=lambda completions, **_: [0.0] * len(completions), **options):
        config = trl.GRPOConfig(
            output_dir=directory / "out",
            use_cpu=True,
            bf16=False,
            report_to="none",
            **{"per_device_train_batch_size": 8, "num_generations": 4} | options,
        )
        trainer = trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(directory),
            reward_funcs,
            config,
            datasets.Dataset.from_dict({"prompt": ["d"] * 8}),
            processing_class=tokenizer,
        )
        trainer.model.train()
        trainer.current_gradient_accumulation_steps = config.gradient_accumulation_steps
        return trainer

    return make


def check(trainer, *, with_vllm=False, on_policy=False, edit_old=lambda old: old):
    """Returns TRL's metrics and ours."""
    batch, random = make_batch(shape=(6, 24)), torch.Generator().manual_seed(1)
    batch.mask[4] = False
    logits = batch.logits.detach().double().requires_grad_()
    logprobs, entropy = batch.statistics(logits)
    old = logprobs.detach() if on_policy else edit_old(batch.old_logprobs.double())
    ref = old + 0.3 * torch.randn(old.shape, generator=random)
    sampling = old + torch.linspace(0.03, 0.5, 6)[:, None] * torch.randn(6, 24, generator=random)
    sampling[:, 3] = torch.nan

    trainer.use_vllm = with_vllm
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, entropy, None)
    inputs = {
        **dict.fromkeys(["prompt_ids", "completion_ids"], batch.token_ids),
        **dict.fromkeys(["prompt_mask", "completion_mask"], batch.mask.long()),
        "advantages": batch.advantages.double(),
        "old_per_token_logps": None if on_policy else old,
        "ref_per_token_logps": ref,
        "sampling_per_token_logps": sampling,
        "num_items_in_batch": torch.tensor(ITEMS_IN_GENERATION),
    }
    want = trainer._compute_loss(trainer.model, inputs)

    settings = settings_of(trainer.args, trainer.current_gradient_accumulation_steps)
    loss, metrics = grpojit.grpo_loss(
        batch.logits,
        batch.token_ids,
        batch.advantages,
        mask=batch.mask,
        old_logprobs=None if on_policy else old,
        ref_logprobs=ref,
        sampling_logprobs=sampling,
        **settings | (sampler_settings_of(trainer.args) if with_vllm else {}),
    )
    assert_near(loss, want, 2e-4)
    assert_near(*torch.autograd.grad(loss, batch.logits), *torch.autograd.grad(want, logits))
    return {name: values[0] for name, values in trainer._metrics["train"].items()}, metrics


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.3, "epsilon_high": 1.1, "delta": 1.5, "off_policy_mask_threshold": -0.02},
        {
            "beta": 0.3,
            "importance_sampling_level": "sequence",
            "epsilon": 0.02,
            "entropy_coef": 0.2,
            "top_entropy_quantile": 0.7,
            "gradient_accumulation_steps": 2,
            "steps_per_generation": 6,
        },
    ],
    ids=["token", "sequence"],
)
def test_each_loss(make_trainer, loss_type, options):
    theirs, ours = check(make_trainer(loss_type=loss_type, **options))
    assert ours["kl"].item() == pytest.approx(theirs["kl"], rel=2e-4)


def test_a_huge_ratio_is_not_clamped(make_trainer):
    check(make_trainer(), edit_old=lambda old: old - 25)


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize(
    ("loss_type", "mode"),
    [("dapo", mode) for mode in SAMPLER_MODES] + [("vespo", mode) for mode in SAMPLER_MODES[:2]],
)
def test_each_sampler_correction(make_trainer, loss_type, mode, on_policy):
    trainer = make_trainer(
        loss_type=loss_type,
        vllm_importance_sampling_mode=mode,
        vllm_importance_sampling_clip_min=0.6,
        vllm_importance_sampling_clip_max=1.5,
    )
    theirs, ours = check(trainer, with_vllm=True, on_policy=on_policy)
    assert 0 < ours["sampler_cut_ratio"] < 1
    if mode.startswith("token"):
        for our_name, their_name in {
            "least_sampler_ratio": "importance_sampling_ratio/min",
            "mean_sampler_ratio": "importance_sampling_ratio/mean",
            "greatest_sampler_ratio": "importance_sampling_ratio/max",
            "sampler_cut_ratio": "frac_modified_importance_sampling_ratio",
        }.items():
            assert ours[our_name].item() == pytest.approx(theirs["sampling/" + their_name], 2e-4)


REWARDS = torch.tensor([[1, 0, 0.5, torch.nan, 3, 3, 3, 3], [2, 7, 1, torch.nan, 0, 0, 1, 4]])


def trl_advantages(make_trainer, **options):
    def scorer(row):
        return lambda **_: [None if math.isnan(reward) else reward for reward in row.tolist()]

    trainer = make_trainer([scorer(row) for row in REWARDS], max_completion_length=1, **options)
    return trainer._generate_and_score_completions([{"prompt": "d"} for _ in range(8)])[
        "advantages"
    ]


@pytest.mark.parametrize(
    ("scale_rewards", "estimator"),
    [("group", "grpo"), ("none", "dr_grpo"), ("batch", "batch_scaled")],
)
def test_each_scaling_of_the_rewards(make_trainer, scale_rewards, estimator):
    ours = grpojit.group_advantages(REWARDS.sum(0), group_size=4, estimator=estimator)
    assert_near(ours, trl_advantages(make_trainer, scale_rewards=scale_rewards), 1e-6)


def test_normalising_each_reward_before_the_sum(make_trainer):
    summed = sum(grpojit.group_advantages(row, group_size=4) for row in REWARDS)
    ours = grpojit.group_advantages(summed.where(~REWARDS.isnan().all(0), torch.nan), group_size=8)
    theirs = trl_advantages(make_trainer, multi_objective_aggregation="normalize_then_sum")
    assert_near(ours, theirs, 1e-6)
