"""Races grpojit against its peers on a GPU: the DAPO loss from hidden states and its gradients, or
one step of sampling.

A peer that is not installed, runs out of memory or gives a wrong result is reported and not timed.
"""

import argparse
import functools
import importlib.metadata
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import lanes
import torch
from answers import answers
from groups import GROUPS, Inputs
from workloads import Decoding, Workload

from grpojit.tolerance.timing import interleaved

PACKAGES = [
    "grpojit",
    "torch",
    "triton",
    "liger-kernel",
    "verl",
    "cut-cross-entropy",
    "trl",
    "quack-kernels",
    "nvidia-cutlass-dsl",
]
RACE_VERSION = 2
# The lanes together have no room for a larger batch, so that one compiles in its race.
MOST_TOKENS_AT_ONCE = 16384


class Race(NamedTuple):
    group: str
    case: str
    workload: Workload | Decoding
    entrants: list[str]

    @property
    def tokens(self) -> int:
        return int(self.workload.hidden.shape[:-1].numel())


def list_races(options: argparse.Namespace, runners: lanes.Lanes) -> list[Race]:
    entrants = {
        group: [name for name in GROUPS[group].entrants if not name.startswith(tuple(options.skip))]
        for group in options.groups
    }
    # The processes start while the workloads are made.
    for name in set().union(*entrants.values()):
        runners.ask(lanes.start, name)
    if "rollout" in entrants:
        # Liger's losses take no advantage for each token, which packed rows need.
        entrants["rollout"] += [
            name + lanes.LIVE_ROWS
            for name in entrants["rollout"]
            if not name.startswith(("floor", "grpojit", "Liger"))
        ]
    inputs = Inputs(options.rollout)
    races = [
        Race(group, case, workload, names)
        for group, names in entrants.items()
        for case, workload in GROUPS[group].workloads(inputs).items()
    ]
    torch.cuda.empty_cache()
    return races


def compile_all(races: list[Race], runners: lanes.Lanes) -> None:
    asked = [
        (name, runners.ask(lanes.compile_for, name, race.group, race.workload))
        for race in races
        for name in race.entrants
        if race.tokens <= MOST_TOKENS_AT_ONCE
    ]
    seconds: Counter[str] = Counter()
    for name, future in asked:
        seconds[name] += 0 if future.exception() else round(future.result())
    print(
        "slowest to compile:", *(f"{name} {s} s;" for name, s in seconds.most_common(5)), flush=True
    )


def run(race: Race, runners: lanes.Lanes, rounds: int) -> dict[str, Any]:
    want = answers(race.workload)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    results: dict[str, dict[str, Any]] = {}
    for name in race.entrants:
        try:
            results[name] = runners.ask(
                lanes.examine, name, race.group, race.workload, want
            ).result()
        except Exception as error:
            results[name] = {"not_timed": f"{type(error).__name__}: {error}".splitlines()[0][:120]}

    def measure(name: str, lead_in: int, repeats: int) -> float:
        return float(runners.ask(lanes.measure, name, lead_in, repeats).result())

    fit = [name for name, result in results.items() if "not_timed" not in result]
    timers = {name: functools.partial(measure, name) for name in fit}
    always = [name for name in fit if name.startswith(("floor", "grpojit")) or "bound" in name]
    for name, seconds in interleaved(timers, rounds, always).items():
        results[name]["seconds"] = seconds
        runners.ask(lanes.leave, name).result()
    vocab, hidden = race.workload.weight.shape
    return {
        "group": race.group,
        "case": race.case,
        "tokens": race.tokens,
        "hidden": hidden,
        "vocab": vocab,
        "device": torch.cuda.get_device_name(),
        "rounds": rounds,
        "results": results,
    }


def show(entry: dict[str, Any]) -> None:
    print("{group} {case} (tokens={tokens} H={hidden} V={vocab}) on {device}".format(**entry))
    floor = entry["results"]["floor"].get("seconds", torch.nan)
    for name, got in entry["results"].items():
        line = got.get("not_timed") or " ".join(
            [
                f"{got['seconds'] * 1e3:8.3f} ms {got['seconds'] / floor:6.3f}",
                f"{got['peak_bytes'] >> 20:5} MiB",
                *(f"{key.removesuffix('_error')} {got[key]:.1e}" for key in got if "error" in key),
            ]
        )
        print(f"  {name:40} {line}", flush=True)


def record(entry: dict[str, Any], path: Path) -> None:
    """In place of an earlier result of the same race. The file's other races stay."""
    report = json.loads(path.read_text()) if path.exists() else {}
    if report.get("race_version") != RACE_VERSION:
        report = {"race_version": RACE_VERSION, "versions": {}, "races": []}
    installed = {each.name.replace("_", "-"): each for each in importlib.metadata.distributions()}
    report["versions"] |= {name: installed[name].version for name in PACKAGES if name in installed}
    races = {(race["group"], race["case"]): race for race in [*report["races"], entry]}
    path.write_text(json.dumps(report | {"races": list(races.values())}, indent=1) + "\n")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, help="by default, all")
    parser.add_argument(
        "--rollout", nargs="+", type=Path, default=[], help="files of real models' rollouts"
    )
    parser.add_argument("--skip", nargs="+", default=[], help="the entrants whose names start so")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="updated after each race")
    options = parser.parse_args(arguments)
    if options.groups is None:
        options.groups = [name for name in GROUPS if options.rollout or "real" not in name]
    return options


def main() -> None:
    options, runners = parse(), lanes.Lanes()
    # A tuning beside the other lanes' work would choose by noise.
    os.environ.setdefault("GRPOJIT_AUTOTUNE", "off")
    races = list_races(options, runners)
    compile_all(races, runners)
    for race in races:
        entry = run(race, runners, options.rounds)
        show(entry)
        if options.json:
            record(entry, options.json)
    runners.close()


if __name__ == "__main__":
    main()
