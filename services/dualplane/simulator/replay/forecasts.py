"""What the scheduler is told of each job in a replay: what the predictor makes of the jobs before it."""

import math
import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dualplane.forecast.timeline import Estimator, Timeline
from dualplane.policy.jobs.queue import Needs, QueuedJob, Rules
from dualplane.simulator.replay.cluster import ReplayCluster, ReplayJob
from dualplane.simulator.replay.engine import Submission, simulate

_HISTORY = 20_000
"""As many jobs as a cluster remembers."""
_FIRST_FIT = 20


class Forecasts:
    """The jobs from `first` on are judged. Earlier ones that could still be running then are replayed too."""

    def __init__(self, jobs: Sequence[ReplayJob], first: int, seed: int = 0) -> None:
        self.jobs = jobs
        self.since_s = jobs[first].facts.submit_s
        longest_s = (job.facts.submit_s + job.work_s / min(job.speeds.values()) for job in jobs[:first])
        self._rows = [*(row for row, end_s in enumerate(longest_s) if end_s > self.since_s), *range(first, len(jobs))]
        self._slowness = list(_learnt_slowness(jobs, first, seed))
        self._timeline = Timeline([job.facts._replace(device="") for job in jobs])

    def by(self, estimator: Callable[[Timeline], Estimator]) -> list[Submission]:
        quantiles_s = np.exp(self._timeline.predict(estimator(self._timeline), np.array(self._rows)))
        made = []
        for row, (low_s, median_s, high_s) in zip(self._rows, quantiles_s.tolist(), strict=True):
            job = self.jobs[row]
            run_s = {kind: median_s * times for kind, times in self._slowness[row].items()}
            queued = QueuedJob(f"{row:09}", job.facts.submit_s, run_s, Needs(job.gpus), job.facts.tenant)
            made.append(Submission(job, queued._replace(low=low_s / median_s, high=high_s / median_s)))
        return made

    def follow(self, estimator: Callable[[Timeline], Estimator], cluster: ReplayCluster) -> None:
        """From now on, a job's end is known no sooner than it came in a first replay.

        By the trace's own clock no job waits or gets a slow GPU, so forecasts would learn of ends too early.
        """
        ends_s = {id(run.job): run.end_s for run in simulate(self.by(estimator), cluster, Rules())}
        delays_s = (max(ends_s.get(id(job), -math.inf) - job.work_s - job.facts.submit_s, 0.0) for job in self.jobs)
        delayed = (
            job.facts._replace(device="", wait_s=wait_s) for job, wait_s in zip(self.jobs, delays_s, strict=True)
        )
        self._timeline = Timeline(list(delayed))


def _learnt_slowness(jobs: Sequence[ReplayJob], first: int, seed: int) -> Iterator[dict[str, float]]:
    """For each job, how much longer its program seems to take on each kind than at the mean of their speeds.

    The predictor's own fit learns this from earlier jobs, each of which ran once, on a kind drawn at random. It is
    fitted at the job `first`, and again whenever the history has doubled.
    """
    kinds, programs = list(jobs[0].speeds), {job.program for job in jobs}
    devices = random.Random(f"kinds {seed}").choices(kinds, k=len(jobs))

    def fit(row: int) -> dict[str, dict[str, float]]:
        oldest = max(row - _HISTORY, 0)
        past = [
            job.facts._replace(image=job.program, device=kind, duration_s=job.run_s(kind))
            for job, kind in zip(jobs[oldest:row], devices[oldest:row], strict=True)
        ]
        timeline, slowness = Timeline(past, jobs[row].facts.submit_s), {}
        for program in programs:
            speeds = np.exp(-timeline.query(jobs[row].facts._replace(image=program), kinds).slowness)
            slowness[program] = dict(zip(kinds, (speeds.mean() / speeds).tolist(), strict=True))
        return slowness

    known, due = fit(first), max(2 * first, _FIRST_FIT)
    for row, job in enumerate(jobs):
        if row == due and len(kinds) > 1:
            known, due = fit(row), 2 * row
        yield known[job.program]
