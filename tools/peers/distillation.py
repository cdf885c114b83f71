"""Races the distillation losses, with both gradients, against the four bare products.

  loss         grpojit.linear_divergence_loss
  per-token    grpojit.linear_divergence, and the backward of its mean
  1GiB         the loss within that workspace_limit
  1GiB-buffer  the same, adding to an fp32 grad_weight_buffer
  trl          the loss of TRL's DistillationTrainer
  liger        LigerFusedLinearJSD, on a GPU
  liger-loss   LigerFusedLinearJSDLoss, without its cross-entropy

It fails if one of grpojit's gradients is more than 3e-3 from float64's, or misses a target. With
--step it times whole steps of DistillationTrainer instead, with and without grpojit.trl.enable().
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import grpojit

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# The student's and the teacher's hidden sizes, and the noise between them. The last has a KL of
# about 1e-3.
WORKLOADS = {
    "distill": (2048, 5120, 0.1),
    "distill-equal": (4096, 4096, 0.1),
    "distill-near": (2048, 2048, 0.015),
}
# Each kind, and the beta by which TRL and Liger know it.
KINDS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.5}
OURS = ("loss", "per-token", "1GiB", "1GiB-buffer")
# Of a KL and of the JSD.
TARGETS = dict(zip(OURS, [(1.15, 1.22)] * 2 + [(1.45, 1.55)] * 2, strict=True))
TOLERANCE = 3e-3
# The loss, grad_hidden and grad_weight.
Results = tuple[Tensor, ...]


class Heads(NamedTuple):
    hidden: Tensor
    weight: Tensor
    teacher_hidden: Tensor
    teacher_weight: Tensor


def make_heads(noise: float, tokens: int, vocab: int, width: int, teacher_width: int) -> Heads:
    """The teacher is the student, padded to its own width, and the noise."""
    torch.manual_seed(0)
    student = [torch.randn(rows, width, device=DEVICE) for rows in (tokens, vocab)]
    student[1] *= 3 / width**0.5
    teacher = [torch.nn.functional.pad(each, (0, teacher_width - width)) for each in student]
    for each, size in zip(teacher, [noise, noise / teacher_width**0.5], strict=True):
        each += torch.randn_like(each).mul_(size)
    leaves = [each.bfloat16().requires_grad_() for each in student]
    return Heads(*leaves, *(each.bfloat16() for each in teacher))


def exact(heads: Heads, kind: str) -> Results:
    hidden, weight, teacher_hidden, teacher_weight = (each.detach().double() for each in heads)
    loss, grad_hidden, grad_weight = hidden.new_zeros(()), [], torch.zeros_like(weight)
    for rows, teacher_rows in zip(hidden.split(512), teacher_hidden.split(512), strict=True):
        logits = (rows @ weight.T).requires_grad_()
        s, t = logits.log_softmax(-1), (teacher_rows @ teacher_weight.T).log_softmax(-1)
        if kind == "jsd":
            mixture = ((s.exp() + t.exp()) / 2).log()
            terms = (s.exp() * (s - mixture) + t.exp() * (t - mixture)) / 2
        else:
            terms = t.exp() * (t - s) if kind == "forward_kl" else s.exp() * (s - t)
        part = terms.sum() / len(hidden)
        (gradient,) = torch.autograd.grad(part, logits)
        loss += part.detach()
        grad_hidden.append(gradient @ weight)
        grad_weight.addmm_(gradient.T, rows)
    return loss, torch.cat(grad_hidden), grad_weight


@torch.no_grad()
def bare_products(heads: Heads) -> Results:
    _ = heads.teacher_hidden @ heads.teacher_weight.T
    logits = heads.hidden @ heads.weight.T
    return logits @ heads.weight, logits.T @ heads.hidden


def loss_function(name: str, heads: Heads, kind: str) -> Callable[[], Tensor]:
    ones = heads.hidden.new_ones(len(heads.hidden), dtype=torch.long)
    if name == "trl":
        from trl.trainer.distillation_trainer import _chunked_divergence_loss as theirs

        hidden, weight, teacher_hidden, teacher_weight = heads
        return lambda: theirs(hidden, teacher_hidden, weight, teacher_weight, ones, KINDS[kind])[0]
    if name == "liger":
        from liger_kernel.transformers import LigerFusedLinearJSD

        return functools.partial(LigerFusedLinearJSD(KINDS[kind]), *heads, None)
    if name == "liger-loss":
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        module = LigerFusedLinearJSDLoss(0.0, 1.0, KINDS[kind], compiled=ON_GPU)
        return functools.partial(module, *heads, ones)
    if name == "per-token":
        return lambda: grpojit.linear_divergence(*heads, kind=kind)[0].mean()
    limit = 1 << 30 if name == "1GiB" else None
    return lambda: grpojit.linear_divergence_loss(*heads, kind=kind, workspace_limit=limit)[0]


def entrant(name: str, heads: Heads, kind: str) -> Callable[[], Results]:
    if name != "1GiB-buffer":
        loss_of = loss_function(name, heads, kind)
        return lambda: (loss := loss_of(), *torch.autograd.grad(loss, heads[:2]))
    # Only the first run leaves the gradient itself there.
    buffer = torch.zeros_like(heads.weight, dtype=torch.float32)

    def run() -> Results:
        heads.hidden.grad = None
        loss, _ = grpojit.linear_divergence_loss(
            *heads,
            kind=kind,
            workspace_limit=1 << 30,
            grad_weight_buffer=buffer,
            accumulate_in_forward=True,
        )
        loss.backward()
        assert heads.hidden.grad is not None
        return loss, heads.hidden.grad, buffer

    return run


def milliseconds(run: Callable[[], object], repeats: int = 2) -> float:
    """After one more run, which brings a GPU to the clock that this work leaves it."""
    run()
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) * 1e3 / repeats


def print_kernels(run: Callable[[], object]) -> None:
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if ON_GPU else kinds.CPU]) as profile:
        milliseconds(run, repeats=1)
    times = [
        (each.device_time_total if ON_GPU else each.self_cpu_time_total, each.count, each.key)
        for each in profile.key_averages()
    ]
    for total, count, name in sorted(times, reverse=True)[:7]:
        print(f"    {total / 2e3:7.2f} ms {count // 2:4} x {name[:70]}")


def race(workload: str, heads: Heads, kind: str, given: argparse.Namespace) -> bool:
    want = exact(heads, kind)
    passed = True
    for name in given.entrants:
        run = entrant(name, heads, kind)
        before = torch.cuda.memory_allocated() if ON_GPU else 0
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        got = run()
        peak = torch.cuda.max_memory_allocated() - before if ON_GPU else 0
        errors = [float((a.detach() - b).norm() / b.norm()) for a, b in zip(got, want, strict=True)]
        del got
        floor = functools.partial(bare_products, heads)
        rounds = [(milliseconds(run), milliseconds(floor)) for _ in range(given.rounds)]
        own, bare = map(statistics.median, zip(*rounds, strict=True))
        has_target = ON_GPU and name in OURS and workload != "distill-near"
        missed = has_target and own / bare > TARGETS[name][kind == "jsd"]
        wrong = name in OURS and not all(error <= TOLERANCE for error in errors)
        passed &= not (missed or wrong)
        print(
            f"{workload:13} {kind:10} {name:11} {own:7.1f} {bare:6.1f} {own / bare:5.3f}"
            f" {peak >> 20:5} {float(want[0]):7.1e} {' '.join(f'{each:7.1e}' for each in errors)}"
            f"{' MISSED' * missed}{' WRONG' * wrong}",
            flush=True,
        )
        if f"{workload}/{kind}/{name}" in given.profile:
            print_kernels(run)
    return passed


def main(arguments: list[str] | None = None) -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    entrants = [*OURS, "trl", "liger-loss", *["liger"] * ON_GPU]
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--entrants", nargs="+", choices=entrants, default=entrants)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", nargs="+", default=[], metavar="WORKLOAD/KIND/ENTRANT")
    parser.add_argument("--step", action="store_true")
    given = parser.parse_args(arguments)
    print(torch.cuda.get_device_name() if ON_GPU else "CPU, at a tiny size", flush=True)
    if given.step:
        from distillation_steps import time_steps

        return time_steps(given.rounds)
    print(f"{'':36} {'ms':>7} {'floor':>6} ratio {'MiB':>5} {'loss':>7}   error      dX      dW")
    passed = True
    for workload in given.workloads:
        width, teacher_width, noise = WORKLOADS[workload]
        shrink = 1 if ON_GPU else 64
        heads = make_heads(
            noise, *(size // shrink for size in (8192, 151936, width, teacher_width))
        )
        for kind in given.kinds:
            passed &= race(workload, heads, kind, given)
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
