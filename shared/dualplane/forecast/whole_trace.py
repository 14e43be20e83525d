"""A forecast for every job of a trace, each from what was known at its submit. Jobs are sorted by submit time."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from dualplane.forecast.protocol import FEWEST_JOBS, split_at
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import Timeline
from dualplane.policy.job_facts import JobFacts


class Forecasts(NamedTuple):
    """In the order of the jobs. Four of five durations should lie between `low_s` and `high_s`."""

    low_s: list[float]
    median_s: list[float]
    high_s: list[float]


def can_train() -> bool:
    return find_spec("torch") is not None


def simple_forecasts(jobs: Sequence[JobFacts]) -> Forecasts:
    timeline = Timeline(jobs)
    return Forecasts(*np.exp(timeline.answers(simple_estimator(timeline), np.arange(len(jobs)))).T.tolist())


def learned_forecasts(jobs: Sequence[JobFacts], trained_on: float = 0.3) -> Forecasts:
    """The network learns from this first share of the jobs, which the simple estimator answers for. Needs PyTorch."""
    from dualplane.forecast.model import Model
    from dualplane.forecast.training import Recipe, train

    first = int(len(jobs) * trained_on)
    if not FEWEST_JOBS <= first < len(jobs):
        return simple_forecasts(jobs)
    split = split_at([job.submit_s for job in jobs], first * 85 // 100, first)
    timeline = Timeline(jobs, split.known_at_s)
    later = np.exp(timeline.answers(Model(train(timeline, split, Recipe())).on(timeline), split.test)).T.tolist()
    return Forecasts(*(head + tail for head, tail in zip(simple_forecasts(jobs[:first]), later, strict=True)))
