"""The rollouts of whole GRPO steps: random ids, with the lengths and groups of typical tasks."""

import dataclasses
import random
from typing import NamedTuple

VOCAB = 151936
GROUP_SIZE = 8
# The ids below it pad a sequence, end one, and stand for an unknown word.
_FIRST_ID = 3
# Of the lognormal factors of a completion's length: its group's, and its own.
_GROUP_SIGMA, _OWN_SIGMA = 0.35, 0.45
# The models that run them, as arguments of Qwen3's config.
_SIZE_NAMES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_SIZE_VALUES = {
    "tiny": (512, 32, 64, 2, 2, 1, 16),
    "1.5B": (VOCAB, 1536, 8960, 28, 12, 2, 128),
    "4B": (VOCAB, 2560, 9728, 36, 32, 8, 128),
}
SIZES = {size: dict(zip(_SIZE_NAMES, each, strict=True)) for size, each in _SIZE_VALUES.items()}
# The tiny size divides the lengths by this.
TINY_SHRINK = 32


class Rollout(NamedTuple):
    """An element for each completion, with a group's completions together."""

    prompts: list[list[int]]
    completions: list[list[int]]
    rewards: list[float]

    def prompt_share(self) -> float:
        prompts = sum(map(len, self.prompts))
        return prompts / (prompts + sum(map(len, self.completions)))


def rewards_of(groups: int, equal_groups: int, size: int = GROUP_SIZE) -> list[float]:
    """Every third completion of a group is right, except in the last groups, where none is."""
    mixed = [float(index % 3 == 0) for index in range(size)]
    return mixed * (groups - equal_groups) + [0.0] * size * equal_groups


@dataclasses.dataclass(frozen=True)
class Workload:
    system_prompt: int
    own_prompt: tuple[int, int]
    median_completion: int
    max_completion: int
    groups: int
    equal_groups: int
    micro_batch: int

    def draw(self, vocab: int = VOCAB, shrink: int = 1) -> Rollout:
        """Always the same. `shrink` divides the lengths, for a CPU."""
        source = random.Random(0)

        def ids(length: int) -> list[int]:
            return [source.randrange(_FIRST_ID, vocab) for _ in range(-(-length // shrink))]

        system_prompt = ids(self.system_prompt)
        prompts, completions = [], []
        for _ in range(self.groups):
            prompts += [system_prompt + ids(source.randint(*self.own_prompt))] * GROUP_SIZE
            median = self.median_completion * source.lognormvariate(0, _GROUP_SIGMA)
            for _ in range(GROUP_SIZE):
                length = int(2 + median * source.lognormvariate(0, _OWN_SIGMA))
                completions.append(ids(min(length, self.max_completion)))
        return Rollout(prompts, completions, rewards_of(self.groups, self.equal_groups))


@dataclasses.dataclass(frozen=True)
class NothingToSave:
    """No padding, no equal rewards, and a prompt with a first id of its own for each completion."""

    prompt: int
    max_completion: int
    groups: int
    micro_batch: int

    def draw(self, vocab: int = VOCAB, shrink: int = 1) -> Rollout:
        source, known = random.Random(0), range(_FIRST_ID, vocab)
        firsts = source.sample(known, self.groups * GROUP_SIZE)
        return Rollout(
            [[first, *source.choices(known, k=self.prompt // shrink - 1)] for first in firsts],
            [source.choices(known, k=self.max_completion // shrink) for _ in firsts],
            rewards_of(self.groups, 0),
        )


WORKLOADS: dict[str, Workload | NothingToSave] = {
    "short": Workload(40, (40, 140), 250, 1024, groups=8, equal_groups=3, micro_batch=16),
    "reasoning": Workload(40, (60, 260), 2500, 8192, groups=4, equal_groups=1, micro_batch=4),
    "context": Workload(40, (3000, 5000), 300, 1024, groups=4, equal_groups=1, micro_batch=4),
    "agent": Workload(3000, (300, 700), 1500, 6144, groups=4, equal_groups=1, micro_batch=4),
    "nothing": NothingToSave(128, 896, groups=4, micro_batch=8),
}
# A prompt and a median completion make 2000 tokens, of which the prompt has this many in 100.
PROMPT_SHARES: dict[str, Workload | NothingToSave] = {
    f"prompt-{share}": Workload(0, (20 * share,) * 2, 20 * (100 - share), 8192, 4, 1, 4)
    for share in (10, 30, 50, 70, 90)
}
