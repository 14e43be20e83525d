"""Trains a network in a process of its own, and keeps it only if it is the best."""

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE

from dualplane.forecast.evaluation import FEWEST_JOBS, known_durations, split_history
from dualplane.forecast.simple import simple_estimator
from dualplane.forecast.timeline import Timeline
from dualplane.policy.jobs.facts import JobFacts
from dualplane.runtime.files.writing import move_into_place
from dualplane.schemas.errors import InvalidInput, Unavailable

PAUSE_S = 600.0

_DEADLINE_S = 1800.0
_FEWEST_NEW_JOBS = 50
_GROWTH = 0.1

Errors = dict[str, float]
"""The mean error of ln(duration) on the newest jobs: of `simple`, of the `old` network if any, and of the `new`."""


def is_due(ends_s: Sequence[float], trained_at_s: float, now_s: float) -> bool:
    new = sum(end_s > trained_at_s for end_s in ends_s)
    grown = new >= max(_FEWEST_NEW_JOBS, _GROWTH * len(ends_s))
    return grown and len(ends_s) >= FEWEST_JOBS and now_s - trained_at_s >= PAUSE_S


def winner(errors: Errors) -> str:
    """A tie goes to the simpler, and then to the older."""
    return min((name for name in ("simple", "old", "new") if name in errors), key=errors.__getitem__)


def retrain(jobs: Sequence[JobFacts], now_s: float, path: Path) -> Errors:
    """Leaves the winner at `path`, or nothing if it is the simple estimator. No network saw the jobs that judge."""
    from dualplane.forecast.model import DurationModel
    from dualplane.forecast.training import TrainingConfig, train

    path.parent.mkdir(parents=True, exist_ok=True)
    split = split_history(jobs)
    timeline = Timeline(jobs, split.known_at_s)
    file = train(timeline, split, TrainingConfig())
    estimators = {"simple": simple_estimator(timeline), "new": DurationModel(file).on(timeline)}
    with contextlib.suppress(OSError, InvalidInput):  # The service has reported a bad one.
        estimators["old"] = DurationModel(path.read_bytes()).on(timeline)
    truth = known_durations(timeline, split.test, now_s)
    errors = {name: truth.mean_error_ln(timeline.predict(each, split.test)) for name, each in estimators.items()}
    if winner(errors) == "new":
        _replace(path, file)
    elif winner(errors) == "simple":
        path.unlink(missing_ok=True)
    return errors


async def retrain_in_child(jobs: Sequence[JobFacts], now_s: float, path: Path) -> Errors:
    try:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
    except OSError as error:
        raise Unavailable(f"it could not start ({error.strerror}); check the memory and the limits") from None
    try:
        async with asyncio.timeout(_DEADLINE_S):
            output, stderr = await child.communicate(json.dumps([jobs, now_s, str(path)]).encode())
    except TimeoutError:
        raise Unavailable(f"it took over {_DEADLINE_S:g} s; give the predictor more processor time") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    if status := child.returncode:
        cause = stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {status}"
        raise Unavailable(f"it ended with {cause}; check the memory, and that {path.parent} can be written")
    errors: Errors = json.loads(output.splitlines()[-1])
    return errors


def _replace(path: Path, file: bytes) -> None:
    draft = path.with_suffix(".draft")
    try:
        draft.write_bytes(file)
        move_into_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


if __name__ == "__main__":
    os.nice(19)  # A worker may share the box.
    rows, now_s, path = json.load(sys.stdin)
    print(json.dumps(retrain([JobFacts(*row) for row in rows], now_s, Path(path))))
