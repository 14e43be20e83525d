"""Which jobs train, tune and test a model, and how its answers are scored."""

import math
from typing import NamedTuple

import numpy as np

from dualplane.forecast.timeline import Floats, Ints, Timeline

FEWEST_JOBS = 200
"""With fewer, no network is trained."""

_TRAIN_PERCENT, _TUNE_PERCENT = 70, 15


class Split(NamedTuple):
    train: Ints
    tune: Ints
    test: Ints
    known_at_s: float
    """The first test job's submit. A model learns from what was known then, and from nothing later."""


def split_by_time(submits_s: list[float]) -> Split:
    count = len(submits_s)
    return split_at(submits_s, count * _TRAIN_PERCENT // 100, count * (_TRAIN_PERCENT + _TUNE_PERCENT) // 100)


def split_at(submits_s: list[float], first_tuned: int, first_tested: int) -> Split:
    train, tune, test = np.split(np.arange(len(submits_s)), [first_tuned, first_tested])
    return Split(train, tune, test, submits_s[first_tested])


class Outcomes(NamedTuple):
    """Durations, as far as they were known at some moment."""

    seen_ln: Floats
    horizon_ln: Floats
    """How long before that moment each job started. One that had not finished is seen to last that long."""

    def mean_error_ln(self, quantiles: Floats) -> float:
        """A median beyond the horizon is not wrong for a job that is still running."""
        return float(np.abs(np.minimum(quantiles[:, 1], self.horizon_ln) - self.seen_ln).mean())


def outcomes(timeline: Timeline, rows: Ints, known_at_s: float) -> Outcomes:
    return Outcomes(timeline.seen_ln(rows, known_at_s), timeline.age_ln(rows, known_at_s))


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
