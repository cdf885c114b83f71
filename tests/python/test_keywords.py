"""Signatures, spellings and the kinds of values that a keyword takes."""

import ctypes
import functools
import inspect
import os
import pydoc
import re
import subprocess
import sys
import warnings

import numpy
import pytest
import torch
from conftest import ROOT
from support import OPERATIONS, assert_near, make_batch, on_each_device

import grpojit
from grpojit._keywords import OPTIONS
from grpojit._native import abi, schema
from grpojit._torch import calls, memory

SURROGATE = "return -min(ratio * advantage, clamp(ratio, 1 - room, 1 + room) * advantage);"


def keywords_of(function):
    parameters = inspect.signature(getattr(grpojit, function)).parameters
    return {name: each for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("function", "operation", "left_out"),
    [
        ("logprobs", "logprobs", {"score_ids", "score_offsets"}),
        ("linear_logprobs", "linear_logprobs", {"score_ids", "score_offsets"}),
        ("token_stats", "logprobs", set()),
        ("linear_token_stats", "linear_logprobs", set()),
        ("grpo_loss", "grpo_loss", set()),
        ("linear_grpo_loss", "linear_grpo_loss", set()),
        ("sample", "sample", {"entropy_over"}),
        ("linear_sample", "linear_sample", {"entropy_over"}),
    ],
)
def test_each_tensor_and_setting_of_the_library_is_a_keyword(function, operation, left_out):
    entry, keywords = schema.OPERATIONS[operation], keywords_of(function)
    tensors = set(entry["tensors"]) - set(entry["outputs"]) - set(entry["required"])
    settings = {n: s for n, s in schema.SETTINGS.items() if s["group"] in entry["setting_groups"]}
    assert keywords.keys() - OPTIONS.keys() == (tensors | settings.keys()) - left_out
    kinds = {"number": ("float", "int"), "integer": "int", "bool": "bool", "enum": "str"}
    for name in settings.keys() - left_out:
        assert keywords[name].annotation.startswith(kinds[settings[name]["type"]])


def test_help_gives_each_keywords_type_default_and_choices():
    text = pydoc.plain(pydoc.render_doc(grpojit.linear_grpo_loss))
    assert re.search(r"The objective:\n +loss_type: str = 'dapo'\n +Picks", text)
    assert "One of token, sequence, geometric." in " ".join(text.split())
    assert re.search(r"advantages: 'Tensor',\s+\*\*keywords", text)


def test_help_explains_every_keyword():
    functions = [getattr(grpojit, name) for name in grpojit.__all__]
    spelled_out = [each for each in functions if hasattr(each, "__signature__")]
    assert grpojit.linear_grpo_loss in spelled_out
    for function in spelled_out:
        for name in keywords_of(function.__name__):
            assert f"{name}: " in str(function.__signature__) + function.__doc__, name


def test_the_advantages_have_the_librarys_defaults():
    for name, each in keywords_of("group_advantages").items():
        if setting := schema.SETTINGS.get(f"advantage_{name}", schema.SETTINGS.get(name)):
            assert each.default == setting["default"]


@pytest.mark.parametrize(
    "name", sorted(set(filter(str.islower, grpojit.__all__)) - {"counters", "share_prefixes"})
)
def test_every_keyword_has_a_type_and_a_default(name):
    parameters = inspect.signature(getattr(grpojit, name)).parameters.values()
    assert {each.kind.name for each in parameters} == {"POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"}
    for each in parameters:
        assert each.annotation is not each.empty
        # No budget of tokens suits every model and card, and no divergence every run.
        required = each.kind is each.POSITIONAL_OR_KEYWORD or each.name in ("max_tokens", "kind")
        assert each.default is not each.empty or required


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_declared_default_changes_nothing(operation):
    batch = make_batch()
    given = {name: each.default for name, each in keywords_of(operation).items() if name != "mask"}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for keywords in [given, dict.fromkeys(given)]:
            assert batch.loss(operation, **keywords) == batch.loss(operation)


def test_mypy_sees_the_keywords(tmp_path):
    (tmp_path / "user.py").write_text(
        "import grpojit\n"
        "grpojit.prewarm(vocab=9, loss_type='grpo', beta=0.1)\n"
        "grpojit.prewarm(vocab=9, loss_type=3)\n"
        "grpojit.linear_logprobs(1, 2, 3, workspace_limt=1)\n"
    )
    # Without the site's packages it does not read PyTorch, which would take minutes.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    report = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "user.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT / "lib/python")},
        capture_output=True,
        text=True,
    ).stdout
    first, second = (line for line in report.splitlines() if "error:" in line)
    assert first.startswith('user.py:3: error: Argument "loss_type"')
    assert second.startswith('user.py:4: error: Unexpected keyword argument "workspace_limt"')


def test_each_ctypes_field_fills_its_place_in_the_c_struct():
    structs = [
        each for each in vars(abi).values() if getattr(each, "__name__", "") in schema.STRUCTS
    ]
    assert len(structs) >= 8
    for struct in structs:
        layout = schema.STRUCTS[struct.__name__]
        assert ctypes.sizeof(struct) == layout["size"]
        starts = [*layout["fields"].values(), layout["size"]]
        for name, _ in struct._fields_:
            if not name.startswith("_"):
                field = getattr(struct, name)
                assert field.offset == layout["fields"][name]
                assert field.offset + field.size in starts, f"{struct.__name__}.{name}"


@pytest.mark.parametrize("value", [4, "4", torch.tensor(4.0), torch.tensor([[4]])])
def test_any_kind_of_loss_scale_reaches_a_deferred_gradient(value):
    batch = make_batch(dtype=torch.float16)
    batch.check("grpo_loss", batch.loss("grpo_loss", loss_scale=value) / 4, 64.0)


@pytest.mark.parametrize(("text", "kept"), [("False", True), ("Backward", True), ("true", False)])
def test_a_flag_may_be_text(text, kept):
    batch = make_batch()
    logits = batch.logits * 1
    batch.loss("grpo_loss", logits, inplace=text)
    assert torch.equal(logits, batch.logits) == kept


def test_an_operator_gives_what_its_function_does():
    batch = make_batch()
    arguments = batch.logits, batch.token_ids, batch.advantages
    settings = {"names": ["loss_type", "loss_scale"], "texts": ["grpo"], "numbers": [4.0]}
    loss, *metrics = torch.ops.grpojit.grpo_loss(*arguments, mask=batch.mask, **settings)
    want, named = grpojit.grpo_loss(*arguments, mask=batch.mask, loss_type="grpo", loss_scale=4)
    assert loss == want
    assert metrics == list(named.values())


@pytest.mark.parametrize(
    ("keywords", "has_kl"),
    [
        ({"beta": 0.1}, True),
        ({"beta": "0.1"}, True),
        ({"beta": torch.tensor([0.1])}, True),
        ({"beta": "0.0"}, False),
        ({"beta": "None"}, False),
        ({}, False),
    ],
)
def test_the_kl_metric_follows_beta(keywords, has_kl):
    batch = make_batch()
    _, metrics = grpojit.grpo_loss(
        batch.logits, batch.token_ids, batch.advantages, ref_logprobs=batch.old_logprobs, **keywords
    )
    assert ("kl" in metrics) == has_kl


@on_each_device
def test_a_one_element_tensor_is_a_number(device):
    batch = make_batch(device)
    numbers = {"temperature": 0.5, "epsilon_high": 0.25, "world_size": 2, "num_items_in_batch": 50}
    numbers |= {"workspace_limit": 1 << 26, "top_entropy_quantile": 0.75, "max_seqlen": 24}

    def loss_with(convert):
        keywords = {name: convert(value) for name, value in numbers.items()}
        parameters = {"room": convert(0.125)}
        return batch.loss(
            "linear_grpo_loss", surrogate=SURROGATE, surrogate_parameters=parameters, **keywords
        )

    want = loss_with(float)
    assert loss_with(numpy.float32) == loss_with(torch.tensor) == want
    assert_near(loss_with(lambda value: torch.tensor([[value]], device=device)), want, 1e-5)
    rewards = torch.rand(8, device=device)
    assert torch.equal(
        grpojit.group_advantages(rewards, torch.tensor(4), epsilon=torch.tensor([0.5])),
        grpojit.group_advantages(rewards, 4, epsilon=0.5),
    )


def results_with_whole_numbers(convert):
    batch, seeds = make_batch(), torch.arange(96).view(4, 24)
    lists = {"top_k": convert(5), "max_support": convert(6), "top_logprobs": convert(2)}
    limits = {"workspace_limit": convert(1 << 26), "max_seqlen": convert(24)}
    target = batch.token_ids.clamp(min=100)
    return [
        *grpojit.sample(batch.logits, seeds, **lists),
        batch.loss("linear_grpo_loss", **limits),
        grpojit.group_advantages(batch.advantages, convert(2)),
        grpojit.cross_entropy(batch.logits, target, ignore_index=convert(100)),
    ]


@pytest.mark.parametrize(
    "convert",
    [
        float,
        str,
        numpy.int32,
        numpy.uint64,
        numpy.float32,
        numpy.array,
        torch.tensor,
        lambda number: torch.tensor([float(number)]),
        lambda number: f" {number:.8e} ",
    ],
)
def test_any_kind_of_whole_number_serves_as_one(convert):
    got, want = results_with_whole_numbers(convert), results_with_whole_numbers(int)
    torch.testing.assert_close(got, want, atol=0, rtol=0)


@pytest.mark.parametrize("value", [2.5, "2.5", torch.tensor(2.5), torch.nan, torch.inf, True])
def test_what_is_no_whole_number_is_refused(value):
    batch, seeds = make_batch(), torch.arange(96).view(4, 24)
    sampler = functools.partial(grpojit.sample, batch.logits, seeds)
    loss = functools.partial(batch.loss, "linear_grpo_loss")
    for function, names in [
        (sampler, ["top_k", "max_support", "top_logprobs"]),
        (loss, ["workspace_limit", "max_seqlen", "vocab_offset", "vocab_size"]),
        (functools.partial(grpojit.group_advantages, batch.advantages), ["group_size"]),
        (functools.partial(grpojit.prewarm, vocab=9), ["vocab", "hidden", "tensor_parallel"]),
    ]:
        for name in names:
            with pytest.raises(ValueError, match=f"^{name} is .*; wanted a whole number"):
                function(**{name: value})


@on_each_device
def test_a_setting_for_each_row_may_have_any_dtype(device):
    logits, seeds = torch.randn(3, 203, device=device), torch.arange(3, device=device)
    ones, top_k = torch.ones_like(seeds), seeds + 1
    want = grpojit.sample(logits, seeds, temperature=ones.float(), top_k=top_k).logprobs
    for dtype in torch.uint8, torch.int16, torch.float32:
        got = grpojit.sample(logits, seeds, temperature=ones.to(dtype), top_k=top_k.to(dtype))
        assert torch.equal(got.logprobs, want)
    faulty = grpojit.sample(logits, seeds, top_k=top_k / 2).logprobs.isnan()
    assert faulty.tolist() == [True, False, True]


@on_each_device
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("loss_scale", ()),
        ("num_items_in_batch", ()),
        ("entropy_coef", ()),
        ("temperature", (4,)),
        ("token_weights", (4, 24)),
        ("surrogate_input", (4, 24)),
        ("mask", (4, 24)),
    ],
)
def test_an_input_that_would_get_no_gradient_may_not_require_one(device, name, shape):
    batch = make_batch(device)
    arguments = batch.logits, batch.token_ids, batch.advantages
    keywords = {name: torch.ones(shape, device=device, requires_grad=True)}
    if name == "surrogate_input":
        keywords["surrogate"] = "return -ratio * surrogate_input;"
    with pytest.raises(ValueError, match=f"{name} requires a gradient"):
        grpojit.grpo_loss(*arguments, **keywords)
    with torch.no_grad():
        assert grpojit.grpo_loss(*arguments, **keywords)[0].isfinite()


def test_a_rollout_that_was_not_detached_is_a_constant():
    batch = make_batch()
    batch.old_logprobs.requires_grad_(), batch.advantages.requires_grad_()
    batch.check("grpo_loss", batch.loss("grpo_loss", ref_logprobs=batch.old_logprobs))


@pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
def test_new_numbers_reuse_the_layout_and_its_leaner_route(monkeypatch, operation):
    def allocate(size, empty, real=memory.buffer):
        if size > 6 << 20:
            refusals.append(size)
            raise torch.cuda.OutOfMemoryError("too much")
        return real(size, empty)

    def step(number):
        more = {"num_items_in_batch": 100 * number} if operation.endswith("loss") else {}
        loss = batch.loss(operation, temperature=number, **more)
        return loss, *torch.autograd.grad(loss, batch.leaves(operation))

    batch, refusals = make_batch(shape=(4, 127), vocab=5000), []
    wanted = step(1.5)
    monkeypatch.setattr(calls, "_layouts", {})
    monkeypatch.setattr(memory, "buffer", allocate)
    step(1.0)
    before = len(calls._layouts), len(refusals)
    assert refusals
    for got, want in zip(step(1.5), wanted, strict=True):
        assert_near(got, want)
    assert (len(calls._layouts), len(refusals)) == before
    with pytest.raises(ValueError, match="temperature"):
        step(-1.0)
    assert_near(step(1.5)[0], wanted[0])


@pytest.mark.parametrize("mark", ["", "\N{BYTE ORDER MARK}"])
def test_a_surrogate_is_source_or_a_path(tmp_path, mark):
    batch, path = make_batch(), tmp_path / "clip.surrogate"
    path.write_text(mark + SURROGATE, encoding="utf-8")
    for surrogate in [mark + SURROGATE, path]:
        keywords = {"surrogate_parameters": {"room": 0.2}, "surrogate": surrogate}
        batch.check("grpo_loss", batch.loss("grpo_loss", **keywords))
    with pytest.raises(FileNotFoundError, match="absent"):
        grpojit.prewarm(vocab=9, surrogate=tmp_path / "absent")


@pytest.mark.parametrize(
    ("operation", "keywords", "error", "cause"),
    [
        ("linear_grpo_loss", {"workspace_limt": 9}, ValueError, "did you mean 'workspace_limit'"),
        ("logprobs", {"temprature": 1}, ValueError, "did you mean 'temperature'"),
        ("grpo_loss", {"beta": torch.ones(2)}, TypeError, r"beta has shape \[2\]"),
        ("grpo_loss", {"beta": [0.1]}, TypeError, "beta is .*wanted a number"),
        ("grpo_loss", {"beta": "much"}, ValueError, "beta is 'much'"),
        ("grpo_loss", {"validate": "maybe"}, ValueError, "validate is 'maybe'"),
        ("grpo_loss", {"surrogate": 3}, TypeError, "surrogate is a int"),
        ("grpo_loss", {"surrogate_parameters": 3}, TypeError, "surrogate_parameters is a int"),
        ("grpo_loss", {"gather_head": print}, TypeError, "does not take gather_head"),
        ("logprobs", {"surrogate": "return 0;"}, TypeError, "setting of the loss"),
        ("logprobs", {"process_group": 0}, TypeError, "process_group is a int"),
        ("grpo_loss", {"data_parallel_group": True}, TypeError, "data_parallel_group is a bool"),
        ("grpo_loss", {"route": "fused"}, ValueError, "only the direct one"),
        ("grpo_loss", {"surrogate_input": torch.ones(4, 24)}, ValueError, "there is none"),
        ("grpo_loss", {"loss_type": 3}, TypeError, "loss_type is a int"),
        ("grpo_loss", {"validate": 2}, ValueError, "validate is 2"),
        ("grpo_loss", {"label_smoothing": 0.1}, ValueError, "option 'label_smoothing'$"),
        ("grpo_loss", {"LOSS_SCALE": 2}, ValueError, "did you mean 'loss_scale'"),
        ("grpo_loss", {"group_size": 4}, TypeError, "pass it to group_advantages"),
        ("grpo_loss", {"accumulate_in_forward": True}, TypeError, "does not take"),
        ("linear_grpo_loss", {"accumulate_in_forward": True}, ValueError, "needs a grad_weight_b"),
        ("linear_grpo_loss", {"num_items_in_batch": torch.tensor(-1)}, ValueError, "0 or more"),
        ("linear_grpo_loss", {"loss_scale": torch.tensor(torch.inf)}, ValueError, "finite"),
        (
            "logprobs",
            {"temperature": torch.ones((), requires_grad=True)},
            ValueError,
            "temperature requires a gradient",
        ),
    ],
)
def test_a_wrong_keyword_is_named(operation, keywords, error, cause):
    with pytest.raises(error, match=cause):
        make_batch().loss(operation, **keywords)
