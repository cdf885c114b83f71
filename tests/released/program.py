"""A Python program of release 0.1.0. It prints what every function, operator and drop-in gives.

results.json is its output under that release.
"""

import torch

import grpojit
from grpojit import liger, verl

B, T, H, V = 2, 3, 4, 5


def waves(*shape, step):
    """Unlike random numbers, these are the same in every version of PyTorch."""
    return (torch.arange(1, torch.Size(shape).numel() + 1) * step).sin().view(shape)


hidden = waves(B, T, H, step=1.3).requires_grad_()
weight = waves(V, H, step=2.1).requires_grad_()
bias = waves(V, step=0.7).requires_grad_()
logits = (2 * waves(B, T, V, step=0.9)).requires_grad_()
ids = torch.tensor([[0, 3, 1], [4, 2, 2]])
mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
advantages = torch.tensor([0.8, -1.3])
exact = logits.detach().log_softmax(-1).gather(-1, ids[..., None])[..., 0]
old = exact + torch.tensor([[-0.5, 0.1, -0.1], [0.6, -0.9, 0.0]])
ref = exact + waves(B, T, step=2.9)
rewards = torch.tensor([1.0, 0.0, 0.5, 2.0, 4.0, 4.5])
results = {}


def numbers(value):
    if isinstance(value, tuple | list):
        return [number for each in value for number in numbers(each)]
    return [] if value is None else torch.as_tensor(value).flatten().tolist()


def record(name, *outputs):
    """Keeps the outputs, and a projection of each gradient of those that have one."""
    tensors = [each for each in outputs if getattr(each, "requires_grad", False)]
    if tensors:
        total = sum((each * waves(*each.shape, step=0.4)).sum() for each in tensors)
        found = torch.autograd.grad(total, [logits, hidden, weight, bias], allow_unused=True)
        outputs += tuple((g * waves(*g.shape, step=1.7)).sum() for g in found if g is not None)
    results[name] = [float(f"{number:.6g}") for number in numbers(outputs)]


def record_loss(name, loss, metrics):
    released = "kl mean_entropy clip_ratio clip_ratio_low clip_ratio_high logprobs entropy"
    record(name, loss, [metrics.get(key) for key in released.split()])


def loss_with(name=None, **keywords):
    name = name or " ".join(f"{key}={value}" for key, value in keywords.items())
    keywords = {"mask": mask, "old_logprobs": old} | keywords
    record_loss(f"grpo_loss {name}", *grpojit.grpo_loss(logits * 1, ids, advantages, **keywords))


def logprob_functions():
    transform = {"temperature": 0.7, "logit_scale": 1.5, "logit_softcap": 4}
    record("logprobs", *grpojit.logprobs(logits, ids))
    record("logprobs transformed", *grpojit.logprobs(logits, ids, mask=mask, **transform))
    record("logprobs in place", *grpojit.logprobs(logits * 1, ids, inplace=True, validate=True))
    record("logprobs by name", *grpojit.logprobs(token_ids=ids, logits=logits, temperature=None))
    record("linear_logprobs", *grpojit.linear_logprobs(hidden, weight, ids))
    planning = {"workspace_limit": 1 << 26, "autotune": "off", "allow_tf32": False}
    for route in ("auto", "portable", "portable_lean"):
        keywords = {"bias": bias, "mask": mask, "route": route} | transform | planning
        record(
            f"linear_logprobs {route}", *grpojit.linear_logprobs(hidden, weight, ids, **keywords)
        )


def losses():
    record_loss("grpo_loss", *grpojit.grpo_loss(logits, ids, advantages))
    for loss_type in [
        "dapo",
        "bnpo",
        "grpo",
        "dr_grpo",
        "vespo",
        "dppo",
        "reinforce",
        "sapo",
        "geo_mean",
    ]:
        loss_with(loss_type=loss_type, max_completion_length=4)
    loss_with(loss_type="luspo", importance_sampling_level="token")
    loss_with(aggregation="token_mean", num_items_in_batch=10, world_size=2)
    for aggregation in ("sequence_mean", "sequence_sum", "fixed_length"):
        loss_with(aggregation=aggregation, num_sequences=6, world_size=2, max_completion_length=4)
    for level in ("token", "sequence", "sequence_token"):
        loss_with(importance_sampling_level=level)
    for estimator in ("k3", "k3_clamped", "k1", "k2", "abs"):
        for name in (estimator, f"{estimator}+"):
            loss_with(name, kl_estimator=name, beta=0.3, ref_logprobs=ref)
    loss_with("corrected", use_bias_correction_kl=True, beta=0.3, ref_logprobs=ref)
    loss_with(epsilon_low=0.5, epsilon_high=0.28, delta=2.0)
    loss_with(entropy_coef=0.1, top_entropy_quantile=0.6)
    loss_with(loss_type="cispo", cispo_floor=0.8, epsilon_high=1.3)
    loss_with(loss_type="sapo", sapo_temperature_pos=2, sapo_temperature_neg=3)
    loss_with(
        loss_type="vespo", vespo_k_pos=1, vespo_lambda_pos=2, vespo_k_neg=4, vespo_lambda_neg=5
    )
    loss_with(temperature=0.7, logit_scale=1.5, logit_softcap=4)
    loss_with(loss_scale=3, num_items_in_batch=11)
    loss_with("tensor counts", loss_scale=torch.tensor(3.0), num_items_in_batch=torch.tensor(11))
    loss_with("off policy", off_policy_mask_threshold=0.1, sampling_logprobs=exact + 0.5)
    loss_with("sampler", importance_weights=torch.tensor([0.5, 1.5]))
    loss_with("weights", token_weights=waves(B, T, step=0.3))
    loss_with(return_logprobs=True, validate=True, inplace=True)
    loss_with(inplace="backward")
    loss_with("text", loss_scale=4, epsilon_high="0.1", loss_type="GRPO", delta="none")
    source = "clipped_high = ratio > cap; return -min(ratio, cap) * advantage;"
    loss_with("surrogate", surrogate=source, surrogate_parameters={"cap": 1.5})

    keywords = {"bias": bias, "mask": mask, "old_logprobs": old, "ref_logprobs": ref, "beta": 0.1}
    outputs = grpojit.linear_grpo_loss(hidden, weight, ids, advantages, **keywords)
    record_loss("linear_grpo_loss", *outputs)
    packed = {"cu_seqlens": torch.tensor([0, 2, 6]), "max_seqlen": 4, "loss_type": "grpo"}
    outputs = grpojit.linear_grpo_loss(
        hidden.view(-1, H), weight, ids.view(-1), advantages, **packed
    )
    record_loss("linear_grpo_loss packed", *outputs)


def group_advantages():
    record("group_advantages", grpojit.group_advantages(rewards, 3))
    keywords = {"group_offsets": torch.tensor([0, 2, 6]), "epsilon": 0.1, "validate": True}
    for name in ("grpo", "dr_grpo", "batch_scaled", "leave_one_out"):
        record(
            f"group_advantages {name}",
            grpojit.group_advantages(rewards, estimator=name, **keywords),
        )


def operators():
    outputs = torch.ops.grpojit.linear_logprobs(hidden, weight, ids, bias=bias, mask=mask)
    record("ops.linear_logprobs", *outputs)


def drop_ins():
    fused = liger.LigerFusedLinearGRPOLoss(0.1, loss_type="grpo", temperature=0.9)
    record("liger fused", *fused(hidden, weight, ids, mask, advantages, bias, ref, old))
    shifted = (old[:, :-1], ref[:, :-1], ids[:, :-1], advantages, mask[:, 1:])
    record("liger by token", *liger.triton_grpo_loss(logits * 1, *shifted))
    record("liger reduced", *liger.triton_grpo_loss(logits * 1, *shifted, reduce=True))
    record("liger log-probs", liger.fused_selective_log_softmax(logits, ids, 0.8, mask))
    labels = ids.where(mask != 0, -100)
    record("verl fused", *verl.FusedLinearForPPO(512)(hidden, weight, labels, 0.8))
    record("verl entropy", *verl.linear_cross_entropy(hidden, weight, labels, 0.8, "sum"))
    record("verl logits", verl.logprobs_from_logits(logits * 1, labels))


def process_groups():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    group = torch.distributed.group.WORLD
    loss_with("data parallel", data_parallel_group=group)
    record("split", *grpojit.linear_logprobs(hidden, weight, ids, process_group=group))
    shard = {"process_group": group, "vocab_offset": 0, "vocab_size": 4, "sum_grad_hidden": False}
    record("split with padding", *grpojit.linear_logprobs(hidden, weight, ids % 4, **shard))
    torch.distributed.destroy_process_group()


def services():
    started = grpojit.prewarm(
        vocab=V,
        hidden=H,
        dtype=torch.float32,
        bias=True,
        arch="host",
        jobs=1,
        wait=False,
        loss_type="grpo",
    )
    counts = started.wait()
    started.cancel()
    assert isinstance(started, grpojit.Prewarm) and started.done() and started.progress() == counts
    assert counts["compiled"] + counts["cached"] == counts["total"] > counts["failed"] == 0
    assert grpojit.prewarm("recorded-manifest.json", model="model", arch=["host"]).done()
    counters = grpojit.counters()
    totals = "compiles disk_hits memory_hits tunings tuning_hits compile_seconds tuning_seconds"
    assert all(counters[name] >= 0 for name in totals.split())
    routes = counters["calls_by_route"]
    assert routes["fused"] == routes["lean"] == 0
    assert min(routes["direct"], routes["portable"], routes["portable_lean"]) > 0
    assert grpojit.__version__ >= "0.1.0"


logprob_functions()
losses()
group_advantages()
operators()
drop_ins()
process_groups()
services()
print("{", ",\n".join(f'"{name}": {values}' for name, values in results.items()), "}", sep="\n")
