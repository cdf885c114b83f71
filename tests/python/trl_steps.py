"""Trainers on made-up groups, and records of their steps, for the tests of regrouping."""

import random

import datasets
import pytest
import torch
import transformers
import trl
from trl_runs import QUIET_ON_THE_CPU
from trl_support import TOKENIZER, VOCAB

SYSTEM_PROMPT = list(range(3, 13))


def rollout(prompts, distinct):
    """A prompt's number fixes its tokens. Some completions are equal, or start alike."""
    result = {"prompt_ids": [], "completion_ids": [], "logprobs": None}
    for index, prompt in enumerate(prompts):
        group = random.Random(f"{prompt} {index * distinct}")
        own = random.Random(f"{prompt} {index if distinct else index % 4 % 3}")
        words = range(3, VOCAB)
        result["prompt_ids"].append(SYSTEM_PROMPT + group.choices(words, k=group.randint(14, 18)))
        start = group.choices(words, k=own.randint(0, 2))
        result["completion_ids"].append(start + own.choices(words, k=own.randint(1, 9)))
        result["completion_ids"][-1] += [1] * (own.random() < 0.8)
    return result


def half_equal_rewards(prompts, completion_ids, **_):
    return [
        float(int(prompt) % 2 * sum(ids) % 11)
        for prompt, ids in zip(prompts, completion_ids, strict=True)
    ]


def grouped_trainer(
    model, settings, kind=trl.GRPOTrainer, reward=half_equal_rewards, distinct=False, **keywords
):
    """Four groups of four a step, in four micro-batches."""
    defaults = QUIET_ON_THE_CPU | {
        "num_generations": 4,
        "gradient_accumulation_steps": 4,
        "max_steps": 2,
        "max_completion_length": 12,
        "learning_rate": 1e-3,
        "shuffle_dataset": False,
        # AdamW would make a full step of the rounding error in a gradient of zero.
        "adam_epsilon": 1e-4,
    }
    is_rloo = issubclass(kind, trl.RLOOTrainer)
    prompts = datasets.Dataset.from_dict({"prompt": [str(number) for number in range(3, 51)]})
    if not is_rloo:
        keywords["rollout_func"] = lambda prompts, _: rollout(prompts, distinct)
    transformers.set_seed(0)
    trainer = kind(
        model=model,
        processing_class=TOKENIZER,
        reward_funcs=reward,
        train_dataset=prompts,
        eval_dataset=prompts.select(range(2)),
        args=(trl.RLOOConfig if is_rloo else trl.GRPOConfig)(**defaults | settings),
        **keywords,
    )
    if is_rloo:

        def generate(prompts):
            ids = rollout(prompts, distinct)
            return ids["prompt_ids"], ids["completion_ids"], [""] * len(prompts)

        trainer._generate = generate
    return trainer


class Recorder(transformers.TrainerCallback):
    """Each step's gradient and log, and the tokens that reached the model's first layer."""

    def __init__(self, model):
        self.gradients, self.logs = [], []
        self.backwards = self.backward_tokens = self.most_tokens = 0
        model.get_input_embeddings().register_forward_hook(self.count)

    def count(self, _layer, _ids, states):
        tokens = states.shape[:-1].numel()
        if torch.is_grad_enabled():
            self.backwards += 1
            self.backward_tokens += tokens
            self.most_tokens = max(self.most_tokens, tokens)

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = [each for each in model.parameters() if each.requires_grad]
        self.gradients.append(torch.cat([each.grad.flatten() for each in trained]))

    def on_train_end(self, _args, state, *_, model, **__):
        self.weights = torch.cat([each.detach().flatten() for each in model.parameters()])
        self.logs = step_logs(state)


def step_logs(state):
    times = ("time", "second")
    return [
        {name: value for name, value in step.items() if not any(word in name for word in times)}
        for step in state.log_history
        if "train_loss" not in step
    ]


def run(trainer, checkpoint=None):
    recorder = Recorder(trainer.model)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(recorder)
    trainer.train(checkpoint)
    return recorder


def assert_same_logs(ours, stock, logged=None):
    for got, want in zip(ours, stock, strict=True):
        names = logged or {name for name in got | want if "grpojit" not in name}
        got, want = ({name: step[name] for name in names} for step in (got, want))
        assert got == pytest.approx(want, rel=1e-4, abs=1e-6)


def assert_same_run(ours, stock, logged=None):
    assert stock.gradients[0].any()
    for got, want in zip(ours.gradients, stock.gradients, strict=True):
        assert (got - want).norm() <= 1e-4 * want.norm()
    assert_same_logs(ours.logs, stock.logs, logged)
