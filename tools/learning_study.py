"""Shows how far training drifts from the exact run under `gradient_tolerance` and bf16 logits.

    python tools/learning_study.py alphabet results exact bf16-logits 2e-3 other-samples
    python tools/learning_study.py alphabet-replay results exact bf16-logits 2e-3
    python tools/learning_study.py smollm results exact bf16-logits 2e-3

Each run starts from the same weights, and is kept in the folder. The report covers every run there.
All is in fp32, on the CPU, so that the head's shortcut is the only difference between two runs.
"""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import grpojit
from grpojit.tolerance.prompts import TOPICS, prompts_on
from grpojit.tolerance.sampling import Completions, Sampler

GROUP_SIZE = 8


class Head:
    """The loss of one run: `exact`, `bf16-logits`, `other-samples` or a tolerance."""

    def __init__(self, name: str) -> None:
        self.rounds_logits = name == "bf16-logits"
        self.seed = int(name == "other-samples")
        self.tolerance = 0.0 if name in ("exact", "bf16-logits", "other-samples") else float(name)
        self.work: list[Tensor] = []

    def _logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return (hidden @ weight.T).bfloat16()

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, weight: Tensor, token_ids: Tensor) -> Tensor:
        if self.rounds_logits:
            return grpojit.logprobs(self._logits(hidden, weight), token_ids)[0]
        return grpojit.linear_logprobs(hidden, weight, token_ids)[0]

    def loss(self, hidden: Tensor, weight: Tensor, *batch: Tensor, **keywords: Any) -> Tensor:
        self.work.append(torch.ones(2))
        if self.rounds_logits:
            return grpojit.grpo_loss(self._logits(hidden, weight), *batch, **keywords)[0]
        if self.tolerance:
            keywords |= {"gradient_tolerance": self.tolerance, "gradient_work": self.work[-1]}
        return grpojit.linear_grpo_loss(hidden, weight, *batch, **keywords)[0]


@dataclasses.dataclass
class Outcome:
    # The final weights less the first, for `head` and any `backbone`.
    change: dict[str, Tensor]
    # The ids that were in any prompt or sample.
    seen: Tensor
    # Higher is better.
    score: float


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path)


def train_alphabet(head: Head, folder: Path, *, replay: bool) -> Outcome:
    """The policy of `grpojit demo`. Scored by its final probability of the right letter.

    With `replay`, every run learns from the samples of the first, and otherwise from its own.
    """
    letters, vocab, width, length = 26, 8192, 64, 6
    torch.manual_seed(0)
    embedding, start = torch.randn(vocab, width) / width**0.5, torch.zeros(vocab, width)
    # A constant feature makes the other ids ever rarer, by Zipf's law, as in a trained model.
    embedding[:, 0], start[letters:, 0] = 1, -1.5 * torch.arange(1, vocab - letters + 1).log()
    weight = start.clone().requires_grad_()
    optimizer = torch.optim.AdamW([weight], lr=0.03, weight_decay=0)

    def sample() -> Tensor:
        columns = [torch.arange(letters).repeat_interleave(GROUP_SIZE)]
        for seeds in torch.randint(2**62, (length, letters * GROUP_SIZE)):
            columns.append(grpojit.linear_sample(embedding[columns[-1]], weight, seeds).token_ids)
        return torch.stack(columns, 1)

    seen = torch.zeros(vocab, dtype=torch.bool)
    torch.manual_seed(head.seed)
    for step in range(40):
        text = kept(folder / f"{step}.rollout", sample) if replay else sample()
        before, ids = text[:, :-1], text[:, 1:]
        rewards = ((before < letters) & (ids == (before + 1) % letters)).float().mean(1)
        advantages = grpojit.group_advantages(rewards, GROUP_SIZE)
        hidden = embedding[before]
        old = head.logprobs(hidden, weight, ids)
        for _ in range(2):
            head.loss(hidden, weight, ids, advantages, old_logprobs=old).backward()
            optimizer.step()
            optimizer.zero_grad()
        seen[text] = True
    right = (embedding[:letters] @ weight.detach().T).softmax(1)[:, :letters].roll(-1, 1).diag()
    return Outcome({"head": weight.detach() - start}, seen, float(right.mean()))


def hidden_states(model: Any, rollout: Completions, rows: Tensor) -> Tensor:
    ids = torch.cat([rollout.prompt_ids, rollout.token_ids], 1)[rows, :-1]
    mask = torch.cat([rollout.prompt_mask, rollout.mask], 1)[rows, :-1]
    output = model.base_model(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    return output.last_hidden_state[:, -rollout.token_ids.shape[1] :]


def train_smollm(head: Head, folder: Path) -> Outcome:
    """Two passes over one rollout, with random advantages. Scored by the last pass's objective."""
    sampler = Sampler("HuggingFaceTB/SmolLM2-135M-Instruct", torch.float32, torch.device("cpu"))
    torch.manual_seed(0)
    prompts, model = prompts_on(TOPICS) * 2, sampler.model
    rollout = Completions(
        **kept(folder / "smollm.rollout", lambda: vars(sampler.complete(prompts, 112)))
    )
    weight = model.get_output_embeddings().weight
    backbone = [each for each in model.parameters() if each is not weight]

    def weights() -> dict[str, Tensor]:
        flat = torch.nn.utils.parameters_to_vector(backbone)
        return {"head": weight.detach().clone(), "backbone": flat.detach()}

    start = weights()
    old = head.logprobs(rollout.hidden, weight, rollout.token_ids)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-6, weight_decay=0, fused=True)
    torch.manual_seed(0)
    advantages, losses = torch.randn(len(old)), []
    batches = torch.randperm(len(old)).split(4)
    for rows in batches * 2:
        batch = hidden_states(model, rollout, rows), weight, rollout.token_ids[rows]
        loss = head.loss(*batch, advantages[rows], mask=rollout.mask[rows], old_logprobs=old[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    seen = torch.zeros(len(weight), dtype=torch.bool)
    seen[rollout.prompt_ids] = seen[rollout.token_ids] = True
    change = {name: end - start[name] for name, end in weights().items()}
    return Outcome(change, seen, -statistics.mean(losses[-len(batches) :]))


STUDIES: dict[str, Callable[[Head, Path], Outcome]] = {
    "alphabet": functools.partial(train_alphabet, replay=False),
    "alphabet-replay": functools.partial(train_alphabet, replay=True),
    "smollm": train_smollm,
}


def parts(change: dict[str, Tensor], seen: Tensor) -> dict[str, Tensor]:
    others = {name: each for name, each in change.items() if name != "head"}
    return others | {"seen ids": change["head"][seen], "unseen ids": change["head"][~seen]}


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def report(folder: Path) -> None:
    exact = torch.load(folder / "exact.run")
    seen = exact["seen"]
    want = parts(exact["change"], seen)
    print(f"The exact run saw {seen.sum()} of {len(seen)} ids, and moved:")
    print(", ".join(f"{name} by {norm(each):.3g}" for name, each in want.items()))
    print("Distances from it, as shares of that:")
    for path in sorted(folder.glob("*.run")):
        run = torch.load(path)
        got = parts(run["change"], seen)
        cells = [f"{name} {norm(got[name] - each) / norm(each):.1e}" for name, each in want.items()]
        work = " ".join(f"{share:.2f}" for share in run["work"])
        print(f"{path.stem:14} score {run['score']:.5f}  work {work}", *cells, sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", help=Head.__doc__)
    options = parser.parse_args()
    folder = options.folder / options.study
    if "exact" not in options.runs and not (folder / "exact.run").exists():
        parser.error("the other runs are compared with `exact`, so name it too")
    folder.mkdir(parents=True, exist_ok=True)
    # The exact run goes first, since it draws the samples that others replay.
    heads = {name: Head(name) for name in sorted(options.runs, key=lambda name: name != "exact")}
    for name, head in heads.items():
        outcome = STUDIES[options.study](head, folder)
        work = torch.stack(head.work).mean(0).tolist()
        torch.save(vars(outcome) | {"work": work}, folder / f"{name}.run")
    report(folder)


if __name__ == "__main__":
    main()
