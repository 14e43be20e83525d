"""Predicts, for the replay's policy, how long a job will run on each kind of GPU."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np

from dualplane.forecast.timeline import FinishedJobs, image_slowness
from dualplane.simulator.replay.cluster import ReplayJob

_REFIT_GROWTH = 1.05
_REFIT_RUNS = 20
_RECENT_RUNS = 5
_GUESS_S = 600.0


class RunTimeEstimator(Protocol):
    """Predicts run times, and is told each true one when its job ends."""

    def run_s(self, job: ReplayJob) -> Mapping[str, float]:
        """By kind. Asked once, at its submit."""

    def note_end(self, job: ReplayJob, kind: str, run_s: float) -> None: ...


class LearnedRunTimes:
    """The median of the last five similar jobs, times each kind's slowness for its program.

    Only runs that have ended in this very replay count. Forecasts made beforehand would go by the trace's clock, on
    which no job waits, and so would learn of some ends early.
    """

    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds
        self._recent_s = defaultdict[Hashable, deque[float]](lambda: deque(maxlen=_RECENT_RUNS))
        self._predicted_s: dict[int, float] = {}
        self._factors: dict[int, list[float]] = {}
        self._unknown = [1.0] * len(kinds)
        self._runs: list[tuple[int, int, float]] = []
        self._refit_at = float(_REFIT_RUNS)

    def run_s(self, job: ReplayJob) -> Mapping[str, float]:
        recent_s = next(filter(None, map(self._recent_s.get, _groups(job))), [_GUESS_S])
        self._predicted_s[id(job)] = usual_s = statistics.median(recent_s)
        return {kind: usual_s * factor for kind, factor in zip(self._kinds, self._factors_of(job), strict=True)}

    def note_end(self, job: ReplayJob, kind: str, run_s: float) -> None:
        column = self._kinds.index(kind)
        for group in _groups(job):
            self._recent_s[group].append(max(run_s / self._factors_of(job)[column], 1.0))
        self._runs.append((job.program, column, math.log(max(run_s, 1.0) / self._predicted_s.pop(id(job)))))
        if len(self._kinds) > 1 and len(self._runs) >= self._refit_at:
            self._refit()

    def _factors_of(self, job: ReplayJob) -> list[float]:
        return self._factors.get(job.program, self._unknown)

    def _refit(self) -> None:
        self._refit_at = len(self._runs) * _REFIT_GROWTH + _REFIT_RUNS
        programs, kinds, errors_ln = map(np.array, zip(*self._runs, strict=True))
        runs = FinishedJobs(programs, programs, kinds, errors_ln)
        speeds = np.exp(-image_slowness(runs, programs.max() + 1, len(self._kinds)))
        *known, self._unknown = (speeds.mean(axis=1, keepdims=True) / speeds).tolist()
        self._factors = dict(enumerate(known))


def _groups(job: ReplayJob) -> tuple[Hashable, ...]:
    facts = job.facts
    return (facts.tenant, facts.user, facts.gpus, facts.cpus), (facts.tenant, facts.user), facts.tenant
