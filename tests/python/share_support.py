"""Tiny models and an awkward batch, for the tests of `grpojit.share_prefixes`."""

import copy
import re
import warnings

import pytest
import torch
import transformers
from support import assert_near

import grpojit

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 0,
}
# Longer than the probe, and shorter than the batch.
WINDOW = 15
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0}
QWEN_EXPERTS = {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16}
LATENT = {
    **{"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    **{"v_head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1},
    **{"topk_group": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "moe_intermediate_size": 16,
}
FAMILIES = {
    "llama": {},
    "qwen2": {**SLIDING, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": QWEN_EXPERTS,
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "gemma2": {**SLIDING, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": SLIDING,
    "gpt_oss": {**SLIDING, **EXPERTS, "num_local_experts": 4},
    "deepseek_v3": LATENT,
    # Its window is only in its mask.
    "phimoe": {**EXPERTS, "num_local_experts": 4, "sliding_window": WINDOW},
    "qwen3_5_text": {
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        "layer_types": ["linear_attention", "full_attention"],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
}

_SYSTEM, _PROMPT = list(range(3, 9)), list(range(20, 32))
# Two are equal, one is a prefix of others, one is a single token, and two end in the padding id.
SEQUENCES = [
    [*_SYSTEM, *_PROMPT, 40, 41, 42, 43, 0],
    [*_SYSTEM, *_PROMPT, 40, 50, 51],
    [*_SYSTEM, *_PROMPT, 40, 50, 51],
    [*_SYSTEM, *_PROMPT],
    [*_SYSTEM, *range(60, 72), 0],
    [*_SYSTEM, 60, 80, 81],
    _SYSTEM[:1],
]


def tiny(kind="llama", device="cpu", attention=None, **settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return with_biases(model).to(device).eval()


def with_biases(model):
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def padded(device="cpu", left=(0, 0, 0, 0, 3, 3, 5), width=23, sequences=SEQUENCES):
    ids = torch.zeros(len(sequences), width, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for row, (start, tokens) in enumerate(zip(left, sequences, strict=False)):
        ids[row, start : start + len(tokens)] = torch.tensor(tokens)
        mask[row, start : start + len(tokens)] = 1
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "use_cache": False}


def with_positions(call):
    return call | {"position_ids": (call["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def with_holes(call):
    mask = call["attention_mask"].clone()
    mask[:2, 8:11] = 0
    return call | {"attention_mask": mask}


def packed(device="cpu"):
    call = with_positions(padded(device))
    live = call.pop("attention_mask").bool()
    return call | {name: call[name][live][None] for name in ("input_ids", "position_ids")}


def live_of(call):
    return call.get("attention_mask", torch.ones_like(call["input_ids"])).bool()


def loss_of(output, call):
    """Each position has weights of its own, as each target has its own advantage."""
    logits = output.logits[live_of(call)]
    weights = torch.arange(logits.numel(), device=logits.device).cos().view_as(logits)
    return (logits * weights).sum() + 100 * output.get("aux_loss", 0)


def gradient_of(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same(model, stock, call):
    got, want = (each(**call, output_hidden_states=True) for each in (model, stock))
    assert list(got) == list(want)
    assert got.logits.isfinite().all()
    live = live_of(call)
    pairs = zip((got.logits, *got.hidden_states), (want.logits, *want.hidden_states), strict=True)
    for ours, theirs in pairs:
        assert_near(ours[live], theirs[live])
    if "aux_loss" in want:
        assert_near(torch.as_tensor(got.aux_loss), torch.as_tensor(want.aux_loss), 1e-5)
    assert_near(gradient_of(model, loss_of(got, call)), gradient_of(stock, loss_of(want, call)))


def saved_tokens(sharing):
    return sharing.tokens_given - sharing.tokens_computed


def assert_shares(model, *calls):
    """Returns the model's sharing."""
    stock = copy.deepcopy(model)
    sharing = grpojit.share_prefixes(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "grpojit")
        for call in calls:
            before = saved_tokens(sharing)
            assert_same(model, stock, call)
            assert saved_tokens(sharing) > before
    return sharing


def assert_runs_as_it_was(model, call, reason):
    """With one warning, however often it is called. Returns the model's sharing."""
    stock = copy.deepcopy(model)
    sharing = grpojit.share_prefixes(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.manual_seed(0)
            got = model(**call).logits
    torch.manual_seed(0)
    assert torch.equal(got, stock(**call).logits)
    (message,) = [str(each.message) for each in caught if "grpojit" in str(each.message)]
    assert re.search(reason, message), message
    return sharing
