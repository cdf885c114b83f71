"""Which models and calls share, and that each gives stock's outputs and gradients."""

import copy
import itertools
import re

import pytest
import torch
import transformers
from share_support import (
    FAMILIES,
    LATENT,
    SEQUENCES,
    SIZES,
    WINDOW,
    assert_runs_as_it_was,
    assert_shares,
    gradient_of,
    live_of,
    loss_of,
    packed,
    padded,
    saved_tokens,
    tiny,
    with_holes,
    with_positions,
)
from support import assert_near, needs_gpu, on_each_device
from transformers import modeling_flash_attention_utils as flash_utils

import grpojit

HYBRIDS = ("qwen3_5_text", "lfm2")


@on_each_device
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_shares(kind, device):
    call = padded(device)
    sharing = assert_shares(tiny(kind, device), call, with_positions(call))
    assert (sharing.checked, sharing.why_not, sharing.unpacks) == (True, None, kind in HYBRIDS)


@on_each_device
def test_a_softcap_applies_where_stock_applies_it(device):
    # transformers' SDPA, which the test above has, ignores it.
    assert_shares(tiny("gemma2", device, "eager"), padded(device))


# Every token takes every expert, so that no rounding decides a gradient.
ALL_EXPERTS = {"num_experts_per_tok": 4}
WIDE_HEADS = {
    "llama": {"head_dim": 128},
    "qwen3": {},
    "gpt_oss": ALL_EXPERTS,
    "gemma2": {"attention": "eager", "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "deepseek_v3": {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | ALL_EXPERTS,
    "lfm2": {},
    "qwen3_5_text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}


@pytest.mark.parametrize(
    ("kind", "way", "device"),
    [
        *((kind, "plain", "cpu") for kind in ("gpt_oss", "deepseek_v3")),
        ("qwen3", "checkpointed", "cpu"),
        *(pytest.param(kind, "plain", "cuda", marks=needs_gpu) for kind in WIDE_HEADS),
        *(pytest.param(k, "checkpointed", "cuda", marks=needs_gpu) for k in ("qwen3", "lfm2")),
        pytest.param("qwen3", "compiled", "cuda", marks=needs_gpu),
    ],
)
def test_in_bf16_the_errors_are_stocks(kind, way, device):
    # On a GPU the sequences and the window cross several tiles.
    times = 17 if device == "cuda" else 1
    settings = {"hidden_size": 64, "head_dim": 64, "initializer_range": 0.1} | WIDE_HEADS[kind]
    if "sliding_window" in FAMILIES[kind]:
        settings["sliding_window"] = WINDOW * times
    exact = tiny(kind, device, **settings).train()
    stock = copy.deepcopy(exact)
    # As loading in bf16 does, this leaves the rotary frequencies in fp32.
    for wide, narrow in zip(exact.parameters(), stock.parameters(), strict=True):
        narrow.data = narrow.data.bfloat16()
        wide.data = narrow.data.float()
    model = copy.deepcopy(stock)
    sharing = grpojit.share_prefixes(model)
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    for layer in model.model.layers if way == "compiled" else ():
        layer.compile(fullgraph=True, dynamic=True)
    longer = [[(t + 5 * i) % 128 for t in tokens for i in range(times)] for tokens in SEQUENCES]
    call = with_positions(padded(device, width=23 * times, sequences=longer))

    def results(each):
        output = each(**call)
        return output.logits[live_of(call)].float(), gradient_of(each, loss_of(output, call))

    for ours, theirs, want in zip(*map(results, (model, stock, exact)), strict=True):
        assert (ours - want).norm() < 1.5 * (theirs - want).norm() < 0.15 * want.norm()
    assert saved_tokens(sharing) > sharing.tokens_computed


@on_each_device
def test_in_bf16_the_check_passes_a_model_that_chooses_experts(device):
    model = tiny("mixtral", device).bfloat16()
    sharing = grpojit.share_prefixes(model)
    model(**padded(device))
    assert saved_tokens(sharing)


@on_each_device
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_rows_and_holes_share(attention, device):
    row, holes = packed(device), with_holes(padded(device))
    rows = row | {"input_ids": row["input_ids"].repeat(2, 1)}
    # Without FlashAttention, any step but +1 starts a sequence, and cu_seq_lens_q means nothing.
    jumps = row | {"position_ids": row["position_ids"] + 4 * (row["position_ids"] > 9)}
    unread = row | {"cu_seq_lens_q": torch.tensor([0, 5, 112]), "max_length_q": 107}
    model = tiny("llama", device, attention)
    assert_shares(model, row, rows, jumps, unread, holes, with_positions(holes))


def test_packing_that_stock_does_not_read_runs_as_it_was():
    assert_runs_as_it_was(tiny(), packed() | {"use_cache": None}, "only with use_cache=False")


@pytest.fixture
def flash(monkeypatch):
    """A plain FlashAttention under transformers' own code for it."""

    def whole(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), dropout_p=0.0):
        ones = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril()
        sees = ones.triu(-window_size[0]) if window_size[0] >= 0 else ones
        return torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v)),
            sees,
            scale=softmax_scale,
            enable_gqa=True,
        ).transpose(1, 2)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, window_size=(-1, -1), **options):
        spans = [slice(*pair) for pair in itertools.pairwise(cu_seqlens_q.tolist())]
        options["window_size"] = window_size
        return torch.cat([whole(q[None, s], k[None, s], v[None, s], **options)[0] for s in spans])

    functions = whole, varlen, None, flash_utils._pad_input, flash_utils._unpad_input
    monkeypatch.setattr(flash_utils, "_lazy_imports", lambda *_, **__: functions)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)


@pytest.mark.parametrize("kind", ["mistral", "phimoe"])
def test_flash_attention_reads_packing_and_windows_its_own_way(flash, kind):
    model, row = tiny(kind), packed()
    model.config._attn_implementation = "flash_attention_2"
    bounds = torch.tensor([0, 23, 44, 65, 112], dtype=torch.int32)
    given = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 47}
    jumps = row["position_ids"] + 4 * (row["position_ids"] > 9)
    assert_shares(
        model,
        padded(),
        row | {"attention_mask": torch.ones_like(row["input_ids"])},
        row | {"position_ids": jumps},
        row | given | {"max_length_k": 47},
    )


@on_each_device
@pytest.mark.parametrize("kind", HYBRIDS)
def test_no_state_leaks_between_packed_sequences(kind, device):
    model = tiny(kind, device)
    alone = [torch.tensor([tokens], device=device) for tokens in SEQUENCES]
    want = torch.cat([model(ids, use_cache=False).logits for ids in alone], 1)
    wanted_gradient = gradient_of(model, want.sin().sum())
    assert_shares(model, with_positions(with_holes(padded(device))))
    got = model(**packed(device)).logits
    assert_near(got, want)
    assert_near(gradient_of(model, got.sin().sum()), wanted_gradient)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_scaling_switches_on_the_padded_width(kind):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0}
    rope |= factors | {"original_max_position_embeddings": 25} if kind == "longrope" else {}
    model = tiny(rope_parameters=rope, max_position_embeddings=25 if kind == "dynamic" else 50)
    # A dynamic one remembers this length, and the check must not make it forget.
    model(**padded(width=40))
    sharing = assert_shares(model, padded(width=30), padded())
    assert (sharing.depends_on_width, sharing.is_relative) == (True, False)


@pytest.mark.parametrize(("kind", "relative"), [("llama", 1), ("gpt2", 0), ("ministral3", 0)])
def test_only_plain_rotary_positions_are_relative(kind, relative):
    assert assert_shares(tiny(kind), padded()).is_relative == relative


def test_a_vision_model_shares_text_and_no_images():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 32, "num_heads": 1, "patch_size": 2}
    config = transformers.Qwen2VLConfig(
        text_config=SIZES | {"rope_parameters": rope}, vision_config=vision, image_token_id=8
    )
    model, call = transformers.Qwen2VLForConditionalGeneration(config).eval(), padded()
    axes = with_positions(call)["position_ids"].expand(3, -1, -1)
    text = {"mm_token_type_ids": torch.zeros_like(call["input_ids"])}
    assert_shares(copy.deepcopy(model), call, call | text, call | {"position_ids": axes})

    images = {
        "mm_token_type_ids": (call["input_ids"] == 8).long(),
        "pixel_values": torch.randn(6 * 4, 24),
        "image_grid_thw": torch.tensor([[1, 2, 2]] * 6),
    }
    for refused, reason in [
        (call | images, "equal ids need not mean equal inputs"),
        (call | {"position_ids": axes * torch.arange(3)[:, None, None]}, "between their axes"),
        (packed(), "does not keep such packed sequences apart"),
    ]:
        assert assert_runs_as_it_was(copy.deepcopy(model), refused, reason).why_not is None


LLAMA4 = {"num_local_experts": 2, "intermediate_size_mlp": 32, "no_rope_layers": [1, 0]}


@on_each_device
@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("llama4_text", LLAMA4, "chunked"),
        # Its temperature first changes at the 8192nd row. transformers 5.17 makes an unused mask.
        ("llama4_text", LLAMA4 | {"layer_types": ["full_attention"] * 2}, "numbers its|chunked"),
        ("deepseek_v32", LATENT | {"index_head_dim": 16, "index_n_heads": 2}, "of its own"),
        ("bloom", {}, "attention interface"),
        # Its head calls a decoder inside the backbone, which counts positions from the mask.
        ("opt", {"ffn_dim": 32}, "another result"),
        ("mamba", {}, "attention interface"),
        ("llama", {"is_causal": False}, "bidirectional"),
    ],
)
def test_other_kinds_of_attention_run_as_they_were(kind, settings, reason, device):
    sharing = assert_runs_as_it_was(tiny(kind, device, **settings), padded(device), reason)
    assert re.search(reason, sharing.why_not)


class Shifted(torch.nn.Module):
    """Adds the token before, with a weight that starts at zero."""

    def __init__(self, inner, only_in_training=False):
        super().__init__()
        self.inner, self.only_in_training = inner, only_in_training
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        mixes = self.training or not self.only_in_training
        return self.inner(x + self.weight * x.roll(1, 1) if mixes else x)


@on_each_device
@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_layer_that_will_learn_to_mix_tokens_is_found(only_in_training, device):
    model = tiny()
    model.model.layers[1].mlp = Shifted(model.model.layers[1].mlp, only_in_training)
    assert_runs_as_it_was(model.to(device), padded(device), "mixes tokens")


def test_a_few_tokens_may_take_another_expert():
    def reroute(_, __, output):
        logits, weights, experts = output
        # As rounding might, and only on the tree.
        if len(experts) == 43:
            experts = torch.cat([(experts[:3] + 1) % 4, experts[3:]])
        return logits, weights, experts

    model = tiny("mixtral")
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(reroute)
    assert_shares(model, padded())


def test_attention_dropout_and_neftune_share_only_in_eval_mode():
    noisy = tiny()
    noisy.get_input_embeddings().neftune_noise_alpha = 5.0
    for model, reason in (tiny(attention_dropout=0.5), "attention dropout"), (noisy, "NEFTune"):
        assert_runs_as_it_was(copy.deepcopy(model).train(), padded(), reason)
        assert_shares(model, padded())


def test_other_dropout_draws_one_mask_for_a_shared_prefix():
    model = tiny("gpt2", attn_pdrop=0.0, resid_pdrop=0.5).train()
    grpojit.share_prefixes(model)
    first, second = (model(**padded()).logits for _ in range(2))
    assert torch.equal(first[1], first[2])
    assert not torch.equal(first[1], second[1])


def test_calls_that_say_more_than_a_tree_can_run_as_they_were():
    call = padded()
    square = torch.ones(7, 1, 23, 23, dtype=torch.bool)
    for model, refused, reason in [
        (tiny(), {"inputs_embeds": torch.randn(2, 5, 32)}, "inputs_embeds"),
        (tiny(), call | {"attention_mask": square}, "attention_mask"),
        (tiny(), call | {"is_causal": False}, "not causal"),
        (tiny(attention="eager"), call | {"output_attentions": True}, "attention weights"),
        (tiny("mistral"), with_holes(call), "holes"),
        (tiny("gpt2"), call | {"token_type_ids": call["input_ids"] % 2}, "token_type_ids"),
    ]:
        sharing = assert_runs_as_it_was(model, refused, reason)
        assert (sharing.checked, sharing.why_not) == (True, None)
    assert_shares(tiny("mistral", sliding_window=2 * WINDOW), with_holes(call))


def test_a_changed_window_is_checked_anew():
    model, stock = tiny("mistral"), tiny("mistral", sliding_window=4)
    assert_shares(model, padded())
    model.config.sliding_window = 4
    live = live_of(padded())
    assert_near(model(**padded()).logits[live], stock(**padded()).logits[live])
