"""grpojit's head inside TRL's trainers, against TRL's own."""

import contextlib
import copy
import functools
import runpy
import sys
import warnings

import accelerate
import datasets
import pytest
import torch
import transformers
import trl
from conftest import ROOT
from support import assert_near, make_batch, on_each_device
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import utils
from trl_runs import PROMPTS, QUIET_ON_THE_CPU, history, make_trainer, numbered_tokenizer, reward
from trl_support import (
    SETTINGS,
    SIZES,
    TOKENIZER,
    VOCAB,
    assert_same_steps,
    counted_calls,
    enabled,
    lora,
    saved_model,
    tiny_model,
)

import grpojit.trl
from grpojit.trl import _memory

pytestmark = pytest.mark.filterwarnings("error:grpojit", "ignore:grpojit replaces only the head")
OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def distinct_rollout(prompts, _trainer):
    """Tokens with one context have one entropy, and rounding would decide a quantile among them."""
    ids = torch.randint(3, VOCAB, (len(prompts), 16))
    return {
        "prompt_ids": ids[:, :4].tolist(),
        "completion_ids": ids[:, 4:].tolist(),
        "logprobs": None,
    }


@pytest.mark.parametrize(
    ("config", "settings", "keywords"),
    [
        (
            None,
            {"entropy_coef": 0.1, "top_entropy_quantile": 0.6},
            {"rollout_func": distinct_rollout},
        ),
        (transformers.Gemma2Config(**SIZES, head_dim=16, final_logit_softcapping=3.0), {}, {}),
        (transformers.CohereConfig(**SIZES, logit_scale=0.3), {"cast_lm_head_to_fp32": True}, {}),
        (transformers.GraniteConfig(**SIZES, logits_scaling=4.0), {"loss_type": "grpo"}, {}),
        (transformers.Qwen3MoeConfig(**SIZES, num_experts=8), {"router_aux_loss_coef": 0.5}, {}),
        (
            None,
            {"gradient_checkpointing": True},
            {"peft_config": lora(modules_to_save=["lm_head"])},
        ),
    ],
    ids=["plain", "softcap", "scale", "divisor", "experts", "modules_to_save"],
)
def test_our_grpo_trainer_takes_stocks_steps(tmp_path, config, settings, keywords):
    arguments = saved_model(tmp_path, config), TOKENIZER, SETTINGS | settings
    stock = history(make_trainer(trl.GRPOTrainer, *arguments, **keywords))
    with counted_calls() as calls:
        ours = history(make_trainer(grpojit.trl.GRPOTrainer, *arguments, **keywords))
    # Four forwards and backwards, and an old and a reference pass for each of two rollouts.
    assert calls == {"fused": 12, "logits": 0}
    assert_same_steps(ours, stock)


def stock_trainer(name, model):
    answers = [f" {3 + i} {40 - i} {7 * i + 5}" for i in range(8)]
    prompts = [f"{20 + i} {9 + i}" for i in range(8)]
    sampled = {"prompt": PROMPTS * 2}, {"num_generations": 4, "max_completion_length": 8}
    columns, settings = {
        "GRPO": sampled,
        "RLOO": sampled,
        "SFT": ({"prompt": prompts, "completion": answers}, {}),
        "DPO": ({"prompt": prompts, "chosen": answers, "rejected": answers[::-1]}, {}),
        "KTO": ({"prompt": prompts, "completion": answers, "label": [True, False] * 4}, {}),
    }[name]
    transformers.set_seed(0)
    common = QUIET_ON_THE_CPU | {"max_steps": 2, "learning_rate": 1e-3}
    return getattr(trl, f"{name}Trainer")(
        model=model,
        processing_class=TOKENIZER,
        train_dataset=datasets.Dataset.from_dict(columns),
        args=getattr(trl, f"{name}Config")(**common | settings),
        **({"reward_funcs": reward} if settings else {}),
    )


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "SFT", "DPO", "KTO"])
def test_enable_leaves_each_trainers_steps_as_they_were(tmp_path, name):
    model = saved_model(tmp_path)
    stock = history(stock_trainer(name, model))
    with enabled(), counted_calls() as calls:
        ours = history(stock_trainer(name, model))
    assert calls["fused"] >= 4
    assert calls["logits"] == 0
    assert_same_steps(ours, stock)


def assert_forward_matches_stock(model, inputs, prepare=lambda model: model, fused=1):
    """Every field of TRL's fused forward, and the gradients through those that have one."""
    utils.add_fused_lm_head(model, temperature=0.8, outputs=OUTPUTS)
    model = prepare(model)
    want = model(**inputs, fused_lm_head=True)
    with enabled(), counted_calls() as calls:
        got = model(**inputs, fused_lm_head=True)
    assert calls == {"fused": fused, "logits": 0}
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].requires_grad) == (
            want[name].dtype,
            want[name].requires_grad,
        )
        assert_near(got[name], want[name])
    gradients = (
        torch.autograd.grad(
            sum(field.sin().sum() for field in output.values() if field.requires_grad),
            list(model.parameters()),
            materialize_grads=True,
        )
        for output in (got, want)
    )
    assert_near(*(torch.cat([whole_of(each).flatten() for each in all_]) for all_ in gradients))


def whole_of(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@on_each_device
@pytest.mark.parametrize("with_support", [False, True])
@pytest.mark.parametrize("with_scores", [False, True])
def test_the_forward_that_async_grpo_calls(device, with_support, with_scores):
    """The trainer itself needs a vLLM server and FlashAttention 3."""
    model = tiny_model(transformers.PhiConfig(**SIZES)).to(device)
    torch.nn.init.normal_(model.lm_head.bias)
    ids, labels = torch.randint(3, VOCAB, (2, 1, 12), device=device)
    support = (labels[..., None] + 7 * torch.arange(6, device=device)) % VOCAB
    support[:, ::2, 3:] = -1
    inputs = {
        "input_ids": ids,
        "shift_labels": labels.index_fill(1, torch.arange(3, device=device), -100),
        "support_ids": support if with_support else None,
        "score_ids": support[..., 1:5] if with_scores else None,
    }
    assert_forward_matches_stock(model, inputs)


IDS = torch.arange(3, 19).view(2, 8)
SCORED = {"input_ids": IDS, "labels": IDS}


def copied_for_another_trainer(model):
    model = copy.deepcopy(model)
    utils.add_fused_lm_head(model, temperature=0.8, outputs=OUTPUTS)
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        copy.deepcopy,
        copied_for_another_trainer,
        functools.partial(accelerate.utils.other.compile_regions, backend="eager"),
        lambda model: accelerate.utils.other.compile_regions_deepspeed(model, backend="eager")
        or model,
    ],
    ids=["copy", "copy of a trainer's", "regions", "regions in place"],
)
def test_a_copied_or_regionally_compiled_model_is_fused(prepare):
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 2})
    # Which modules are wrapped is what matters here, and compiling them would take long.
    with torch.compiler.set_stance("force_eager"):
        assert_forward_matches_stock(tiny_model(config), SCORED, prepare)


def test_a_tensor_parallel_head_is_fused():
    parallel = pytest.importorskip("transformers.distributed.tensor_parallel")
    model, store = tiny_model(), torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        plan = dict.fromkeys(["lm_head", "lm_head.weight"], type(model)._tp_plan["lm_head"])
        mesh = init_device_mesh("cpu", (1,), mesh_dim_names=("tp",))
        parallel.apply_tensor_parallelism(model, mesh, plan)
        assert isinstance(model.lm_head.weight, DTensor)
        assert_forward_matches_stock(model, SCORED)
    finally:
        torch.distributed.destroy_process_group()


def test_a_label_with_no_row_in_the_head_gets_stocks_numbers():
    model, ids = tiny_model(), IDS.index_fill(1, torch.tensor(2), VOCAB)
    model.set_input_embeddings(torch.nn.Embedding(VOCAB + 8, 32))
    assert_forward_matches_stock(model, {"input_ids": ids, "labels": ids}, fused=0)


def test_a_model_in_float64_gets_stocks_numbers():
    assert_forward_matches_stock(tiny_model().double(), SCORED, fused=0)


def test_an_offloaded_head():
    if trl.__version__ == "1.17.1":
        pytest.skip("this TRL cannot read an offloaded head")
    model = make_trainer(grpojit.trl.GRPOTrainer, tiny_model(), TOKENIZER, {}).model
    want = score(model)
    accelerate.cpu_offload(model, execution_device="cpu")
    assert model.lm_head.weight.is_meta
    assert torch.equal(score(model), want)


def test_a_multimodal_model():
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**SIZES), image_token_index=3
    )
    model = tiny_model(config, transformers.AutoModelForImageTextToText)
    ids = torch.cat([torch.full((2, 4), 3), torch.randint(4, VOCAB, (2, 6))], dim=1)
    inputs = {
        "input_ids": ids,
        "pixel_values": torch.randn(2, 3, 8, 8),
        "labels": ids.masked_fill(ids == 3, -100),
    }
    assert_forward_matches_stock(model, inputs)


def score(model):
    return model(**SCORED, fused_lm_head=True).log_probs


def test_our_trainer_and_disable_leave_other_models_to_trl():
    ours, stock = (
        make_trainer(kind, tiny_model(), TOKENIZER, {}).model
        for kind in (grpojit.trl.GRPOTrainer, trl.GRPOTrainer)
    )

    def fused_calls(model):
        with counted_calls() as calls:
            score(model)
        return calls["fused"]

    assert (fused_calls(ours), fused_calls(stock)) == (1, 0)
    with enabled():
        grpojit.trl.enable()
        assert (fused_calls(ours), fused_calls(stock)) == (1, 1)
    assert (fused_calls(ours), fused_calls(stock)) == (1, 0)
    assert utils._ChunkedLogProbFunction is ChunkedLogProbFunction


def test_the_memory_limit_reaches_the_library():
    stock = make_trainer(trl.GRPOTrainer, tiny_model(), TOKENIZER, {})
    ours = make_trainer(grpojit.trl.GRPOTrainer, tiny_model(), TOKENIZER, {}, workspace_limit=2)
    with enabled(workspace_limit="1"):
        for limit, trainer in (1, stock), (2, ours):
            with pytest.raises(RuntimeError, match=f"workspace_limit is {limit} bytes"):
                score(trainer.model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workspace_limit": 0}, "workspace_limit is 0"),
        ({"workspace_limit": 1.5}, "workspace_limit is 1.5"),
        ({"gradient_tolerance": 2}, "gradient_tolerance is 2"),
        ({"gradient_work": torch.zeros(3)}, r"gradient_work has .*\[3\]"),
        ({"entropy_over": "supports"}, "supports"),
        ({"route": "quick"}, "route is quick"),
        ({"route": "direct"}, "route is direct"),
        ({"autotune": "yes"}, "autotune is yes"),
        ({"allow_tf32": "maybe"}, "allow_tf32 is 'maybe'"),
    ],
)
def test_a_wrong_option_is_refused_when_it_is_given(options, cause):
    with pytest.raises(ValueError, match=cause):
        grpojit.trl.enable(**options)
    assert utils._ChunkedLogProbFunction is ChunkedLogProbFunction
    if options.keys() <= {"workspace_limit", "gradient_tolerance", "gradient_work"}:
        with pytest.raises(ValueError, match=cause):
            grpojit.trl.GRPOTrainer(**options)


@pytest.mark.parametrize(("precision", "allowed"), [("high", True), ("highest", False)])
def test_tf32_follows_pytorch(monkeypatch, precision, allowed):
    seen = {}
    monkeypatch.setattr(_memory, "linear_token_stats", lambda *_, **k: seen.update(k) or ())
    batch = make_batch(shape=(1, 4))
    torch.set_float32_matmul_precision(precision)
    try:
        with enabled():
            utils._ChunkedLogProbFunction.apply(
                batch.hidden[0], batch.weight, None, batch.token_ids[0], 1.0, 64
            )
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen["allow_tf32"] is allowed


@pytest.mark.parametrize(
    ("hidden_dtype", "weight_dtype", "autocast"),
    [
        (torch.float32, torch.float32, True),
        (torch.bfloat16, torch.float32, False),
        (torch.float32, torch.bfloat16, False),
    ],
)
def test_the_gemm_takes_the_dtype_that_trls_does(hidden_dtype, weight_dtype, autocast):
    batch = make_batch(shape=(1, 24))
    hidden, weight = batch.hidden[0].to(hidden_dtype), batch.weight.to(weight_dtype)
    with enabled(), torch.autocast("cpu", enabled=autocast):
        got = utils._ChunkedLogProbFunction.apply(hidden, weight, None, batch.token_ids[0], 1.0, 64)
    dtype = torch.bfloat16 if autocast else hidden_dtype
    want = batch.statistics(hidden.to(dtype).double()[None], weight.to(dtype).double())
    assert_near(got[0], want[0][0], 1e-5)


def test_an_untested_trl_gets_a_warning(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "9.0.0")
    with pytest.warns(UserWarning, match="this is 9.0.0"), enabled():
        assert utils._ChunkedLogProbFunction is not ChunkedLogProbFunction


def test_a_head_function_with_other_arguments_is_refused(monkeypatch):
    class Changed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight, targets, top_k): ...

    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Changed)
    for start in grpojit.trl.enable, grpojit.trl.GRPOTrainer:
        with pytest.raises(ImportError, match=r"cannot replace the head function .* 'top_k'"):
            start()
    assert utils._ChunkedLogProbFunction is Changed


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, grpojit.trl.GRPOTrainer])
def test_rocm_keeps_trls_head_with_one_warning(monkeypatch, kind):
    model = make_trainer(kind, tiny_model(), TOKENIZER, {}).model
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with warnings.catch_warnings(record=True) as caught, counted_calls() as calls:
        warnings.simplefilter("always")
        with enabled() if kind is trl.GRPOTrainer else contextlib.nullcontext():
            assert torch.equal(score(model), score(model))
    assert [str(each.message) for each in caught] == [
        "grpojit has no kernels for ROCm, so TRL keeps its own"
    ]
    assert calls == {"fused": 0, "logits": 0}


def test_another_kind_of_device_keeps_trls_head(monkeypatch):
    monkeypatch.setattr(ChunkedLogProbFunction, "apply", lambda *arguments: arguments)
    arguments = *torch.empty(2, 4, 8, device="meta"), None, None, 1.0, 64
    with enabled(), pytest.warns(UserWarning, match="no kernels for meta"):
        assert utils._ChunkedLogProbFunction.apply(*arguments)[0] is arguments[0]


def test_the_example_learns(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["trl_grpo.py", "--cpu"])
    try:
        runpy.run_path(ROOT / "examples/trl_grpo.py", run_name="__main__")
    finally:
        grpojit.trl.disable()
    *_, first, last, calls = (line.split()[-1] for line in capsys.readouterr().out.splitlines())
    assert float(last) > float(first) + 0.3
    assert int(calls) > 0


def test_the_learning_example_gives_stocks_rewards(monkeypatch, tmp_path, capsys):
    sizes = SIZES | {"vocab_size": 24, "initializer_range": 0.02}
    model = saved_model(tmp_path, transformers.LlamaConfig(**sizes))
    tokenizer = numbered_tokenizer(24)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    tokenizer.save_pretrained(model)
    monkeypatch.setattr(sys, "argv", ["", "--cpu", "--steps", "5", "--model", model])
    try:
        with counted_calls() as calls:
            runpy.run_path(ROOT / "examples/trl_learning.py", run_name="__main__")
    finally:
        grpojit.trl.disable()
    stock, ours = (line.split(": ")[1] for line in capsys.readouterr().out.splitlines()[-2:])
    assert ours == stock and float(stock.split()[0]) > 0
    assert calls["fused"] > 0
