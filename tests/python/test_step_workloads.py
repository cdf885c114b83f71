"""The figures for whole steps hold only for these rollouts, and for rivals that are right."""

import json

import pytest
import steps
from step_workloads import GROUP_SIZE, WORKLOADS


@pytest.mark.parametrize(
    "name, prompt_tokens, completion_tokens, equal_groups",
    [
        ("short", 8600, 16885, 3),
        ("reasoning", 7168, 128214, 1),
        ("context", 127640, 13322, 1),
        ("agent", 112840, 58162, 1),
        ("nothing", 4096, 28672, 0),
    ],
)
def test_the_draws_stay_the_same(name, prompt_tokens, completion_tokens, equal_groups):
    prompts, completions, rewards = rollout = WORKLOADS[name].draw()
    assert rollout.prompt_share() == prompt_tokens / (prompt_tokens + completion_tokens)
    assert sum(map(len, prompts)) == prompt_tokens
    assert sum(map(len, completions)) == completion_tokens
    groups = [rewards[start : start + GROUP_SIZE] for start in range(0, len(prompts), GROUP_SIZE)]
    assert sum(len(set(group)) == 1 for group in groups) == equal_groups
    assert len({prompt[0] for prompt in prompts}) == (len(prompts) if name == "nothing" else 1)


def test_every_contender_gets_stocks_gradient_norm(tmp_path):
    report = tmp_path / "steps.json"
    options = ["--size", "tiny", "--workloads", "short", "--json", str(report)]
    assert steps.main([*options, "--contenders", *steps.CONTENDERS])
    (short,) = json.loads(report.read_text())["steps"]
    assert short["ms"].keys() == steps.CONTENDERS.keys()
