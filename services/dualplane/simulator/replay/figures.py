"""What a replay comes to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualplane.simulator.replay.engine import Run


class Figures(NamedTuple):
    mean_wait_s: float
    p99_wait_s: float
    max_wait_s: float
    mean_completion_s: float
    """From submit to end."""
    waited: float
    """The part of the jobs that did not start at once."""
    work_per_gpu: float
    """The trace's GPU time, over the time for which GPUs were held."""


def figures_of(runs: Sequence[Run]) -> Figures:
    waits_s = np.array([run.wait_s for run in runs])
    runs_s = np.array([run.end_s - run.start_s for run in runs])
    held_s = float(runs_s @ [run.task.gpus for run in runs])
    return Figures(
        mean_wait_s=float(waits_s.mean()),
        p99_wait_s=float(np.quantile(waits_s, 0.99)),
        max_wait_s=float(waits_s.max()),
        mean_completion_s=float((waits_s + runs_s).mean()),
        waited=float((waits_s > 0).mean()),
        work_per_gpu=sum(run.task.gpus * run.task.work_s for run in runs) / held_s if held_s else 1.0,
    )


def wait_cut(ours: Figures, theirs: Figures) -> float | None:
    """None if no job waited under theirs."""
    return 1 - ours.mean_wait_s / theirs.mean_wait_s if theirs.mean_wait_s else None


def work_gain(ours: Figures, theirs: Figures) -> float:
    return ours.work_per_gpu / theirs.work_per_gpu - 1
