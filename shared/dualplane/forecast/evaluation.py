"""Which jobs train, tune and test a model, and how its estimates and the baselines' are scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import NO_ROW, REQUEST, Floats, Ints, Timeline
from dualplane.policy.jobs.facts import JobFacts
from dualplane.schemas.errors import InvalidInput

FEWEST_JOBS = 200
"""With fewer, no network is trained."""

_FEWEST_TO_SCORE = 10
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
    """By submit time, in shares of the finished jobs. Running jobs are included, and waiting ones are not."""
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


@dataclass(frozen=True)
class Evaluation:
    """A trace that is split for training and testing, and the scores of each estimator on it."""

    timeline: Timeline
    split: Split

    @classmethod
    def of(cls, jobs: Sequence[JobFacts]) -> "Evaluation":
        finished = sorted((job for job in jobs if job.duration_s is not None), key=lambda job: job.submit_s)
        if len(finished) < _FEWEST_TO_SCORE:
            raise InvalidInput(
                f"the trace has too few finished jobs to split ({len(finished)}); "
                f"give at least {_FEWEST_TO_SCORE}, or {FEWEST_JOBS} to train the network"
            )
        split = split_history(finished)
        return cls(Timeline(finished, split.known_at_s), split)

    @property
    def truth_ln(self) -> Floats:
        return self.timeline.duration_ln[self.split.test]

    def baselines(self) -> dict[str, dict[str, float]]:
        timeline, split = self.timeline, self.split
        median_ln = float(np.median(timeline.seen_ln(split.train, split.known_at_s)))
        return {
            "global_median": median_scores(np.full(len(split.test), median_ln), self.truth_ln),
            "last_5": median_scores(self._last_five_ln(median_ln), self.truth_ln),
            "simple": scores(timeline.predict(simple_estimator(timeline), split.test), self.truth_ln),
        }

    def _last_five_ln(self, otherwise_ln: float) -> Floats:
        """The median of the last five with the same request that have finished."""
        timeline, query = self.timeline, self.timeline.queries(self.split.test)
        rows = timeline.finished[REQUEST].latest(query.groups[:, REQUEST], timeline.ends_by(query.at_s), 5)
        durations_ln = np.where(rows == NO_ROW, np.nan, timeline.duration_ln[rows])
        durations_ln[rows[:, 0] == NO_ROW] = otherwise_ln
        medians_ln: Floats = np.nanmedian(durations_ln, axis=1)
        return medians_ln
