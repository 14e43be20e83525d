"""A forecast for every job of a trace, each from what was known at its submit."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dualplane.forecast.simple import LEVELS, simple_quantiles
from dualplane.forecast.timeline import Floats, Ints, Questions, Timeline
from dualplane.policy.job_facts import JobFacts

Estimator = Callable[[Timeline, Questions], Floats]

_CHUNK = 1024


class Forecasts(NamedTuple):
    """In the order of the jobs. Four of five durations should lie between `low_s` and `high_s`."""

    low_s: list[float]
    median_s: list[float]
    high_s: list[float]


def quantiles_of(estimator: Estimator, timeline: Timeline, rows: Ints) -> Floats:
    chunks = (timeline.questions(rows[first : first + _CHUNK]) for first in range(0, len(rows), _CHUNK))
    return np.concatenate([np.empty((0, len(LEVELS))), *(estimator(timeline, chunk) for chunk in chunks)])


def simple_forecasts(jobs: Sequence[JobFacts]) -> Forecasts:
    """`jobs` are sorted by submit time."""
    return Forecasts(*np.exp(quantiles_of(simple_quantiles, Timeline(jobs), np.arange(len(jobs)))).T.tolist())
