"""The command line and the report of `python -m grpojit.tolerance`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import grpojit
from grpojit.tolerance.prompts import TOPICS, prompts_on
from grpojit.tolerance.rollout import Rollout
from grpojit.tolerance.trials import Result, measure

_ROW = "  {:<16}  {:>8}  {:>6}  {:>7}  {:>7}  {:>8}  {:>8}  {:>11}"
_HEADINGS = "", "ms", "ratio", "dX work", "dW work", "dX error", "dW error", "AdamW error"
_LEGEND = """\
dX and dW are the gradients of the hidden states and of the weight. The ratio is to the bare GEMMs.
Work is the share of a gradient's GEMM that was done. Errors are relative in norm, against float64.
The AdamW error is that of a first step on the head, in which rare ids count as much as others."""


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m grpojit.tolerance",
        description="Shows what gradient_tolerance saves and costs on a model's own samples.",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("model", nargs="?", help="a Hugging Face model: its folder or Hub id")
    source.add_argument("--rollout", type=Path, metavar="FILE", help="one that --save wrote")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompts", type=Path, metavar="FILE", help="UTF-8, one prompt a line")
    prompts.add_argument("--topics", nargs="+", choices=TOPICS, help="of the built-in prompts")
    add = parser.add_argument
    add("--tokens", type=count, help="how many to sample (default: 8192)")
    add("--tolerance", type=float, nargs="+", default=[2e-3], help="default: 2e-3")
    add("--hidden-size", type=count, help="widens the head, and keeps its logits")
    add("--save", type=Path, metavar="FILE", help="writes the rollout")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=count, default=5, help="of timing (default: 5)")
    add("--seed", type=int, default=0, help="of the samples and the advantages")
    return parser


def _read_prompts(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from error
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _check_before_sampling(options: argparse.Namespace) -> None:
    """Sampling takes minutes, so what would fail after it should fail now."""
    if options.rollout and (options.prompts or options.topics or options.tokens):
        raise ValueError("--prompts, --topics and --tokens need a model, and not --rollout")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU")
    if options.save and (options.save.is_dir() or not options.save.parent.is_dir()):
        raise ValueError(f"--save needs a file in a folder that exists, not {options.save}")
    # The library knows which tolerances it takes, and whether it can run on this device.
    ones = torch.ones(1, 1, 8, device=options.device)
    for tolerance in options.tolerance:
        grpojit.linear_logprobs(
            ones, ones[0], 0 * ones[0, :, :1].long(), gradient_tolerance=tolerance
        )


def _rollout(options: argparse.Namespace) -> Rollout:
    if options.rollout:
        return Rollout.load(options.rollout, options.device)
    prompts = (
        _read_prompts(options.prompts) if options.prompts else prompts_on(options.topics or TOPICS)
    )
    # Only sampling needs transformers, which is slow to import.
    from grpojit.tolerance.sampling import Sampler

    print(f"Sampling from {options.model} on {options.device}...", file=sys.stderr)
    sampler = Sampler(options.model, torch.bfloat16, torch.device(options.device))
    return sampler.rollout(prompts, options.tokens or 8192)


def _row(result: Result) -> str:
    def cells(values: dict[str, float], form: str, *names: str) -> list[str]:
        return [format(values[name], form) if name in values else "-" for name in names]

    return _ROW.format(
        result.name,
        f"{result.seconds * 1e3:.2f}",
        f"{result.ratio:.3f}",
        *cells(result.work, ".3f", "hidden", "weight"),
        *cells(result.errors, ".2e", "hidden", "weight", "adam"),
    )


def _report(options: argparse.Namespace) -> None:
    _check_before_sampling(options)
    torch.manual_seed(options.seed)
    rollout = _rollout(options)
    if options.hidden_size:
        rollout = rollout.widened(options.hidden_size)
    if options.save:
        rollout.save(options.save)
    vocab, hidden_size = rollout.weight.shape
    device = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
    print(
        f"{rollout.mask.count_nonzero()} live tokens, V = {vocab}, H = {hidden_size}, on {device}"
    )
    for title, results in measure(rollout, options.tolerance, options.rounds):
        print("", title, _ROW.format(*_HEADINGS), *map(_row, results), sep="\n", flush=True)
    print("", _LEGEND, sep="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        _report(options)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
