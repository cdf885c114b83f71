"""verl's FSDP engine without Ray, and batches as its trainers would send them."""

from collections.abc import Sequence
from typing import Any

import torch
from omegaconf import OmegaConf
from step_workloads import Rollout
from tensordict import TensorDict
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig
from verl.workers.engine import FSDPEngineWithLMHead


def make_engine(folder: str, model: dict[str, Any], engine: dict[str, Any]) -> Any:
    """Not yet initialised. Its learning rate is 0."""
    defaults = {
        "_target_": "verl.workers.config.HFModelConfig",
        "path": folder,
        "load_tokenizer": False,
        "override_config": {"attn_implementation": "sdpa"},
    }
    return FSDPEngineWithLMHead(
        omega_conf_to_dataclass(OmegaConf.create(defaults | model)),
        FSDPEngineConfig(**{"strategy": "fsdp2", "use_torch_compile": False} | engine),
        FSDPOptimizerConfig(lr=0.0),
        CheckpointConfig(),
    )


def nested(lines: Sequence[Any]) -> Any:
    return torch.nested.as_nested_tensor(list(map(torch.as_tensor, lines)), layout=torch.jagged)


def make_batch(rollout: Rollout, advantages: Sequence[float], **settings: Any) -> Any:
    prompts, responses, _ = rollout
    ids = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    ones = [torch.ones(len(response), dtype=torch.int64) for response in responses]
    batch = TensorDict(
        prompts=nested(prompts),
        responses=nested(responses),
        input_ids=nested(ids),
        position_ids=nested([torch.arange(len(line)) for line in ids]),
        loss_mask=nested(ones),
        response_mask=nested(ones),
        advantages=nested([line * float(x) for line, x in zip(ones, advantages, strict=True)]),
        batch_size=[len(ids)],
    )
    return tensordict_utils.assign_non_tensor(batch, **settings)
