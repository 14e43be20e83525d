"""The network's input and output: a job with an edge to each related job, and a probability for each duration bin."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualplane.forecast.simple import LEVELS
from dualplane.forecast.timeline import IMAGE, NO_ROW, REQUEST, TENANT, USER, Floats, Ints, JobQueries, Timeline

Floats32 = NDArray[np.float32]

BINS = 80
BIN_LN = 0.2
"""The first bin is centred on a second, and the last on 84 days."""

_LAST_SUBMITTED = ((REQUEST, 16), (USER, 10), (TENANT, 2))
_LAST_FINISHED = ((REQUEST, 10), (USER, 6), (TENANT, 2), (IMAGE, 2))
_AGES_S = np.array([10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5])
_WINDOWS = {REQUEST: (4, 24, 400), USER: (8, 64, 1000), TENANT: (32,), IMAGE: (32,)}
"""Over how many jobs the share that outlived each age is taken."""
_RECENT_S = np.array([10.0, 300.0, 3600.0, 86_400.0])
_DAY_S = 86_400.0
_NEVER_S = 1e7
_CHUNK = 1024


class Graph(NamedTuple):
    """A batch of jobs as they stood at their submit. The first axis is the job's, and the second the neighbour's."""

    job: Floats32
    edges: Floats32
    seen_ln: Floats32
    """A neighbour's duration on the device in question or, until it has finished, its age."""
    states: Floats32
    """Two flags, finished and not finished. A missing neighbour has neither."""


class JobGraphBuilder:
    """Builds the network's input from a timeline."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._started_lasting = [self._lasting(index.rows) for index in timeline.started]
        self._finished_lasting = [self._lasting(timeline.finished[relation].rows) for relation in (REQUEST, USER)]
        own = timeline.queries(np.arange(timeline.size))
        self._user_pace = np.concatenate([self._user_pace_of(own), np.zeros((1, 3))])
        self._previous = np.append(self._previous_of(own), NO_ROW)

    def of(self, query: JobQueries) -> Graph:
        timeline = self._timeline
        ended = timeline.ends_by(query.at_s)
        rows = np.concatenate(
            [timeline.submitted[r].latest(query.groups[:, r], query.earlier, count) for r, count in _LAST_SUBMITTED]
            + [timeline.finished[r].latest(query.groups[:, r], ended, count) for r, count in _LAST_FINISHED],
            axis=1,
        )
        at_s = query.at_s[:, None]
        present, finished = rows != NO_ROW, timeline.end_s[rows] <= at_s
        seen_ln = timeline.seen_ln(rows, at_s) - timeline.slowness[rows] + query.slowness[:, None]
        edges = self._edges(query, rows, seen_ln, finished) * present[..., None]
        states = np.stack([finished, present & ~finished], axis=-1)
        return Graph(*(part.astype(np.float32) for part in (self._job(query, ended), edges, seen_ln, states)))

    def of_rows(self, rows: Ints) -> Graph:
        """Of the timeline's own jobs, a chunk at a time, which keeps the work in the processor's cache."""
        chunks = [self.of(self._timeline.queries(rows[at : at + _CHUNK])) for at in range(0, len(rows), _CHUNK)]
        return Graph(*map(np.concatenate, zip(*chunks, strict=True)))

    def _job(self, query: JobQueries, ended: Ints) -> Floats:
        timeline = self._timeline
        hour = 2 * math.pi * query.at_s / _DAY_S
        parts = [np.log1p(query.gpus) - 1, np.log1p(query.cpus) / 2, query.slowness, np.sin(hour), np.cos(hour)]
        recently = np.minimum(timeline.submits_by(query.at_s[:, None] - _RECENT_S), query.earlier[:, None])
        old_enough = timeline.starts_by(query.at_s[:, None] - _AGES_S)
        for relation in (REQUEST, USER, TENANT, IMAGE):
            groups, submitted = query.groups[:, relation], timeline.submitted[relation]
            parts += [self._pace(query, relation, ended), *self._survival(relation, groups, old_enough, ended)]
            if relation in (REQUEST, USER):
                count = submitted.count(groups, query.earlier)
                parts += [_amount(count), _amount(count[:, None] - submitted.count(groups[:, None], recently))]
        return np.column_stack(parts)

    def _pace(self, query: JobQueries, relation: int, ended: Ints) -> Floats:
        """The time since the group's last submit and since its last end, and how many of it have not finished."""
        timeline, groups = self._timeline, query.groups[:, relation]
        submitted, finished = timeline.submitted[relation], timeline.finished[relation]
        last_submit_s = timeline.submit_s[submitted.latest(groups, query.earlier, 1)[:, 0]]
        last_end_s = timeline.end_s[finished.latest(groups, ended, 1)[:, 0]]
        unfinished = submitted.place(groups, query.earlier) - finished.place(groups, ended)
        return np.column_stack([_since(last_submit_s, query.at_s), _since(last_end_s, query.at_s), _amount(unfinished)])

    def _survival(self, relation: int, groups: Ints, old_enough: Ints, ended: Ints) -> list[Floats]:
        """For each age, the share of the last jobs that outlived it, and how many run and are older.

        Only jobs that started at least that long ago count. Of each the answer is known, finished or not, so long
        jobs are not missed as they are among the finished.
        """
        index, lasting, ages = self._timeline.started[relation], self._started_lasting[relation], range(len(_AGES_S))
        first, stop = index.place(groups, 0)[:, None], index.place(groups[:, None], old_enough)
        starts = [np.maximum(stop - window, first) for window in _WINDOWS[relation]]
        parts = [(2 * (lasting[stop, ages] - lasting[at, ages]) - (stop - at)) / (stop - at + 1) for at in starts]
        if relation in (REQUEST, USER):
            done = self._finished_lasting[relation]
            outlived = done[self._timeline.finished[relation].place(groups, ended)] - done[first[:, 0]]
            parts.append(_amount(np.maximum(lasting[stop, ages] - lasting[first, ages] - outlived, 0)))
        return parts

    def _edges(self, query: JobQueries, rows: Ints, seen_ln: Floats, finished: NDArray[np.bool_]) -> Floats32:
        timeline, at_s = self._timeline, query.at_s[:, None]
        submit_s = np.minimum(timeline.submit_s[rows], at_s)
        pace, own_pace = self._user_pace[rows], self._user_pace_of(query)[:, None]
        previous, own_previous = self._previous[rows], self._previous_of(query)[:, None]
        requests = timeline.groups[:, REQUEST]
        parts = [
            2.0 * finished - 1,
            seen_ln / 2.5 - 2.5,
            np.minimum(np.abs(seen_ln - np.roll(seen_ln, -1, axis=1)), 2.0) - 1,
            _since(submit_s, at_s),
            _since(np.where(finished, timeline.end_s[rows], at_s), at_s),
            np.cos((at_s - submit_s) * (2 * math.pi / _DAY_S)),
            requests[rows] == query.groups[:, [REQUEST]],
            timeline.groups[rows, USER] == query.groups[:, [USER]],
            timeline.device[rows] != query.device[:, None],
            np.log1p(timeline.gpus[rows]) - np.log1p(query.gpus)[:, None],
            pace[..., 0],
            *np.moveaxis(np.abs(pace - own_pace), -1, 0) * 2,
            # Pipelines repeat: a job resembles the one that came after a job like the one before it.
            requests[previous] == requests[own_previous],
            np.minimum(np.abs(timeline.seen_ln(previous, at_s) - timeline.seen_ln(own_previous, at_s)), 3.0) - 1,
        ]
        return np.stack(parts, axis=-1, dtype=np.float32)

    def _user_pace_of(self, query: JobQueries) -> Floats:
        return self._pace(query, USER, self._timeline.ends_by(query.at_s))

    def _previous_of(self, query: JobQueries) -> Ints:
        return self._timeline.submitted[USER].latest(query.groups[:, USER], query.earlier, 1)[:, 0]

    def _lasting(self, rows: Ints) -> Ints:
        """How many of an index's rows before each place run for longer than each age."""
        longer = self._timeline.duration_s[rows[:-1], None] > _AGES_S
        return np.concatenate([np.zeros((1, len(_AGES_S)), np.int64), longer.cumsum(axis=0)])


def _since(then_s: Floats, now_s: Floats) -> Floats:
    """Near the range from -2 to 3, like every feature. An infinite `then_s` is never."""
    return np.log1p(np.minimum(np.abs(now_s - then_s), _NEVER_S)) / 3 - 2


def _amount(count: Ints) -> Floats:
    return np.log1p(count) / 2


def bin_quantiles(probabilities: Floats32) -> Floats:
    below = probabilities.cumsum(axis=1, dtype=np.float64)
    places = np.minimum((below[:, None, :] < np.array(LEVELS)[:, None]).sum(axis=2), BINS - 1)
    beyond = (np.take_along_axis(below, places, axis=1) - LEVELS) / np.take_along_axis(probabilities, places, axis=1)
    quantiles: Floats = (places + 0.5 - beyond) * BIN_LN
    return np.maximum(quantiles, 0.0)
