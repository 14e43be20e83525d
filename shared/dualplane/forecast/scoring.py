"""Which jobs train, tune and test a model, and how its estimates are scored."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from dualplane.forecast.timeline import Floats, Ints, Timeline
from dualplane.policy.jobs.facts import JobFacts

FEWEST_JOBS = 200
"""With fewer, no network is trained."""

_TRAIN_PERCENT, _TUNE_PERCENT = 70, 15


def can_train() -> bool:
    return find_spec("torch") is not None


class Split(NamedTuple):
    """The timeline's rows that train, tune and test a model."""

    train: Ints
    tune: Ints
    test: Ints
    known_at_s: float
    """The first test job's submit. A model learns from what was known then, and from nothing later."""


def split_history(jobs: Sequence[JobFacts]) -> Split:
    """By submit time, in shares of the finished jobs. Those that run say a little, and those that wait nothing."""
    finished = [row for row, job in enumerate(jobs) if job.duration_s is not None]
    firsts = [finished[len(finished) * percent // 100] for percent in (_TRAIN_PERCENT, _TRAIN_PERCENT + _TUNE_PERCENT)]
    started = np.flatnonzero([math.isfinite(job.wait_s) for job in jobs])
    train, tune, test = np.split(started, np.searchsorted(started, firsts))
    return Split(train, tune, test, jobs[firsts[1]].submit_s)


class KnownDurations(NamedTuple):
    """Durations, as far as they were known at some moment."""

    seen_ln: Floats
    horizon_ln: Floats
    """How long before that moment each job started. One that had not finished is seen to last that long."""

    def mean_error_ln(self, quantiles: Floats) -> float:
        """A median beyond the horizon is not wrong for a job that is still running."""
        return float(np.abs(np.minimum(quantiles[:, 1], self.horizon_ln) - self.seen_ln).mean())


def known_durations(timeline: Timeline, rows: Ints, known_at_s: float) -> KnownDurations:
    return KnownDurations(timeline.seen_ln(rows, known_at_s), timeline.age_ln(rows, known_at_s))


def median_scores(medians_ln: Floats, truth_ln: Floats) -> dict[str, float]:
    errors = medians_ln - truth_ln
    return {
        "mae_ln": float(np.abs(errors).mean()),
        "rmse_ln": math.sqrt(np.square(errors).mean()),
        "within_25": float((np.abs(np.expm1(errors)) <= 0.25).mean()),
    }


def scores(quantiles: Floats, truth_ln: Floats) -> dict[str, float]:
    covered = (quantiles[:, 0] <= truth_ln) & (truth_ln <= quantiles[:, 2])
    return median_scores(quantiles[:, 1], truth_ln) | {"coverage_80": float(covered.mean())}
