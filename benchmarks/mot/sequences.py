"""MOTChallenge sequences: what the annotators labelled, and what a detector found."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]
_PEDESTRIAN = 1


class MotSequence(NamedTuple):
    """Each row starts with frame, id, x, y, width and height. Frames count from 1."""

    name: str
    detector: str
    is_static: bool
    fps: float
    size: tuple[int, int]
    frames: int
    labelled: Rows
    """Then whether it is scored, and its class."""
    detected: Rows
    """Then the score."""

    @property
    def people(self) -> Rows:
        return self.labelled[(self.labelled[:, 6] == 1) & (self.labelled[:, 7] == _PEDESTRIAN)]

    def sampled(self, fps: float | None, phase: float = 0.0) -> range:
        """Every nth frame, as near to `fps` as that comes. `phase`, from 0 to 1, says which is the first."""
        step = max(round(self.fps / fps), 1) if fps else 1
        return range(1 + int(phase * step), self.frames + 1, step)

    def detections(self, frame: int) -> Rows:
        """Rows of corners and a score."""
        rows = self.detected[self.detected[:, 0] == frame]
        return np.column_stack([corners(rows), rows[:, 6]])


def corners(rows: Rows) -> Rows:
    return np.concatenate([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]], axis=1)


def read_sequences(folder: Path) -> Iterator[MotSequence]:
    for path in sorted(folder.glob("*/info.json")):
        info = json.loads(path.read_text())
        labelled, detected = (np.loadtxt(path.with_name(f"{each}.txt.gz"), delimiter=",") for each in ("gt", "det"))
        if not info["classes"]:
            labelled[:, 7] = _PEDESTRIAN
        size = info["width"], info["height"]
        yield MotSequence(
            path.parent.name, info["detector"], info["static"], info["fps"], size, info["frames"], labelled, detected
        )
