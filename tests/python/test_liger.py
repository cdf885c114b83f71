"""The drop-ins for Liger, against the installed liger-kernel."""

import inspect

import liger_kernel.chunked_loss
import liger_kernel.ops.grpo_loss
import liger_kernel.transformers.grpo_loss
import pytest
import torch
from support import assert_near, make_batch, needs_gpu, on_each_device

import grpojit.liger

LIGER_SETTINGS = [
    {},
    {"loss_type": "grpo", "delta": 1.5, "use_bias_correction_kl": True, "temperature": 0.8},
    {"loss_type": "bnpo", "beta": 0.0},
    {"loss_type": "dr_grpo", "max_completion_length": 50},
    {"loss_type": "cispo", "epsilon_high": 1.3},
    {"loss_type": "sapo", "sapo_temperature_neg": 2.0},
    {"loss_type": "vespo", "vespo_k_neg": 0.5},
    {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    {"loss_type": "luspo", "importance_sampling_level": "sequence", "beta": 0.0},
]
each_liger_setting = pytest.mark.parametrize(
    "settings", LIGER_SETTINGS, ids=lambda each: "-".join(map(str, each.values()))
)


def assert_same(got, want, leaves, tolerance=2e-4):
    """Of nested results, whose first is differentiable."""
    assert type(got[-1]) is type(want[-1])
    flat = [torch.utils._pytree.tree_leaves(each) for each in (got, want)]
    for ours, theirs in zip(*flat, strict=True):
        if theirs is None:
            assert ours is None
        else:
            assert_near(ours, theirs, tolerance)
    upstream = torch.linspace(1, 2, got[0].numel(), device=got[0].device).view_as(got[0])
    gradients = [torch.autograd.grad(each[0], leaves, upstream) for each in (got, want)]
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            grpojit.liger.LigerFusedLinearGRPOLoss.__init__,
            liger_kernel.chunked_loss.LigerFusedLinearGRPOLoss.__init__,
        ),
        (
            grpojit.liger.LigerFusedLinearGRPOLoss.forward,
            liger_kernel.chunked_loss.LigerFusedLinearGRPOLoss.forward,
        ),
        (
            grpojit.liger.LigerFusedLinearJSDLoss.__init__,
            liger_kernel.chunked_loss.LigerFusedLinearJSDLoss.__init__,
        ),
        (
            grpojit.liger.LigerFusedLinearJSDLoss.forward,
            liger_kernel.chunked_loss.LigerFusedLinearJSDLoss.forward,
        ),
        (
            grpojit.liger.LigerFusedLinearJSD.__init__,
            liger_kernel.transformers.LigerFusedLinearJSD.__init__,
        ),
        (
            grpojit.liger.LigerFusedLinearJSD.forward,
            liger_kernel.transformers.LigerFusedLinearJSD.forward,
        ),
        (grpojit.liger.triton_grpo_loss, liger_kernel.transformers.grpo_loss.triton_grpo_loss),
        (
            grpojit.liger.fused_selective_log_softmax,
            liger_kernel.ops.grpo_loss.fused_selective_log_softmax,
        ),
    ],
)
def test_names_and_defaults(ours, theirs):
    parameters = [
        [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (ours, theirs)
    ]
    added = [("gradient_tolerance", 0), ("gradient_work", None)]
    added = [("vocab_size", None)] if "JSD" in ours.__qualname__ else added
    assert parameters[0] == parameters[1] + (added if ours.__name__ == "__init__" else [])


@on_each_device
@each_liger_setting
def test_ligers_fused_loss(device, settings):
    batch, reference = make_batch(device, torch.float32), make_batch(device, torch.float32, seed=1)
    bias = torch.linspace(-0.01, 0.01, 203, device=device).requires_grad_()
    keywords = {
        "bias": bias,
        "old_per_token_logps": batch.old_logprobs,
        "ref_input": batch.hidden.detach() + reference.hidden.detach() / 10,
        "ref_weight": batch.weight.detach(),
        "vllm_is_ratio": torch.linspace(0.5, 1.5, 4, device=device),
        "num_items_in_batch": torch.tensor(100),
    }
    arguments = batch.hidden, batch.weight, batch.token_ids, batch.mask.float(), batch.advantages
    got, want = (
        module.LigerFusedLinearGRPOLoss(compiled=False, **settings)(*arguments, **keywords)
        for module in (grpojit.liger, liger_kernel.chunked_loss)
    )
    assert_same(got, want, [batch.hidden, batch.weight, bias])


@on_each_device
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_ligers_fused_loss_casts_the_head_to_the_hidden_states(device, dtypes):
    batch = make_batch(device, torch.bfloat16)
    leaves = [
        leaf.detach().to(dtype).requires_grad_()
        for leaf, dtype in zip([batch.hidden, batch.weight], dtypes, strict=True)
    ]

    def loss_of(module, hidden, weight):
        return module.LigerFusedLinearGRPOLoss(compiled=False)(
            hidden,
            weight,
            batch.token_ids,
            batch.mask,
            batch.advantages,
            ref_input=hidden.detach() / 2,
            ref_weight=weight.detach(),
        )

    # The values are those of bf16, and Liger would round its logits to that too.
    want = loss_of(liger_kernel.chunked_loss, *(leaf.float() for leaf in leaves))
    assert_same(loss_of(grpojit.liger, *leaves), want, leaves, 5e-3)


@pytest.mark.parametrize("value", [0.5, 2])
def test_ligers_losses_refuse_a_mask_that_weighs(value):
    batch = make_batch()
    mask = batch.mask * value
    with pytest.raises(ValueError, match="attention_mask holds values other than 0 and 1"):
        grpojit.liger.LigerFusedLinearGRPOLoss(use_ref_model=False)(
            batch.hidden, batch.weight, batch.token_ids, mask, batch.advantages
        )
    with pytest.raises(ValueError, match="completion_mask holds"):
        grpojit.liger.triton_grpo_loss(*triton_arguments(batch)[:-1], mask, reduce=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss_type": "gspo"}, "loss_type is 'gspo'"),
        ({"loss_type": "cispo"}, "epsilon_high is 0.2"),
        ({"loss_type": "dr_grpo"}, "needs max_completion_length"),
        ({"epsilon_low": -1}, "epsilon_low is -1"),
        ({"temperature": 0}, "temperature is 0"),
        ({"beta": "much"}, "beta is 'much'"),
        ({"sapo_temperature_neg": 0}, "sapo_temperature_neg is 0"),
        ({"gradient_work": torch.zeros(3)}, "gradient_work has"),
    ],
)
def test_a_wrong_option_is_refused_when_it_is_given(options, cause):
    with pytest.raises(ValueError, match=cause):
        grpojit.liger.LigerFusedLinearGRPOLoss(**options)


def test_as_in_liger_no_log_ratio_is_clamped():
    batch = make_batch()
    arguments = batch.hidden, batch.weight, batch.token_ids, batch.mask, batch.advantages
    got, want = (
        module.LigerFusedLinearGRPOLoss(0, compiled=False, use_ref_model=False)(
            *arguments, old_per_token_logps=batch.old_logprobs - 25
        )
        for module in (grpojit.liger, liger_kernel.chunked_loss)
    )
    assert_same(got, want, [batch.hidden, batch.weight])


def for_triton(settings):
    return {name.replace("epsilon", "eps"): value for name, value in settings.items()}


def triton_arguments(batch):
    logits = torch.nn.functional.pad(batch.logits, (0, 0, 0, 1), value=1)
    return (
        logits,
        batch.old_logprobs,
        batch.old_logprobs / 1.1,
        batch.token_ids,
        batch.advantages,
        batch.mask.int(),
    )


@needs_gpu
@each_liger_setting
@pytest.mark.parametrize("reduce", [False, True])
def test_ligers_triton_loss(settings, reduce):
    batch = make_batch("cuda", torch.float32)
    weights = torch.linspace(0.5, 1.5, 96, device="cuda").view(4, 24).where(batch.mask, 1)
    got, want = (
        module.triton_grpo_loss(
            *triton_arguments(batch), reduce=reduce, vllm_is_ratio=weights, **for_triton(settings)
        )
        for module in (grpojit.liger, liger_kernel.transformers.grpo_loss)
    )
    if not reduce and settings.get("importance_sampling_level") == "sequence":
        # Liger's backward of these takes only the sum of a sequence's upstream gradients.
        got, want = ((each[0].sum(1), *each) for each in (got, want))
    assert_same(got, want, [batch.logits])


@each_liger_setting
def test_the_losses_by_token_add_up_to_the_reduced_one(settings):
    batch = make_batch()
    settings = for_triton(settings) | {"vllm_is_ratio": torch.linspace(0.5, 1.5, 4)}
    loss, metrics = grpojit.liger.triton_grpo_loss(
        *triton_arguments(batch), reduce=True, **settings
    )
    by_token, kl, clipped = grpojit.liger.triton_grpo_loss(*triton_arguments(batch), **settings)
    reduce = liger_kernel.transformers.grpo_loss._reduce_grpo_loss
    reduced = reduce(
        by_token,
        batch.mask,
        settings.get("loss_type", "dapo"),
        settings.get("max_completion_length"),
    )
    means = [each.sum() / batch.mask.sum() for each in (kl, clipped) if each is not None]
    assert_same((loss, metrics), (reduced, means), [batch.logits])


@on_each_device
def test_ligers_selective_log_softmax(device):
    batch = make_batch(device, torch.float32)
    logits = triton_arguments(batch)[0]
    ids, mask = (torch.nn.functional.pad(each, (5, 0)) for each in (batch.token_ids, batch.mask))
    got = grpojit.liger.fused_selective_log_softmax(logits, ids, mask=mask)
    assert not got.requires_grad
    assert_near(got, batch.statistics(batch.logits / 0.9)[0] * batch.mask)
    if device == "cuda":
        assert_near(
            got, liger_kernel.ops.grpo_loss.fused_selective_log_softmax(logits, ids, mask=mask)
        )


@on_each_device
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beta": 0.0, "weight_hard_loss": 0.0, "temperature": 2.0},
        {"beta": 1.0, "temperature": 0.7, "return_soft_hard_loss": True},
    ],
)
def test_ligers_fused_jsd(device, settings):
    student = make_batch(device, torch.float32)
    teacher = make_batch(device, torch.float32, width=48, seed=1)
    leaves = [student.hidden, student.weight, student.logits[0, 0].detach().requires_grad_()]
    results = []
    for module in grpojit.liger, liger_kernel.chunked_loss:
        result = module.LigerFusedLinearJSDLoss(compiled=False, **settings)(
            student.hidden.flatten(0, 1),
            student.weight,
            teacher.hidden.flatten(0, 1),
            teacher.weight,
            student.token_ids.where(student.mask, -100).flatten(),
            leaves[2],
            teacher.logits[0, 0],
        )
        results.append(result if isinstance(result, tuple) else (result,))
    assert_same(*results, leaves[:2])


@on_each_device
def test_ligers_fused_jsd_without_a_cross_entropy(device):
    student = make_batch(device, torch.float32)
    teacher = make_batch(device, torch.float32, width=48, seed=1)
    heads = [each.flatten(0, -2) for b in (student, teacher) for each in (b.hidden, b.weight)]
    labels = student.token_ids.where(student.mask, -100).flatten()
    # Its namesake's kernel needs a GPU.
    theirs = liger_kernel.chunked_loss.LigerFusedLinearJSDLoss(0, 1, 0.2, -100, 2.0, False)
    if device == "cuda":
        theirs = liger_kernel.transformers.LigerFusedLinearJSD(0.2, temperature=2.0)
    ours = grpojit.liger.LigerFusedLinearJSD(0.2, temperature=2.0)
    assert_same(*((each(*heads, labels),) for each in (ours, theirs)), heads[:2])
