"""What the policy is told about run times."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np

from dualplane.forecast.speeds import Runs, image_slowness
from dualplane.simulator.replay.workload import Task

_REFIT_GROWTH = 1.05
_REFIT_RUNS = 20
_RECENT_RUNS = 5
_GUESS_S = 600.0


class Knowledge(Protocol):
    def run_s(self, task: Task) -> Mapping[str, float]:
        """By kind. Asked once, at its submit."""

    def note_end(self, task: Task, kind: str, run_s: float) -> None: ...


class Truth:
    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds

    def run_s(self, task: Task) -> Mapping[str, float]:
        return {kind: task.work_s / task.speeds[kind] for kind in self._kinds}

    def note_end(self, task: Task, kind: str, run_s: float) -> None:
        """There is nothing to learn."""


class Forecast:
    """The predictor's median, times each kind's slowness for the program, as the runs that have ended show it."""

    def __init__(self, kinds: Sequence[str]) -> None:
        self._kinds = kinds
        self._factors: dict[int, list[float]] = {}
        self._unknown = [1.0] * len(kinds)
        self._runs: tuple[list[int], list[int], list[float]] = [], [], []
        self._refit_at = float(_REFIT_RUNS)
        self._told_s: dict[int, float] = {}

    def run_s(self, task: Task) -> Mapping[str, float]:
        factors = self._factors.get(self._program(task), self._unknown)
        self._told_s[id(task)] = usual_s = self._usual_s(task)
        return {kind: usual_s * factor for kind, factor in zip(self._kinds, factors, strict=True)}

    def note_end(self, task: Task, kind: str, run_s: float) -> None:
        told_s = self._told_s.pop(id(task), task.forecast_s)
        if len(self._kinds) == 1:
            return
        programs, kinds, errors_ln = self._runs
        programs.append(self._program(task))
        kinds.append(self._kinds.index(kind))
        errors_ln.append(math.log(max(run_s, 1.0) / told_s))
        if len(programs) >= self._refit_at:
            self._refit_at = len(programs) * _REFIT_GROWTH + _REFIT_RUNS
            images = np.array(programs)
            runs = Runs(images, images, np.array(kinds), np.array(errors_ln))
            slowness = image_slowness(runs, max(programs) + 1, len(self._kinds))
            speeds = np.exp(-slowness)
            *known, self._unknown = (speeds.mean(axis=1, keepdims=True) / speeds).tolist()
            self._factors = dict(enumerate(known))

    def _usual_s(self, task: Task) -> float:
        return task.forecast_s

    def _program(self, task: Task) -> int:
        return task.program


class SpeedsByKind(Forecast):
    """One slowness for each kind, whatever the program."""

    def _program(self, task: Task) -> int:
        return 0


class OwnHistory(Forecast):
    """The median of the last five like it that ended in this very replay.

    The predictor's forecasts go by the trace's clock, on which no job waits, so they learn of some ends early.
    """

    def __init__(self, kinds: Sequence[str]) -> None:
        super().__init__(kinds)
        self._recent_s = defaultdict[Hashable, deque[float]](lambda: deque(maxlen=_RECENT_RUNS))

    def note_end(self, task: Task, kind: str, run_s: float) -> None:
        factor = self._factors.get(self._program(task), self._unknown)[self._kinds.index(kind)]
        for group in _groups(task):
            self._recent_s[group].append(max(run_s / factor, 1.0))
        super().note_end(task, kind, run_s)

    def _usual_s(self, task: Task) -> float:
        return statistics.median(next(filter(None, map(self._recent_s.get, _groups(task))), [_GUESS_S]))


def _groups(task: Task) -> tuple[Hashable, ...]:
    job = task.facts
    return (job.tenant, job.user, job.gpus, job.cpus), (job.tenant, job.user), job.tenant
