"""Steps that are regrouped by the prefix tree, against stock TRL's gradients and logs."""

import contextlib
import copy

import datasets
import pytest
import torch
import transformers
import trl
from support import on_each_device
from trl_steps import Recorder, assert_same_run, grouped_trainer, run
from trl_support import SIZES, TOKENIZER, enabled, lora, saved_model, tiny_model

import grpojit.trl

pytestmark = pytest.mark.filterwarnings("error:grpojit")
TWO_LAYERS = SIZES | {"num_hidden_layers": 2, "initializer_range": 0.2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("llama"), transformers.LlamaConfig(**TWO_LAYERS))


def compare(model, settings, prepare=lambda trainer: None, options=None, **keywords):
    """Returns our run and stock's."""
    runs = []
    for context in enabled(**options or {}), contextlib.nullcontext():
        trainer = grouped_trainer(model, settings, **copy.deepcopy(keywords))
        prepare(trainer)
        with context:
            runs.append(run(trainer))
    assert_same_run(*runs)
    return runs


@on_each_device
def test_a_default_step_skips_and_shares(llama, device):
    ours, stock = compare(llama, {"use_cpu": device == "cpu", "gradient_checkpointing": True})
    assert all(0 < step["grpojit/computed_tokens"] < 0.5 for step in ours.logs)
    assert ours.backward_tokens < 0.3 * stock.backward_tokens
    assert ours.most_tokens <= stock.most_tokens


OFF_POLICY = {"num_iterations": 2, "learning_rate": 3e-3, "epsilon": 0.05}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "grpo", "beta": 0.1},
        {"loss_type": "bnpo", "mask_truncated_completions": True},
        {"loss_type": "dr_grpo", "off_policy_mask_threshold": 0.01},
        {"loss_type": "luspo", "importance_sampling_level": "sequence"},
        {"loss_type": "cispo", "steps_per_generation": 8, "num_iterations": 1},
        {"loss_type": "sapo", "steps_per_generation": 2},
        {"loss_type": "vespo", "steps_per_generation": 6, "max_steps": 3},
        {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 10.0},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_each_loss_and_schedule_gets_stocks_gradients_and_logs(llama, settings):
    ours, stock = compare(llama, OFF_POLICY | settings)
    assert ours.backward_tokens < stock.backward_tokens


def test_an_entropy_quantile_keeps_its_micro_batches_and_still_skips(llama):
    # Tokens with one context have one entropy, and rounding would decide a quantile among them.
    ours, stock = compare(llama, {"top_entropy_quantile": 0.5}, distinct=True)
    assert ours.backward_tokens < 0.6 * stock.backward_tokens


def test_rloo(llama):
    ours, stock = compare(llama, OFF_POLICY | {"beta": 0.0}, kind=trl.RLOOTrainer)
    assert ours.backward_tokens < 0.3 * stock.backward_tokens


def test_an_adapter_and_its_reference_without_it(llama):
    compare(llama, {"beta": 0.1, "gradient_checkpointing": True}, peft_config=lora())


def test_tool_masks_supports_and_the_samplers_correction(llama):
    def prepare(trainer):
        generate = trainer._generate_and_score_completions

        def with_more(inputs):
            trainer.use_vllm = False
            batch = generate(inputs)
            trainer.use_vllm = True
            ids = batch["completion_ids"]
            return batch | {
                "tool_mask": (ids % 5 > 0).long(),
                "sampling_mask": (ids[..., None] + 7 * torch.arange(5)) % 96,
                "sampling_per_token_logps": -1.5 - ids % 3 / 10,
            }

        trainer._generate_and_score_completions = with_more

    compare(llama, {"vllm_importance_sampling_mode": "token_truncate"}, prepare)


def test_a_step_with_nothing_to_learn_still_decays_and_coasts(llama):
    def reward(completion_ids, trainer_state, **_):
        return [float(len(ids) * (trainer_state.global_step == 0)) for ids in completion_ids]

    ours, stock = compare(llama, {"weight_decay": 0.1}, reward=reward)
    assert not ours.gradients[1].any()
    torch.testing.assert_close(ours.weights, stock.weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, trl.RLOOTrainer])
def test_skipped_sequences_can_be_left_out_altogether(llama, kind):
    settings = OFF_POLICY | ({"loss_type": "bnpo"} if kind is trl.GRPOTrainer else {"beta": 0.0})
    runs = []
    for score_skipped in False, True:
        with enabled(score_skipped=score_skipped):
            runs.append(run(grouped_trainer(llama, settings, kind=kind)))
    assert_same_run(*runs, logged=("loss", "grad_norm"))
    for without, scored in zip(runs[0].logs, runs[1].logs, strict=True):
        assert without["grpojit/computed_tokens"] < scored["grpojit/computed_tokens"]
        assert without["entropy"] == pytest.approx(scored["entropy"], rel=0.1)


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 34,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}


@pytest.mark.parametrize(
    "config",
    [
        lambda: transformers.Qwen3MoeConfig(
            **TWO_LAYERS, num_experts=4, num_experts_per_tok=2, router_aux_loss_coef=0.5
        ),
        lambda: transformers.LlamaConfig(**TWO_LAYERS, rope_parameters=LONG_ROPE),
    ],
    ids=["balancing loss", "rotary switch"],
)
def test_a_model_that_depends_on_its_micro_batch_keeps_it(tmp_path, config):
    ours, stock = compare(saved_model(tmp_path, config()), {})
    assert ours.backwards == stock.backwards
    assert ours.backward_tokens < stock.backward_tokens


def test_a_hybrid_unpacks_no_more_than_stock_holds(tmp_path):
    config = transformers.Lfm2Config(**TWO_LAYERS, layer_types=["conv", "full_attention"])
    ours, stock = compare(saved_model(tmp_path, config), {})
    assert 2 * len(ours.logs) <= ours.backwards < stock.backwards


def test_a_mask_with_holes_keeps_its_micro_batches(llama):
    class WithHoles(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            batch["prompt_mask"][:, -3] = 0
            return batch

    ours, stock = compare(llama, {}, kind=WithHoles)
    assert ours.backwards == stock.backwards


def test_learned_positions_stay_in_their_columns(tmp_path):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=2, **no_dropout)
    ours, stock = compare(saved_model(tmp_path, config), {})
    assert ours.backwards < stock.backwards


def test_a_loss_of_ones_own_keeps_its_micro_batches(llama):
    class Centred(trl.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            advantages = inputs["advantages"] - inputs["advantages"].mean()
            return super()._compute_loss(model, inputs | {"advantages": advantages})

    ours, stock = compare(llama, {}, kind=Centred)
    assert ours.backwards == stock.backwards


def test_a_patched_loss_is_noticed_before_any_weight_changes(llama, monkeypatch):
    loss = trl.GRPOTrainer._compute_loss
    monkeypatch.setattr(
        trl.GRPOTrainer,
        "_compute_loss",
        lambda self, model, inputs: loss(self, model, inputs) / inputs["completion_mask"].sum(),
    )
    trainer = grouped_trainer(llama, {})
    with enabled(), pytest.raises(RuntimeError, match="share_prefixes=False"):
        run(trainer)
    assert trainer.state.global_step == 0


def test_resuming_and_evaluation(llama, tmp_path):
    settings = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}
    stock = run(grouped_trainer(llama, settings))
    with enabled():
        ours = run(grouped_trainer(llama, settings), str(tmp_path / "checkpoint-1"))
    del stock.gradients[0]
    assert_same_run(ours, stock)
    assert ours.logs[-1]["eval_grpojit/computed_tokens"] < 0.7


def test_disabling_within_a_step_loses_no_micro_batch(llama):
    class Disabling(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            grpojit.trl.disable()

    ours, _ = compare(llama, {}, lambda trainer: trainer.add_callback(Disabling()))
    assert ["grpojit/computed_tokens" in step for step in ours.logs] == [True, False]


def test_only_the_trainers_own_calls_share(llama):
    trainer = grouped_trainer(llama, {"max_steps": 1}, kind=grpojit.trl.GRPOTrainer)
    assert "grpojit/computed_tokens" in run(trainer).logs[0]
    recorder = Recorder(trainer.model)
    trainer.model(input_ids=torch.ones(4, 8, dtype=torch.long), use_cache=False)
    assert recorder.most_tokens == 32
    head_only = grouped_trainer(llama, {}, kind=grpojit.trl.GRPOTrainer, share_prefixes=False)
    with enabled():
        assert "grpojit/computed_tokens" not in run(head_only).logs[0]


def test_a_label_after_left_padding_gets_stocks_number():
    trainer = trl.SFTTrainer(
        tiny_model(),
        trl.SFTConfig(use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_dict({"input_ids": [[3, 4]]}),
        processing_class=TOKENIZER,
    )
    ids = torch.tensor([[0, 0, 0, 5, 6, 7]]).repeat(4, 1)
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    inputs["labels"] = ids.masked_fill(ids == 0, -100)
    want = trainer.compute_loss(trainer.model, dict(inputs))
    with enabled(), pytest.warns(UserWarning, match="predicted from padding"):
        torch.testing.assert_close(trainer.compute_loss(trainer.model, dict(inputs)), want)
