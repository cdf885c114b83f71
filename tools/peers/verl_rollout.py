"""Importing this module gives verl a rollout server named `stand_in`, which samples on a CPU.

It takes each step's weights from the trainer. What it samples depends on them and on the prompt,
and not on the order of the requests, so two runs that learn alike also sample alike.
"""

import collections
from pathlib import Path
from typing import Any

import ray
import torch
import transformers
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    """The reward: how many of the words are wanted."""
    return float(sum(word in ground_truth.split() for word in solution_str.split()))


def _weights_file(model_folder: str) -> Path:
    return Path(model_folder, "rollout.pt")


class WeightSender(base.BaseRollout):
    """The part that lives in each training worker."""

    async def update_weights(self, weights: Any, global_steps: int, **_: Any) -> None:
        # Every rank must take part in gathering them.
        state = dict(weights)
        if torch.distributed.get_rank() == 0:
            torch.save((global_steps, state), _weights_file(self.model_config.path))

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass


class Server:
    def __init__(self, folder: str, max_tokens: int) -> None:
        self.folder, self.max_tokens = folder, max_tokens
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.requests: collections.Counter[tuple[int, ...]] = collections.Counter()

    def generate(self, prompt_ids: list[int], sampling_params: Any, **_: Any) -> TokenOutput:
        step, state = torch.load(_weights_file(self.folder))
        self.model.load_state_dict(state)
        prompt = tuple(prompt_ids)
        self.requests[prompt] += 1
        random = torch.Generator().manual_seed(hash((self.requests[prompt], *prompt)) % 2**32)
        ids: list[int] = []
        log_probs = []
        while len(ids) < self.max_tokens and self.model.config.eos_token_id not in ids:
            with torch.no_grad():
                logits = self.model(torch.tensor([prompt_ids + ids])).logits[0, -1]
            every = (logits / sampling_params["temperature"]).log_softmax(0)
            ids.append(int(torch.multinomial(every.exp(), 1, generator=random)))
            log_probs.append(every[ids[-1]].item())
        versions = dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"], step)
        return TokenOutput(token_ids=ids, log_probs=log_probs, extra_fields=versions)


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        # It is not among `servers`, which verl would put to sleep and wake.
        server = ray.remote(Server).remote(self.model_config.path, self.config.response_length)
        self._server_handle, self._server_address = server, "stand_in"


base._ROLLOUT_REGISTRY["stand_in", "async"] = f"{__name__}.WeightSender"
RolloutReplicaRegistry.register("stand_in", lambda: Replica)
