"""AsyncGRPO's own packing under our attention. The whole trainer would need a vLLM server."""

import numpy as np
import pytest
import torch
import transformers
from support import assert_near, on_each_device
from trl_support import SIZES, enabled, tiny_model

from grpojit._attention import routes

async_grpo = pytest.importorskip("trl.trainer.async_grpo_trainer")
SAMPLES = [[5, 6, 7, 8, 9], [5, 6, 7, 3, 4], [5, 6, 7, 3, 8, 9, 9], [5, 6, 4, 4], [9, 8, 7]]


def packed(device):
    row = async_grpo.TreeRow()
    for ids in SAMPLES:
        nothing = np.zeros(len(ids), dtype=np.int64)
        row.add(
            {
                **dict.fromkeys(["old_log_probs", "sampling_mask_counts"], nothing),
                **dict.fromkeys(["sampler_ids", "sampler_log_probs"], np.zeros((len(ids), 0))),
                "input_ids": np.array(ids),
                "completion_mask": nothing + 1,
                "sampling_mask": nothing[:0],
                "advantage": 1.0,
                "group_id": 0,
            }
        )
    return {name: tensor[None].to(device) for name, tensor in row.pack().items()}


@on_each_device
def test_its_tree_gives_each_sample_its_own_result(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(routes, "has_hopper_kernel", lambda *_: True)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
    sizes = SIZES | {"initializer_range": 0.1, "head_dim": 64, "sliding_window": 4}
    model = tiny_model(transformers.MistralConfig(**sizes)).to(device)
    weight = model.model.layers[0].self_attn.k_proj.weight
    alone = [model(torch.tensor([ids], device=device)).logits[0, :-1] for ids in SAMPLES]
    wanted = torch.cat(alone)

    def step(_trainer, model, inputs, _count):
        keywords = {name: inputs[name] for name in ("input_ids", "position_ids")}
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            logits = model(**keywords, **async_grpo.unpad_tree(inputs), use_cache=False).logits
        return logits[0, inputs["token_index"][0]].float()

    async_grpo.register_tree_attention()
    model.set_attn_implementation(async_grpo.TREE_ATTENTION)
    monkeypatch.setattr(transformers.Trainer, "training_step", step)
    trainer = object.__new__(async_grpo.AsyncGRPOTrainer)
    trainer.accelerator = None
    trainer.args = type("Arguments", (), {"n_gpu": 1, "device": torch.device(device)})
    with enabled():
        got = super(async_grpo.AsyncGRPOTrainer, trainer).training_step(model, packed(device), None)
    tolerance = 1e-4 if device == "cpu" else 5e-3
    assert_near(got, wanted, tolerance)
    gradients = (torch.autograd.grad(each.square().sum(), weight)[0] for each in (got, wanted))
    assert_near(*gradients, tolerance)
    assert transformers.AttentionInterface()[async_grpo.TREE_ATTENTION] is async_grpo.tree_attention
