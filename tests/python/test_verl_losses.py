"""The table in docs/objectives.md, against verl's own code, from its own configs."""

import math

import numpy as np
import pytest
import torch
from conftest import ROOT
from support import assert_near, make_batch
from tensordict import TensorDict
from verl.trainer.config import AlgoConfig, RolloutCorrectionConfig
from verl.trainer.ppo import core_algos, rollout_corr_helper
from verl.utils.tensordict_utils import assign_non_tensor
from verl.workers.config import ActorConfig, PolicyLossConfig
from verl.workers.utils.losses import ppo_loss

import grpojit

AGGREGATIONS = {
    "token-mean": "token_mean",
    "token-sum": "token_sum",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "fixed_length",
}
KL_ESTIMATORS = {"low_var_kl": "k3_clamped", "k3": "k3_clamped", "kl": "k1", "mse": "k2"}
LOCAL = {"dp_size": 1, "batch_num_tokens": None, "global_batch_size": None}
GLOBAL = {"dp_size": 2, "batch_num_tokens": 777, "global_batch_size": 32}
UNCLAMPED = {"log_ratio_min": -math.inf, "log_ratio_max": math.inf}


def example(name, **parameters):
    source = (ROOT / "examples" / f"{name}.surrogate").read_text()
    return {"surrogate": source, "surrogate_parameters": parameters}


def settings_of(config, counts, positions):
    low, high, delta = config.clip_ratio_low, config.clip_ratio_high, config.clip_ratio_c
    policy, aggregation = config.policy_loss, AGGREGATIONS[config.loss_agg_mode]
    by_mode = {
        "vanilla": {"delta": delta},
        "gspo": {"importance_sampling_level": "sequence_token", **UNCLAMPED, "log_ratio_max": 10},
        "gpg": {"loss_type": "reinforce"},
        "dppo_tv": {"loss_type": "dppo", "delta": delta},
        "cispo": {"loss_type": "cispo", "cispo_floor": 1 - low, "epsilon_high": 1 + high},
        "sapo": {
            "loss_type": "sapo",
            "aggregation": "sequence_mean",
            "sapo_temperature_pos": config.tau_pos,
            "sapo_temperature_neg": config.tau_neg,
        },
        "geo_mean": {
            "loss_type": "geo_mean",
            "aggregation": "micro_batch_sequence_mean",
            "geo_mean_weight_epsilon": 1e-10,
        },
        "dppo_kl": example("dppo_kl", epsilon_low=low, epsilon_high=high, delta=delta),
        "dro": example("dro", dro_beta=policy.dro_beta),
        "kl_cov": example("kl_cov", ppo_kl_coef=policy.ppo_kl_coef) | UNCLAMPED,
        "clip_cov": UNCLAMPED,
    }
    by_mode["bypass_mode"] = by_mode[
        "gpg" if policy.rollout_correction.loss_type == "reinforce" else "vanilla"
    ]
    kl, plus, _ = config.kl_loss_type.partition("+")
    return {
        **dict.fromkeys(["aggregation", "kl_aggregation", "entropy_aggregation"], aggregation),
        "epsilon_low": low,
        "epsilon_high": high,
        "beta": config.kl_loss_coef if config.use_kl_loss else 0,
        "kl_estimator": KL_ESTIMATORS.get(kl, kl) + plus,
        "entropy_coef": config.entropy_coeff,
        "max_completion_length": config.loss_scale_factor or positions,
        "count_empty_sequences": False,
        "world_size": counts["dp_size"],
        "num_items_in_batch": counts["batch_num_tokens"],
        "num_sequences": counts["global_batch_size"],
    } | by_mode[policy.loss_mode]


def sampler_settings_of(correction):
    *low, high = map(float, str(correction.rollout_is_threshold).split("_"))
    return {
        "sampler_level": correction.rollout_is,
        "sampler_correction": "mask" if low else "truncate",
        "sampler_ratio_min": low[0] if low else None,
        "sampler_ratio_max": high,
    }


def actor_config(loss_mode, policy_loss=None, **options):
    return ActorConfig(
        strategy="fsdp",
        rollout_n=4,
        use_dynamic_bsz=True,
        policy_loss=PolicyLossConfig(loss_mode=loss_mode, dro_beta=0.4, **policy_loss or {}),
        **{"use_kl_loss": True, "kl_loss_coef": 0.3, "entropy_coeff": 0.2} | options,
    )


class Rollout:
    """Six sequences, one of them with no live token."""

    def __init__(self):
        self.batch = make_batch(shape=(6, 24))
        self.mask, random = self.batch.mask, torch.Generator().manual_seed(1)
        self.mask[4] = False
        self.logits = self.batch.logits.detach().double().requires_grad_()
        self.logprobs, self.entropy = self.batch.statistics(self.logits)
        self.advantages = self.batch.advantages.double()[:, None].repeat(1, 24)
        self.old = self.batch.old_logprobs.double().clamp(max=-0.01)
        # k3's clamp acts on some of these.
        self.ref = self.old + 2 * torch.randn(6, 24, generator=random)
        mismatch = torch.linspace(0.03, 0.5, 6)[:, None]
        self.sampling = self.old + mismatch * torch.randn(6, 24, generator=random)

    def covariance(self):
        live = self.mask.double() / self.mask.sum()
        a, b = (x.detach() - (x.detach() * live).sum() for x in (self.advantages, self.logprobs))
        return (a * b).where(self.mask, -math.inf)

    def check(self, config, counts=GLOBAL, weights=None, **ours):
        """Returns verl's metrics and ours."""
        tensors = {
            "prompts": torch.zeros(6, 1),
            "responses": self.batch.token_ids,
            "attention_mask": torch.ones(6, 25, dtype=torch.long),
            "response_mask": self.mask,
            "old_log_probs": self.old,
            "ref_log_prob": self.ref,
            "advantages": self.advantages,
        }
        if weights is not None:
            tensors["rollout_is_weights"] = weights
        data = TensorDict(tensors, batch_size=6)
        assign_non_tensor(data, **counts)
        # verl's model gives one value for each token of the prompt and the response.
        outputs = {"log_probs": self.logprobs, "entropy": self.entropy}
        flat = {name: torch.nn.functional.pad(x, (0, 1)).flatten() for name, x in outputs.items()}
        want, their_metrics = ppo_loss(config, flat, data)

        batch = self.batch
        keywords = {"mask": self.mask, "old_logprobs": self.old, "ref_logprobs": self.ref}
        keywords |= settings_of(config, counts, 24) | ours
        loss, metrics = grpojit.grpo_loss(
            batch.logits, batch.token_ids, self.advantages, **keywords
        )
        assert_near(loss, want, 2e-4)
        assert_near(
            *torch.autograd.grad(loss, batch.logits), *torch.autograd.grad(want, self.logits)
        )
        return their_metrics, metrics


PLAIN_MODES = ["vanilla", "gspo", "gpg", "dppo_tv", "cispo", "sapo", "geo_mean", "dppo_kl", "dro"]


def test_every_loss_of_verl_is_covered():
    others = ["kl_cov", "clip_cov", "bypass_mode"]
    assert set(core_algos.POLICY_LOSS_REGISTRY) == {*PLAIN_MODES, *others}


@pytest.mark.parametrize("loss_mode", PLAIN_MODES)
def test_each_loss_under_each_aggregation(loss_mode):
    bounds = {"clip_ratio_low": 0.03, "clip_ratio_high": 0.04, "clip_ratio_c": 1.5}
    for loss_agg_mode in AGGREGATIONS:
        for counts in (LOCAL, GLOBAL):
            config = actor_config(loss_mode, loss_agg_mode=loss_agg_mode, **bounds)
            theirs, ours = Rollout().check(config, counts)
    if loss_mode != "gpg":
        assert ours["approx_kl"].item() == pytest.approx(theirs["actor/ppo_kl"].aggregate(), 2e-4)
    if loss_mode.startswith("dppo"):
        assert ours["clip_ratio"].item() == pytest.approx(theirs["actor/pg_clipfrac"].aggregate())
        assert ours["clip_ratio"] > 0


@pytest.mark.parametrize("kl_loss_type", ["kl", "abs", "mse", "k3", "k1+", "k3+", "low_var_kl+"])
def test_each_kl_estimator(kl_loss_type):
    Rollout().check(actor_config("vanilla", kl_loss_type=kl_loss_type))


@pytest.mark.parametrize(("loss_mode", "shift"), [("gspo", 12), ("gspo", 25), ("vanilla", 25)])
def test_the_clamps_of_the_log_ratio(loss_mode, shift):
    rollout = Rollout()
    rollout.old -= shift
    rollout.check(actor_config(loss_mode, clip_ratio_c=1e30))


def test_kl_cov_reads_its_choice_of_tokens():
    rollout = Rollout()
    covariance = rollout.covariance()
    least = covariance.flatten().topk(int(0.2 * rollout.mask.sum())).values[-1]
    config = actor_config("kl_cov", {"kl_cov_ratio": 0.2, "ppo_kl_coef": 2.0})
    rollout.check(config, surrogate_input=(covariance >= least).float())


def test_clip_cov_is_a_zero_weight_on_its_choice_of_tokens():
    rollout = Rollout()
    ratio = (rollout.logprobs - rollout.old).exp()
    clipped = ratio * rollout.advantages > ratio.clamp(0.8, 1.2) * rollout.advantages
    chosen = (rollout.covariance() > 0.1) & (rollout.covariance() < 5) & ~clipped
    assert chosen.any()
    config = actor_config("clip_cov", {"clip_cov_ratio": 1.0, "clip_cov_lb": 0.1})
    rollout.check(config, importance_weights=(~chosen).float())


@pytest.mark.parametrize("loss_mode", ["vanilla", "geo_mean"])
@pytest.mark.parametrize("threshold", [1.5, "0.6_1.5"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_each_rollout_correction(level, threshold, loss_mode):
    rollout = Rollout()
    correction = RolloutCorrectionConfig(rollout_is=level, rollout_is_threshold=threshold)
    weights, _, theirs = rollout_corr_helper.compute_rollout_correction_and_rejection_mask(
        rollout.old, rollout.sampling, rollout.mask, level, correction.rollout_is_threshold
    )
    _, ours = rollout.check(
        actor_config(loss_mode),
        weights=weights.batch["rollout_is_weights"],
        sampling_logprobs=rollout.sampling,
        **sampler_settings_of(correction),
    )
    assert 0 < ours["sampler_cut_ratio"] < 1
    for our_name, their_name in {
        "sampler_kl": "k3_kl",
        "mean_sampler_ratio": "rollout_is_mean",
    }.items():
        assert ours[our_name].item() == pytest.approx(theirs["rollout_corr/" + their_name], 2e-4)


@pytest.mark.parametrize("preset", ["bypass_ppo_clip", "bypass_pg_is"])
def test_bypass_mode_needs_no_pass_for_old_logprobs(preset):
    rollout, correction = Rollout(), getattr(RolloutCorrectionConfig, preset)()
    ours = {}
    if correction.loss_type == "reinforce":
        ours = {"old_logprobs": None, "sampling_logprobs": rollout.old}
        ours |= sampler_settings_of(correction)
    rollout.check(actor_config("bypass_mode", {"rollout_correction": correction}), **ours)


@pytest.mark.parametrize(
    ("adv_estimator", "normalised", "estimator"),
    [
        ("grpo", True, "grpo"),
        ("grpo", False, "dr_grpo"),
        ("grpo_vectorized", True, "grpo"),
        ("rloo", True, "leave_one_out"),
        ("rloo_vectorized", True, "leave_one_out"),
        ("gpg", True, "gpg"),
        ("grpo_passk", True, "pass_at_k"),
        ("grpo_passk", False, "unscaled_pass_at_k"),
    ],
)
def test_each_advantage_estimator(adv_estimator, normalised, estimator):
    # The second group's deviation is as small as the epsilon.
    groups = [[1, 0, 0.5, 4], [1e-5, 0, 3e-5], [2, 2, 0]]
    if adv_estimator != "grpo_passk":
        groups.append([0.7])
    rewards = torch.tensor([reward for group in groups for reward in group])
    sizes = [len(group) for group in groups]
    keywords = {"norm_adv_by_std_in_grpo": normalised} if "grpo" in adv_estimator else {}
    theirs, _ = core_algos.get_adv_estimator_fn(adv_estimator)(
        rewards[:, None].clone(),
        torch.ones(len(rewards), 1),
        np.repeat(np.arange(len(groups)), sizes),
        config=AlgoConfig(norm_adv_by_std_in_grpo=normalised),
        **keywords,
    )
    ours = grpojit.group_advantages(
        rewards,
        group_offsets=torch.tensor([0, *sizes]).cumsum(0),
        estimator=estimator,
        epsilon=1e-6,
        keep_lone_rewards=adv_estimator != "rloo_vectorized",
    )
    assert_near(ours, theirs[:, 0], 1e-6)
