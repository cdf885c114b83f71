"""Signatures, spellings and the kinds of values that a keyword takes."""

import ctypes
import inspect
import os
import runpy
import subprocess
import sys
import warnings

import numpy
import pytest
import torch
from conftest import ROOT
from support import OPERATIONS, assert_near, make_batch, on_each_device

import grpojit
from grpojit import _abi, _calls, _device, _schema

SURROGATE = "return -min(ratio * advantage, clamp(ratio, 1 - room, 1 + room) * advantage);"


def test_the_signatures_are_current():
    written = runpy.run_path(str(ROOT / "tools/python_signatures.py"))["files"]()
    stale = [path.name for path, text in written.items() if path.read_text() != text]
    assert not stale, "run tools/python_signatures.py"


@pytest.mark.parametrize(
    "name", [*OPERATIONS, "token_stats", "linear_token_stats", "group_advantages", "prewarm"]
)
def test_every_keyword_has_a_type_and_a_default(name):
    parameters = inspect.signature(getattr(grpojit, name)).parameters.values()
    assert {each.kind.name for each in parameters} == {"POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"}
    for each in parameters:
        assert each.annotation is not each.empty
        assert each.default is not each.empty or each.kind is each.POSITIONAL_OR_KEYWORD


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_declared_default_changes_nothing(operation):
    batch = make_batch()
    defaults = inspect.unwrap(getattr(grpojit, operation)).__kwdefaults__
    given = {name: value for name, value in defaults.items() if name != "mask"}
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
        each for each in vars(_abi).values() if getattr(each, "__name__", "") in _schema.STRUCTS
    ]
    assert len(structs) >= 8
    for struct in structs:
        layout = _schema.STRUCTS[struct.__name__]
        assert ctypes.sizeof(struct) == layout["size"]
        starts = [*layout["fields"].values(), layout["size"]]
        for name, _ in struct._fields_:
            if not name.startswith("_"):
                field = getattr(struct, name)
                assert field.offset == layout["fields"][name]
                assert field.offset + field.size in starts, f"{struct.__name__}.{name}"


@pytest.mark.parametrize("spelling", ["loss_scale", "loss-scale", "LOSS_SCALE"])
@pytest.mark.parametrize("value", [4, "4", torch.tensor(4.0), torch.tensor([[4]])])
def test_any_spelling_of_the_loss_scale_reaches_a_deferred_gradient(spelling, value):
    batch = make_batch(dtype=torch.float16)
    batch.check("grpo_loss", batch.loss("grpo_loss", **{spelling: value}) / 4, 64.0)


@pytest.mark.parametrize(("text", "kept"), [("False", True), ("Backward", True), ("true", False)])
def test_a_flag_may_be_text(text, kept):
    batch = make_batch()
    logits = batch.logits * 1
    batch.loss("grpo_loss", logits, inplace=text)
    assert torch.equal(logits, batch.logits) == kept


def test_an_operator_takes_the_same_spellings():
    batch = make_batch(dtype=torch.float16)
    arguments = batch.logits, batch.token_ids, batch.advantages
    gradients = []
    for keywords in [{"settings": "LOSS_SCALE", "numbers": [4.0]}, {}]:
        loss, metrics = torch.ops.grpojit.grpo_loss(*arguments, **keywords)
        assert metrics.shape == (5,)
        gradients += torch.autograd.grad(loss, batch.logits, torch.tensor(1.0 if keywords else 4.0))
    assert torch.equal(*gradients)


@pytest.mark.parametrize(
    ("keywords", "has_kl"),
    [
        ({"Beta": 0.1}, True),
        ({"beta": "0.1"}, True),
        ({"beta": torch.tensor([0.1])}, True),
        ({"beta": "0.0"}, False),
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


@pytest.mark.parametrize("keywords", [{"group_size": 4}, {"Advantage_Estimator": "dr_grpo"}])
def test_a_loss_warns_of_the_settings_of_the_advantages(keywords):
    batch = make_batch()
    with pytest.warns(UserWarning, match="ignores .*; pass it to group_advantages") as caught:
        loss = batch.loss("grpo_loss", **keywords)
    assert caught[0].filename.endswith("support.py")
    batch.check("grpo_loss", loss)


@pytest.mark.parametrize("operation", ["linear_logprobs", "linear_grpo_loss"])
def test_new_numbers_reuse_the_layout_and_its_leaner_route(monkeypatch, operation):
    def allocate(size, empty, real=_device.buffer):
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
    monkeypatch.setattr(_calls, "_layouts", {})
    monkeypatch.setattr(_device, "buffer", allocate)
    step(1.0)
    before = len(_calls._layouts), len(refusals)
    assert refusals
    for got, want in zip(step(1.5), wanted, strict=True):
        assert_near(got, want)
    assert (len(_calls._layouts), len(refusals)) == before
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
