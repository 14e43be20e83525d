"""One zone's or line's figures for each hour or day, their totals, and the rows of an answer. Pure."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from dualplane.history.store.counts.occupancy import ZoneRows, levels_of, occupancy_between
from dualplane.history.store.periods import Numbers, Period, seconds_between, union, within, without
from dualplane.history.store.rows import LINE
from dualplane.history.store.tables import QUARTER_S
from dualplane.history.store.uptime.spells import Coverage
from dualplane.schemas.api.history import CountRow


class LineRows(NamedTuple):
    """Columns of a line's rows in the table `counts`."""

    quarter: Numbers
    left_to_right: Numbers
    right_to_left: Numbers


class Watch(NamedTuple):
    """When a zone or line was on: with its stream up, and with its stream down."""

    watched: list[Period]
    down: list[Period]


def watch_of(on: Sequence[Period], stream: Coverage) -> Watch:
    on = [part for period in union(on) for part in within(stream.existed, period)]
    return Watch(without(on, stream.down), [part for period in on for part in within(stream.down, period)])


@dataclass(frozen=True)
class Figures:
    """Each has a number for each hour or day."""

    watched_s: Numbers
    down_s: Numbers
    off_s: Numbers
    known: Numbers
    """How many streams were watched, or had events all the same, as one whose clock is wrong does."""
    forward: Numbers
    backward: Numbers
    """Entries and exits, or crossings from left to right and back."""
    dwell_s: Numbers
    longest_s: Numbers
    mean_occupancy: Numbers
    peak: Numbers
    """NaN where it cannot be told."""

    def __add__(self, other: "Figures") -> "Figures":
        """Peaks do not add up, since two streams need not have had theirs at once."""
        sums = {each.name: getattr(self, each.name) + getattr(other, each.name) for each in fields(self)}
        sums["longest_s"] = np.maximum(self.longest_s, other.longest_s)
        sums["peak"] = np.where((self.peak != 0) & (other.peak != 0), np.nan, sums["peak"])
        return Figures(**sums)


def line_figures(edges: Numbers, rows: LineRows, watch: Watch, now: float) -> Figures:
    return _figures(edges, rows.quarter, rows.left_to_right, rows.right_to_left, watch, now)


def zone_figures(edges: Numbers, rows: ZoneRows, watch: Watch, now: float) -> Figures:
    """`rows` begin before the first edge, as `levels_of` needs them to."""
    figures = _figures(edges, rows.quarter, rows.entries * rows.chosen, rows.exits * rows.chosen, watch, now)
    if not len(rows.quarter):
        return figures
    occupied_s, peak = occupancy_between(edges, levels_of(rows), watch.watched)
    return replace(
        figures,
        dwell_s=_by_period(np.add, edges, rows.quarter, rows.dwell_s * rows.chosen),
        longest_s=_by_period(np.maximum, edges, rows.quarter, rows.longest_s * rows.chosen),
        mean_occupancy=occupied_s / np.maximum(figures.watched_s, 1e-3),
        peak=peak,
    )


def _figures(
    edges: Numbers, quarter: Numbers, forward: Numbers, backward: Numbers, watch: Watch, now: float
) -> Figures:
    watched_s, down_s = seconds_between(edges, watch.watched), seconds_between(edges, watch.down)
    off_s = np.maximum(np.diff(np.minimum(edges, now)) - watched_s - down_s, 0)
    forward, backward = (_by_period(np.add, edges, quarter, each) for each in (forward, backward))
    known = np.sign(watched_s + forward + backward)
    zeros = np.zeros_like(known)
    return Figures(watched_s, down_s, off_s, known, forward, backward, zeros, zeros, zeros, zeros)


def _by_period(combine: np.ufunc, edges: Numbers, quarter: Numbers, values: Numbers) -> Numbers:
    found = np.zeros(len(edges) + 1)
    combine.at(found, np.searchsorted(edges, quarter * QUARTER_S, side="right"), values)
    return found[1:-1]


def count_rows(
    starts: Sequence[datetime], stream: str | None, kind: str, name: str, figures: Figures
) -> Iterator[CountRow]:
    columns = {each.name: getattr(figures, each.name).tolist() for each in fields(figures)}
    for n, start in enumerate(starts):
        row: dict[str, Any] = {key: round(columns[key][n], 2) for key in ("watched_s", "down_s", "off_s")}
        forward, backward = int(columns["forward"][n]), int(columns["backward"][n])
        if columns["known"][n] and kind == LINE:
            row |= {"left_to_right": forward, "right_to_left": backward}
        elif columns["known"][n]:
            row |= {"entered": forward, "left": backward}
            if columns["watched_s"][n]:
                row["mean_occupancy"] = round(columns["mean_occupancy"][n], 4)
            if not math.isnan(peak := columns["peak"][n]):
                row["peak_occupancy"] = int(peak)
            if backward:
                row["mean_dwell_s"] = round(columns["dwell_s"][n] / backward, 2)
                row["longest_dwell_s"] = columns["longest_s"][n]
        yield CountRow(start=start, stream=stream, **{kind: name}, **row)
