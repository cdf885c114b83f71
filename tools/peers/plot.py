"""Draws the plots of docs/performance.md from the JSON that race.py writes. It needs matplotlib."""

import argparse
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
MARKERS = "os^"


def timed(race: Race) -> list[str]:
    return [name for name, got in race["results"].items() if name != "floor" and "seconds" in got]


def milliseconds(race: Race, name: str) -> float:
    return float(race["results"][name].get("seconds", "nan")) * 1e3


def styles(names: list[str]) -> dict[str, dict[str, str]]:
    colours = [COLOURS.get(name.split()[0], "#666666") for name in names]
    return {
        name: {"label": name, "color": colour, "marker": MARKERS[colours[:i].count(colour)]}
        for i, (name, colour) in enumerate(zip(names, colours, strict=True))
    }


def time_against_tokens(axes: Any, races: list[Race]) -> None:
    races = sorted(races, key=lambda race: race["tokens"])
    tokens = [race["tokens"] for race in races]

    def microseconds_a_token(name: str) -> list[float]:
        return [milliseconds(race, name) * 1e3 / race["tokens"] for race in races]

    for name, style in reversed(styles(timed(races[0])).items()):
        axes.plot(tokens, microseconds_a_token(name), linewidth=1, **style)
    axes.plot(tokens, microseconds_a_token("floor"), "k--", lw=1, label="three bare products")
    axes.set(xscale="log", xlabel="tokens", ylabel="µs a token for the loss and both gradients")
    axes.set_xticks(tokens, [str(count) for count in tokens])


def time_against_memory(axes: Any, race: Race) -> None:
    for name, style in reversed(styles(timed(race)).items()):
        axes.scatter(race["results"][name]["peak_bytes"] / 2**30, milliseconds(race, name), **style)
    axes.axhline(milliseconds(race, "floor"), color="k", ls="--", lw=1, label="three bare products")
    axes.set(ylabel="ms for the loss and both gradients")
    axes.set(xlim=0, xlabel=f"peak GiB above the inputs, at {race['tokens']} tokens")


def save(axes: Any, title: str, path: Path) -> None:
    axes.set(yscale="log", title=title)
    low, high = axes.get_ylim()
    ticks = [step * 10**power for power in range(4) for step in (1, 2, 3, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.figure.legend(loc="outside right center", frameon=False, reverse=True)
    axes.figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the plots are written beside it")
    parser.add_argument("--format", choices=["svg", "png"], default="svg")
    options = parser.parse_args()
    report = json.loads(options.json.read_text())
    races = [race for race in report["races"] if race["group"] in ("dense", "tokens")]
    dense = next((race for race in races if race["group"] == "dense"), None)
    if dense is None:
        parser.error(f"{options.json} has no race of the group dense")
    title = f"{report['device']}, bf16, H = {dense['hidden']}, V = {dense['vocab']}"
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "grpojit"})
    by_tokens, by_memory = (plt.subplots(figsize=(8, 4), layout="constrained")[1] for _ in range(2))
    time_against_tokens(by_tokens, races)
    save(by_tokens, title, options.json.with_name(f"time-tokens.{options.format}"))
    time_against_memory(by_memory, dense)
    save(by_memory, title, options.json.with_name(f"time-memory.{options.format}"))


if __name__ == "__main__":
    main()
