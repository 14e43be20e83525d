"""Draws the capacity benchmark's results."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.placing.arms import ARMS
from benchmarks.placing.figures import Searches, streams_held
from benchmarks.placing.search import best_held

_STYLES = (("#0b5cad", "o"), ("#009e73", "s"), ("#e69f00", "^"), ("#888888", "v"))


def draw(simulated: Searches, on_testbed: Searches, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panel = figure.subplots()
    for (arm, held), (colour, marker) in zip(streams_held(simulated).items(), _STYLES, strict=False):
        label = f"{ARMS[arm].title} (median {statistics.median(held):g})"
        panel.scatter(list(simulated), held, color=colour, marker=marker, label=label)
        if real := {seed + 0.25: best_held(each[arm]).streams for seed, each in on_testbed.items() if arm in each}:
            label = f"{ARMS[arm].title}, on the testbed"
            panel.scatter(list(real), list(real.values()), color="none", edgecolors=colour, marker=marker, label=label)
    panel.set(xlabel="site", ylabel="streams held", xticks=list(simulated), ylim=(0, None))
    panel.grid(axis="x", color="#eeeeee")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
