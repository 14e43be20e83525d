"""The searches for the most streams that are held. Each is the same for every arm."""

import math
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.placing.sites import MOST_CAMERAS

_USUAL_STREAMS = (16, 48)
_STEPS = (0.07, 0.15, 0.3)


class Trial(NamedTuple):
    streams: int
    failure: str | None = None
    """`refused`, `shed`, `unanswered`, `slow` or `crashed`."""
    shed_at_s: float | None = None
    p99_ms: int | None = None
    moves: int = 0


Try = Callable[[int], Trial]


def best_held(trials: list[Trial]) -> Trial:
    return max((each for each in trials if not each.failure), default=Trial(0))


def bisect(try_holding: Try) -> list[Trial]:
    """Until one number has held and the next has not. Two arms get the same trials until their outcomes differ."""
    trials: list[Trial] = []
    # Between the usual limits first, which saves a trial. Neither limit counts until it has been tried.
    for least, most in (_USUAL_STREAMS, (0, MOST_CAMERAS + 1)):
        held = max((each.streams for each in trials if not each.failure), default=least)
        failed = min((each.streams for each in trials if each.failure), default=most)
        while failed - held > 1:
            trials.append(trial := try_holding((held + failed) // 2))
            held, failed = (held, trial.streams) if trial.failure else (trial.streams, failed)
    return trials


def bracket(try_holding: Try, expected: int) -> list[Trial]:
    """From the expected number, up while trials hold or down while they fail, until one has the other outcome."""
    trials = [first := try_holding(max(expected, 1))]
    offsets = [step * first.streams for step in _STEPS]
    downward = [first.streams - max(math.floor(offset), 1) for offset in offsets]
    upward = [first.streams + math.floor(offset) + 1 for offset in offsets]
    for streams in dict.fromkeys(downward if first.failure else upward):
        if bool(trials[-1].failure) == bool(first.failure) and 1 <= streams <= MOST_CAMERAS:
            trials.append(try_holding(streams))
    return trials
