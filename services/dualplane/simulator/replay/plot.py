"""Waits under each policy, side by side."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dualplane.schemas.errors import InvalidInput
from dualplane.simulator.replay.engine import ReplayRun
from dualplane.simulator.replay.metrics import last_attempts

_POINTS = 1000
_DAY_S = 86_400


def plot_waits(runs_by_policy: Mapping[str, Sequence[ReplayRun]], since_s: float, title: str, file: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    tail, queue = figure.subplots(1, 2)
    for name, attempts in runs_by_policy.items():
        runs = last_attempts(attempts, since_s)
        _draw_tail(tail, name, runs)
        _draw_queue(queue, runs)
    tail.set(xscale="log", xlabel="seconds", ylabel="part of the jobs that waited longer", ylim=(0, None))
    figure.legend(title="mean wait", loc="outside right center")
    queue.set(yscale="symlog", xlabel="days", ylabel="jobs waiting, on average", ylim=(0, None))
    for panel in (tail, queue):
        panel.grid(alpha=0.3)
    try:
        figure.savefig(file)
    except OSError as error:
        raise InvalidInput(f"cannot write {file} ({error.strerror}); give --plot a writable file") from None


def _draw_tail(panel: Axes, name: str, runs: Sequence[ReplayRun]) -> None:
    waits_s = np.sort([run.wait_s for run in runs])
    at_s = np.geomspace(1, max(waits_s[-1], 10), _POINTS)
    longer = 1 - np.searchsorted(waits_s, at_s, side="right") / len(runs)
    panel.plot(at_s, longer, label=f"{name}: {waits_s.mean():,.0f} s")


def _draw_queue(panel: Axes, runs: Sequence[ReplayRun]) -> None:
    submits_s = np.sort([run.job.facts.submit_s for run in runs])
    starts_s = np.sort([run.start_s for run in runs])
    at_s = np.linspace(submits_s[0], starts_s[-1], _POINTS * 20)
    waiting = np.searchsorted(submits_s, at_s, side="right") - np.searchsorted(starts_s, at_s, side="right")
    days, means = ((each.reshape(_POINTS // 5, -1).mean(axis=1)) for each in ((at_s - at_s[0]) / _DAY_S, waiting))
    panel.plot(days, means, linewidth=1)
