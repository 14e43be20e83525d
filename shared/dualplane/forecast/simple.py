"""The estimator that needs no training: weighted quantiles of related jobs that have finished."""

import math

import numpy as np

from dualplane.forecast.timeline import IMAGE, NO_ROW, REQUEST, TENANT, USER, Estimator, Floats, JobQueries, Timeline

LEVELS = (0.1, 0.5, 0.9)

_SOURCES = ((REQUEST, 16, 1.0), (USER, 8, 0.1), (IMAGE, 4, 0.01), (TENANT, 4, 0.005))
"""The relation, how many of its last finished jobs count, and the weight of the newest."""
_FADE = 0.85
_OTHER_DEVICE = 0.3
_GUESS_LN = np.log([60.0, 600.0, 6000.0])
_GUESS_WEIGHT = 1e-4
_MARGIN_LN = math.log(2)
"""A few runs understate the spread. The interval is widened by this, divided by their number."""


def simple_estimator(timeline: Timeline) -> Estimator:
    return lambda query: _estimate(timeline, query)


def _estimate(timeline: Timeline, query: JobQueries) -> Floats:
    ended = timeline.ends_by(query.at_s)
    found = [timeline.finished[r].latest(query.groups[:, r], ended, count) for r, count, _ in _SOURCES]
    rows = np.concatenate(found, axis=1)
    weights = np.concatenate([weight * _FADE ** np.arange(count) for _, count, weight in _SOURCES]) * (rows != NO_ROW)
    weights *= np.where(timeline.device[rows] == query.device[:, None], 1.0, _OTHER_DEVICE)
    values = timeline.duration_ln[rows] - timeline.slowness[rows] + query.slowness[:, None]

    guesses = np.tile(_GUESS_LN, (len(rows), 1))
    quantiles = _weighted_quantiles(
        np.concatenate([values, guesses], axis=1),
        np.concatenate([weights, np.full_like(guesses, _GUESS_WEIGHT)], axis=1),
    )
    runs = np.maximum((found[0] != NO_ROW).sum(axis=1, keepdims=True), 1)
    widened: Floats = quantiles + np.array([-_MARGIN_LN, 0.0, _MARGIN_LN]) / runs
    return np.maximum(widened, 0.0)


def _weighted_quantiles(values: Floats, weights: Floats) -> Floats:
    order = np.argsort(values, axis=1)
    below = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
    places = np.stack([(below < level * below[:, -1:]).sum(axis=1) for level in LEVELS], axis=1)
    return np.take_along_axis(values, np.take_along_axis(order, places, axis=1), axis=1)
