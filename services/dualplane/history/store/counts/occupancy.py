"""How many objects were in a zone, from its quarter hours. Pure.

The last event of a quarter hour says how many were inside afterwards, and that holds until the next event. Less what
came and went in the quarter hour, it gives how many were inside at its start. So a visit counts while it is open,
the order in which events arrived does not matter, and an event that was lost misleads only until the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualplane.history.store.periods import Numbers, Period, outer_bounds, seconds_between
from dualplane.history.store.tables import QUARTER_S


class ZoneRows(NamedTuple):
    """Columns of a zone's rows in the table `counts`, oldest first."""

    quarter: Numbers
    entries: Numbers
    exits: Numbers
    gained_s: Numbers
    dwell_s: Numbers
    longest_s: Numbers
    peak: Numbers
    occupancy: Numbers
    last_us: Numbers
    chosen: Numbers
    """1 if the row's label was asked for, or else 0."""


class Levels(NamedTuple):
    """The objects with a chosen label, in each quarter hour that has events."""

    start: Numbers
    before: Numbers
    after: Numbers
    gained_s: Numbers
    least_peak: Numbers
    most_peak: Numbers
    """The two may differ where objects of other labels came and went, since events give the occupancy of all."""


def levels_of(rows: ZoneRows) -> Levels:
    """The rows begin where the zone was empty or, if all labels are chosen, at any event that gives the occupancy."""
    quarters, firsts = np.unique(rows.quarter, return_index=True)

    def summed(values: Numbers) -> Numbers:
        return np.add.reduceat(values, firsts)

    in_order = np.lexsort((rows.last_us, rows.quarter))
    told = rows.occupancy[in_order[np.append(firsts[1:], len(in_order)) - 1]]
    all_entries, all_exits = summed(rows.entries), summed(rows.exits)
    all_after = _running(all_entries - all_exits, told)
    all_before = np.maximum(all_after - all_entries + all_exits, 0)
    peak = np.max([np.maximum.reduceat(rows.peak, firsts), all_before, all_after, all_entries > 0], axis=0)
    gained_s = summed(rows.gained_s * rows.chosen)
    if rows.chosen.all():
        return Levels(quarters * QUARTER_S, all_before, all_after, gained_s, peak, peak)

    entries, exits = summed(rows.entries * rows.chosen), summed(rows.exits * rows.chosen)
    after = np.minimum(_running(entries - exits, np.where(all_after == 0, 0.0, -1.0)), all_after)
    before = np.clip(after - entries + exits, 0, all_before)
    others = all_before - before
    least = np.max([before, after, entries > 0, peak - others - (all_entries - entries)], axis=0)
    most = np.minimum(before + entries, peak - np.maximum(others - (all_exits - exits), 0))
    return Levels(quarters * QUARTER_S, before, after, gained_s, least, np.maximum(most, least))


def _running(changes: Numbers, known: Numbers) -> Numbers:
    """The sum of the changes so far. It starts again at each known value, which is one that is not negative."""
    sums = np.cumsum(changes)
    last_known = np.maximum.accumulate(np.where(known >= 0, np.arange(len(known)), -1))
    return np.maximum(sums + np.where(last_known >= 0, (known - sums)[last_known], 0), 0)


def occupancy_between(edges: Numbers, levels: Levels, watched: Sequence[Period]) -> tuple[Numbers, Numbers]:
    """From each edge to the next: the seconds that objects were inside while it was watched, and their peak or NaN."""
    # Pieces of time, each of which is one quarter hour with events or has no event.
    cuts = np.unique(np.clip(np.concatenate([edges, levels.start, levels.start + QUARTER_S]), edges[0], edges[-1]))
    starts, ends = cuts[:-1], cuts[1:]
    watched_s = seconds_between(cuts, watched)
    latest = np.searchsorted(levels.start, starts, side="right") - 1
    at = Levels._make(np.where(latest >= 0, column[latest], 0) for column in levels)
    has_events = (latest >= 0) & (at.start == starts)

    # Nothing happens while nobody watches, so an outage at either end of a quarter hour has that end's occupancy.
    first, last = outer_bounds(starts, ends, watched)
    inside_s = at.before * (ends - first) + at.gained_s - at.after * (ends - last)
    mean = np.clip(inside_s / np.maximum(last - first, 1e-3), 0, at.most_peak)
    occupied_s = np.where(has_events, mean, at.after) * watched_s

    firsts = np.searchsorted(cuts, edges[:-1])
    least, most = (
        np.maximum.reduceat(np.where(has_events, peak, at.after * (watched_s > 0)), firsts)
        for peak in (at.least_peak, at.most_peak)
    )
    return np.add.reduceat(occupied_s, firsts), np.where(least == most, least, np.nan)
