"""Draws the plots of docs/performance.md from the JSON of race.py or steps.py, with matplotlib."""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Race = dict[str, Any]
# One colour for each library; its variants differ by marker.
COLOURS = {
    "grpojit": "#0072b2",
    "Liger": "#d55e00",
    "verl": "#009e73",
    "cut-cross-entropy": "#cc79a7",
    "TRL": "#e69f00",
    "quack": "#56b4e9",
}
MARKERS = "os^D"
# The bars of the summary: what each race is called there, and which of our entrants stands for us.
SUMMARY = {
    "dense": ("every token live", "grpojit loss"),
    "small-head": ("a narrow head", "grpojit loss"),
    "rollout": ("masks and zero advantages", "grpojit loss"),
    "real": ("a real rollout, with a tolerance", "grpojit loss, tolerance"),
    "replay": ("the sampler's supports", "grpojit loss"),
    "frozen": ("a frozen head", "grpojit loss"),
    "crowded": ("beside a collective", "grpojit loss"),
    "micro-batches": ("8 micro-batches", "grpojit log-probs"),
}


def timed(race: Race) -> list[str]:
    return [name for name, got in race["results"].items() if name != "floor" and "seconds" in got]


def milliseconds(race: Race, name: str) -> float:
    return float(race["results"].get(name, {}).get("seconds", "nan")) * 1e3


def styles(names: list[str]) -> dict[str, dict[str, str]]:
    colours = [COLOURS.get(name.split()[0], "#666666") for name in names]
    return {
        name: {"label": name, "color": colour, "marker": MARKERS[colours[:i].count(colour)]}
        for i, (name, colour) in enumerate(zip(names, colours, strict=True))
    }


def time_against_memory(race: Race, path: Path) -> None:
    axes = plt.subplots(figsize=(8, 4), layout="constrained")[1]
    for name, style in reversed(styles(timed(race)).items()):
        axes.scatter(race["results"][name]["peak_bytes"] / 2**30, milliseconds(race, name), **style)
    axes.axhline(milliseconds(race, "floor"), color="k", ls="--", lw=1, label="three bare GEMMs")
    axes.set(xlim=0, xlabel=f"peak GiB above the inputs, at {race['tokens']} tokens")
    axes.set(yscale="log", ylabel="ms for the loss and both gradients")
    axes.set(title="{device}, bf16, H = {hidden}, V = {vocab}".format(**race))
    low, high = axes.get_ylim()
    ticks = [step * 10**power for power in range(4) for step in (1, 2, 3, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.figure.legend(loc="outside right center", frameon=False, reverse=True)
    write(axes, path)


def against_the_fastest_peer(races: list[Race], path: Path) -> None:
    axes = plt.subplots(figsize=(8, 4.4), layout="constrained")[1]
    labels: list[str] = []
    for group, (label, prefix) in SUMMARY.items():
        race = next((race for race in races if race["group"] == group), None)
        names = timed(race) if race else []
        ours = next((name for name in names if name.startswith(prefix)), None)
        if race is None or ours is None:
            continue
        peers = [name for name in names if not name.startswith("grpojit") and "bound" not in name]
        peer = min(peers, key=functools.partial(milliseconds, race))
        for offset, name, colour in [(-0.2, ours, COLOURS["grpojit"]), (0.2, peer, "#aaaaaa")]:
            ratio = milliseconds(race, name) / milliseconds(race, "floor")
            bar = axes.barh(len(labels) + offset, ratio, 0.4, color=colour)
            text = f"{ratio:.2f}  {'grpojit' if name == ours else name}"
            axes.bar_label(bar, [text], padding=4, fontsize=8)
        labels.append(label)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.25)
    cards = " and ".join(sorted({race["device"] for race in races if race["group"] in SUMMARY}))
    axes.set(title=f"grpojit and the fastest peer: {cards}, bf16")
    axes.set(xlabel="time for the loss and its gradients, over that of the bare GEMMs")
    write(axes, path)


def gain_against_prompt_share(report: dict[str, Any], path: Path) -> None:
    axes = plt.subplots(figsize=(8, 4), layout="constrained")[1]
    steps = sorted(report["steps"], key=lambda step: step["prompt_share"])
    shares = [100 * step["prompt_share"] for step in steps]
    for name in steps[0]["ms"]:
        gains = [step["ms"]["stock"] / step["ms"][name] for step in steps]
        axes.plot(shares, gains, marker="o", label="enable()" if name == "tree" else name)
    axes.set(xlim=(0, 100), xlabel="the prompts' share of the tokens, in percent")
    axes.set(ylim=0, ylabel="times faster than stock", title=report["setup"])
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    write(axes, path)


def write(axes: Any, path: Path) -> None:
    axes.figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the plots are written beside it")
    parser.add_argument("--format", choices=["svg", "png"], default="svg")
    options = parser.parse_args()
    report = json.loads(options.json.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "grpojit"})
    if "steps" in report:
        return gain_against_prompt_share(report, options.json.with_suffix(f".{options.format}"))
    for race in report["races"]:
        if race["group"] == "dense":
            time_against_memory(race, options.json.with_name(f"time-memory.{options.format}"))
    against_the_fastest_peer(report["races"], options.json.with_name(f"summary.{options.format}"))


if __name__ == "__main__":
    main()
