"""Where the lines and zones stand, what the labelled people give there, and how far off a count is."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from benchmarks.mot.sequences import MotSequence, Rows

ACROSS, DOWN = 0, 1
LINES = {f"x{round(x * 100)}": (ACROSS, x) for x in (0.2, 0.35, 0.5, 0.65, 0.8)}
LINES |= {f"y{round(y * 100)}": (DOWN, y) for y in (0.4, 0.6, 0.8)}
"""Each is at one place on one axis, and spans the frame."""
ZONES = {"left": (0.1, 0.3), "middle": (0.4, 0.6), "right": (0.7, 0.9)}
"""Upright strips."""
_CLEAR = 0.02


class Counts(NamedTuple):
    crossings: Counter[tuple[str, bool]]
    """By line, and by whether the object went right or down."""
    entries: Counter[str]


def ends_of(line: str) -> tuple[tuple[float, float], tuple[float, float]]:
    """In the order in which `left_to_right` means to the right, or down."""
    axis, at = LINES[line]
    return ((at, 1), (at, 0)) if axis == ACROSS else ((0, at), (1, at))


def true_counts(sequence: MotSequence) -> Counts:
    counts, people = Counts(Counter(), Counter()), sequence.people
    for person in np.unique(people[:, 1]):
        rows = people[people[:, 1] == person]
        rows = rows[rows[:, 0].argsort()]
        feet = (rows[:, 2:4] + rows[:, 4:6] * (0.5, 1)) / sequence.size
        for name, (axis, at) in LINES.items():
            beyond = feet[:, axis] - at
            counts.crossings.update((name, side) for side in _changes(beyond[np.abs(beyond) >= _CLEAR] > 0)[1:])
        for name, (left, right) in ZONES.items():
            outside = np.maximum(left - feet[:, ACROSS], feet[:, ACROSS] - right)
            counts.entries[name] += sum(_changes(outside[(outside <= 0) | (outside >= _CLEAR)] <= 0))
    return counts


def _changes(states: Rows) -> list[bool]:
    """The first state, and each that differs from the one before."""
    return [bool(state) for n, state in enumerate(states) if n == 0 or state != states[n - 1]]


def error(pairs: Iterable[tuple[Counter, Counter]]) -> float:
    """For pairs of what was counted and what is true: the sum of the differences, over the truth."""
    wrong = total = 0
    for counted, true in pairs:
        wrong += (counted - true).total() + (true - counted).total()
        total += true.total()
    return round(wrong / total, 3)
