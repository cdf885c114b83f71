"""Models that change their logits around the head, against those models' own logits."""

import contextlib
import copy
import types
import warnings

import pytest
import torch
import transformers
import trl
from support import assert_near
from torch import nn
from trl_runs import make_trainer
from trl_support import SETTINGS, SIZES, TOKENIZER, VOCAB, counted_calls, enabled, lora, tiny_model

import grpojit.trl

IDS = torch.randint(3, 80, (2, 9), generator=torch.Generator().manual_seed(0))
SUPPORT = torch.stack([(IDS + 7 * k) % 80 for k in range(8)], -1)


def after_the_head(change):
    def apply(model):
        plain = model.forward

        def forward(model, **inputs):
            output = plain(**inputs)
            output.logits = change(model, output.logits)
            return output

        model.forward = types.MethodType(forward, model)

    return apply


def learned_scale(model):
    model.scale = nn.Parameter(torch.ones(()))
    after_the_head(lambda model, logits: logits * model.scale)(model)


def halve_any_logits(_model, _inputs, output):
    if "logits" in output:
        output.logits = output.logits / 2


def replaced_forward(model):
    model.lm_head.forward = lambda hidden: hidden.tanh() @ model.lm_head.weight.T


class Int8Head(nn.Module):
    def __init__(self, weight, name):
        super().__init__()
        self.register_buffer(name, (weight * 50).to(torch.int8))

    def forward(self, hidden):
        return hidden @ next(self.buffers()).T.float() / 50


def quantised(name):
    return lambda model: setattr(model, "lm_head", Int8Head(model.lm_head.weight, name))


# What is done to the model, and what the warning must say.
CHANGES = {
    "hook": (lambda m: m.lm_head.register_forward_hook(lambda _, x, y: y * 0.5), "has a hook"),
    "pre-hook": (lambda m: m.lm_head.register_forward_pre_hook(lambda _, x: -x[0]), "has a hook"),
    "model's hook": (lambda m: m.register_forward_hook(halve_any_logits), "changes its logits"),
    "forward": (replaced_forward, "forward was replaced"),
    "quantised": (quantised("weight"), "not a plain linear layer"),
    "scale": (after_the_head(lambda _, z: z * 1.001), "changes its logits"),
    "cap not yet reached": (after_the_head(lambda _, z: z.clamp(max=200)), "changes its logits"),
    "offset": (after_the_head(lambda _, z: z + torch.arange(VOCAB) / 999), "changes its logits"),
    "padding": (after_the_head(lambda _, z: z[..., :80]), "80 logits for the head's 96 rows"),
    "learned scale": (learned_scale, "a trained parameter"),
}


@contextlib.contextmanager
def one_warning(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(each.message) for each in caught if "grpojit" in str(each.message))
    assert "cannot be fused" in message
    assert reason in message


def assert_scores_its_own_logits(model, wrap=lambda model: model):
    trained = [each for each in model.parameters() if each.requires_grad]
    for support in None, SUPPORT:
        got = wrap(model)(input_ids=IDS, labels=IDS, support_ids=support, fused_lm_head=True)
        logits = model(input_ids=IDS, use_cache=False).logits.double() / SETTINGS["temperature"]
        drawable = logits if support is None else logits.gather(-1, support.roll(-1, 1))
        want = logits.gather(-1, IDS.roll(-1, 1)[..., None])[..., 0] - drawable.logsumexp(-1)
        assert_near(got.log_probs, want[:, :-1])
        assert_near(got.entropy, torch.distributions.Categorical(logits=logits).entropy()[:, :-1])
        gradients = (
            torch.autograd.grad(x.sum(), trained, materialize_grads=True)
            for x in (got.log_probs, want[:, :-1])
        )
        for ours, theirs in zip(*gradients, strict=True):
            assert_near(ours, theirs)


def model_in(kind, model, **keywords):
    settings = {"temperature": SETTINGS["temperature"]}
    return make_trainer(kind, model, TOKENIZER, settings, **keywords).model


@pytest.mark.parametrize("way", ["enable", "trainer"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_with_one_warning_that_gives_the_reason(way, name):
    model, (change, reason) = tiny_model(), CHANGES[name]
    change(model)
    if way == "enable" and name == "quantised":
        # TRL's own forward reads it.
        model.lm_head.bias = None
    model = model_in(trl.GRPOTrainer if way == "enable" else grpojit.trl.GRPOTrainer, model)
    with enabled() if way == "enable" else contextlib.nullcontext(), one_warning(reason):
        assert_scores_its_own_logits(model)


def test_a_real_cap_under_a_key_that_trl_does_not_know():
    config = transformers.RecurrentGemmaConfig(
        **SIZES, block_types=["attention"], logits_soft_cap=2.0
    )
    with enabled(), one_warning("changes its logits"):
        assert_scores_its_own_logits(model_in(trl.GRPOTrainer, tiny_model(config)))


def test_a_head_with_no_weight():
    model = tiny_model()
    quantised("packed")(model)
    with one_warning("Int8Head"):
        assert_scores_its_own_logits(model_in(grpojit.trl.GRPOTrainer, model))


def test_an_adapter_on_the_head_is_followed_or_refused(monkeypatch):
    model = model_in(grpojit.trl.GRPOTrainer, tiny_model(), peft_config=lora("lm_head"))
    with one_warning("has an adapter"):
        assert_scores_its_own_logits(model)

    def build(**settings):
        adapters = lora("lm_head")
        make_trainer(
            grpojit.trl.GRPOTrainer, tiny_model(), TOKENIZER, settings, peft_config=adapters
        )

    with pytest.raises(ValueError, match="cast_lm_head_to_fp32 would pass by the adapter"):
        build(cast_lm_head_to_fp32=True)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(ValueError, match="ROCm, and TRL's would pass by the adapter"):
        build()


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, grpojit.trl.GRPOTrainer])
@pytest.mark.parametrize("tied", [False, True])
def test_pefts_trainable_tokens_are_followed(kind, tied):
    model = tiny_model(transformers.LlamaConfig(**SIZES, tie_word_embeddings=tied))
    ids = list(range(40, 70))
    tokens = lora(trainable_token_indices=ids if tied else {"embed_tokens": ids, "lm_head": ids})
    model = model_in(kind, model, peft_config=tokens)
    for name, parameter in model.named_parameters():
        if "trainable_tokens_delta" in name:
            nn.init.normal_(parameter, std=0.5)
    with enabled(), one_warning("TrainableTokensWrapper"):
        assert_scores_its_own_logits(model)
    assert not hasattr(model.get_output_embeddings(), "bias")


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, grpojit.trl.GRPOTrainer])
def test_the_logits_of_a_copy_are_its_own(kind):
    model = copy.deepcopy(model_in(kind, tiny_model()))
    nn.init.normal_(model.lm_head.weight)
    CHANGES["hook"][0](model)
    # The forward that TRL leaves on the copy would give the logits of the original.
    logits = type(model).forward(model, input_ids=IDS).logits / SETTINGS["temperature"]
    with enabled(), one_warning("has a hook"):
        got = model(input_ids=IDS, labels=IDS, fused_lm_head=True).log_probs
    assert_near(got, logits[:, :-1].log_softmax(-1).gather(-1, IDS[:, 1:, None])[..., 0])


def test_own_logits_leave_out_a_label_that_has_none():
    model = tiny_model()
    CHANGES["padding"][0](model)
    model, ids = model_in(grpojit.trl.GRPOTrainer, model), IDS.index_fill(1, torch.tensor(2), 90)
    with one_warning("80 logits"):
        got = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
    assert torch.equal(got < 0, ids[:, 1:] != 90)


@pytest.mark.parametrize(
    "factor", [lambda ids: 1 + ids[..., None], lambda ids: 1 + torch.arange(ids.shape[1])[:, None]]
)
def test_logits_that_depend_on_the_ids_or_the_positions_are_refused(factor):
    def forward(model, input_ids):
        output = type(model).forward(model, input_ids)
        output.logits = output.logits * factor(input_ids)
        return output

    model = tiny_model()
    model.forward = types.MethodType(forward, model)
    with pytest.raises(RuntimeError, match="depend on a token's position or on the input ids"):
        model_in(grpojit.trl.GRPOTrainer, model)(input_ids=IDS, labels=IDS, fused_lm_head=True)


def test_a_hook_counts_only_while_it_is_there():
    model = model_in(grpojit.trl.GRPOTrainer, tiny_model())
    with counted_calls() as calls:
        assert_scores_its_own_logits(model)
        with model.lm_head.register_forward_hook(lambda _, x, y: -y), one_warning("has a hook"):
            assert_scores_its_own_logits(model)
        assert_scores_its_own_logits(model)
    assert calls == {"fused": 8, "logits": 4}


def test_a_model_whose_logits_cannot_be_had_is_refused():
    model = tiny_model()
    after_the_head(lambda _, logits: logits[:, -1:])(model)
    model = model_in(trl.GRPOTrainer, model)
    refused = pytest.raises(RuntimeError, match=r"cannot score LlamaForCausalLM: .* one call")
    with enabled(), one_warning("could not be checked"), refused:
        model(input_ids=IDS, labels=IDS, fused_lm_head=True)


@pytest.mark.filterwarnings("ignore:grpojit")
@pytest.mark.parametrize("hooked", [False, True])
def test_no_tokens_give_a_gradient_of_zero(hooked):
    model = model_in(grpojit.trl.GRPOTrainer, tiny_model())
    if hooked:
        CHANGES["hook"][0](model)
    model(input_ids=IDS[:, :1], labels=IDS[:, :1], fused_lm_head=True).loss.backward()
    assert not model.lm_head.weight.grad.any()


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, grpojit.trl.GRPOTrainer])
def test_a_compiled_model_is_seen_too(kind):
    model = tiny_model()
    CHANGES["scale"][0](model)
    model = model_in(kind, model)
    with enabled(), one_warning("changes its logits"):
        assert_scores_its_own_logits(model, torch.compile(backend="eager"))
