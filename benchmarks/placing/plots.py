"""Draws the capacity benchmark's results."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.placing.arms import ARMS
from benchmarks.placing.search import Search

_COLOURS = ("#0b5cad", "#7fb2e5", "#e69f00", "#009e73", "#888888")


def draw(searches: Mapping[str, Mapping[str, Search]], path: Path) -> None:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    panels = figure.subplots(1, len(searches), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (mix, by_arm) in zip(panels, searches.items(), strict=True):
        _draw_mix(panel, by_arm)
        panel.set(title=mix, xlabel="streams")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw_mix(panel: Axes, by_arm: Mapping[str, Search]) -> None:
    bars = panel.barh([ARMS[arm].title for arm in by_arm], [each.held for each in by_arm.values()], color=_COLOURS)
    panel.bar_label(bars, label_type="center", color="white", weight="bold")
    for held, marker, label in ((True, "|", "a trial that held"), (False, "x", "one that did not")):
        points = [
            (trial.streams, row)
            for row, search in enumerate(by_arm.values())
            for trial in search.trials
            if trial.held == held
        ]
        panel.scatter([x for x, _ in points], [y for _, y in points], marker=marker, color="black", label=label)
    panel.spines[["top", "right"]].set_visible(False)
