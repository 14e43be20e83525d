"""What a replay comes to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualplane.simulator.replay.engine import ReplayRun


class ReplayMetrics(NamedTuple):
    """The waits and the use of GPUs in one replay. A job waits until the start that is not preempted."""

    mean_wait_s: float
    p99_wait_s: float
    max_wait_s: float
    mean_completion_s: float
    """From submit to end."""
    waited: float
    """The part of the jobs that did not start at once."""
    work_per_gpu: float
    """The trace's GPU time, over the time for which GPUs were held, by preempted attempts too."""
    preemptions: int


def last_attempts(runs: Sequence[ReplayRun], since_s: float) -> list[ReplayRun]:
    """One for each job that was submitted from then on."""
    return [run for run in runs if run.job.facts.submit_s >= since_s and not run.was_preempted]


def metrics_of(runs: Sequence[ReplayRun], since_s: float = -math.inf) -> ReplayMetrics:
    """Of the jobs that were submitted from then on, and of the GPUs from then until the last submit."""
    whole = last_attempts(runs, since_s)
    waits_s = np.array([run.wait_s for run in whole])
    until_s = max(run.job.facts.submit_s for run in runs)
    held_s = np.array([run.job.gpus * max(min(run.end_s, until_s) - max(run.start_s, since_s), 0.0) for run in runs])
    speeds = [0.0 if run.was_preempted else run.job.speeds[run.kind] for run in runs]
    return ReplayMetrics(
        mean_wait_s=float(waits_s.mean()),
        p99_wait_s=float(np.quantile(waits_s, 0.99)),
        max_wait_s=float(waits_s.max()),
        mean_completion_s=float(np.mean([run.end_s - run.job.facts.submit_s for run in whole])),
        waited=float((waits_s > 0).mean()),
        work_per_gpu=float(held_s @ speeds / held_s.sum()) if held_s.any() else 1.0,
        preemptions=sum(run.was_preempted and run.job.facts.submit_s >= since_s for run in runs),
    )


def wait_cut(ours: ReplayMetrics, theirs: ReplayMetrics) -> float | None:
    """None if no job waited under theirs."""
    return 1 - ours.mean_wait_s / theirs.mean_wait_s if theirs.mean_wait_s else None


def work_gain(ours: ReplayMetrics, theirs: ReplayMetrics) -> float:
    return ours.work_per_gpu / theirs.work_per_gpu - 1
