"""How much faster one model is than another, and how far their answers agree."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dualplane.inference.files.hub import Progress
from dualplane.inference.model import Model, Prediction
from dualplane.media.errors import BadFrame
from dualplane.schemas.wire.results import Detection
from dualplane.vision.decoders.boxes import overlaps

_MIN_OVERLAP = 0.5
_MIN_TIMED_FRAMES = 20

Pairs = Sequence[tuple[Prediction, Prediction]]


@dataclass(frozen=True)
class Comparison:
    original_ms: float
    int8_ms: float
    """Median processor time for one frame, decoding included."""
    speed_up: float
    """The median of each frame's own ratio, which a machine's drift does not bend."""
    pairs: Pairs
    """The original's answer and the other's, for each frame."""


def compare(original: Model, int8: Model, frames: Sequence[bytes], progress: Progress) -> Comparison:
    """Both models must run on one thread of the CPU. They take turns, frame by frame."""
    original.warm_up()
    int8.warm_up()
    turns = max(len(frames), _MIN_TIMED_FRAMES)
    pairs, times_ms = [], []
    for turn in range(turns):
        frame = frames[turn % len(frames)]
        (ours, our_ms), (theirs, their_ms) = _timed(original, frame), _timed(int8, frame)
        pairs.append((ours, theirs))
        times_ms.append((our_ms, their_ms))
        progress("comparing", turn + 1, turns)
    original_ms, int8_ms = (statistics.median(column) for column in zip(*times_ms, strict=True))
    speed_up = statistics.median(before / after for before, after in times_ms)
    return Comparison(original_ms, int8_ms, speed_up, pairs[: len(frames)])


def agreement(pairs: Pairs) -> tuple[float | None, str]:
    """From 0 to 1, and what it measures. None if neither model found anything."""
    first = pairs[0][0]
    if first.classes:
        return statistics.fmean(a.classes[0].label == b.classes[0].label for a, b in pairs), "the same best class"
    if first.embedding is not None or first.tensors:
        return statistics.fmean(_cosine(_values(a), _values(b)) for a, b in pairs), "cosine similarity"
    found = sum(len(each.detections) for pair in pairs for each in pair)
    shared = sum(_count_shared(a.detections, b.detections) for a, b in pairs)
    return 2 * shared / found if found else None, "detections that both make"


def _timed(model: Model, frame: bytes) -> tuple[Prediction, float]:
    started_s = time.thread_time()
    [answer] = model.predict([frame]).items
    if isinstance(answer, BadFrame):
        raise answer
    return answer, (time.thread_time() - started_s) * 1e3


def _count_shared(ours: Sequence[Detection], theirs: Sequence[Detection]) -> int:
    """Each of ours claims the free box of its class that it overlaps most."""
    free = list(theirs)
    for detection in ours:
        if rivals := [each for each in free if each.label == detection.label]:
            shares = overlaps(np.array(detection.box), np.array([each.box for each in rivals]))
            if shares.max() >= _MIN_OVERLAP:
                free.remove(rivals[shares.argmax()])
    return len(theirs) - len(free)


def _values(prediction: Prediction) -> list[float]:
    return prediction.embedding or [value for tensor in prediction.tensors.values() for value in tensor.values]


def _cosine(ours: list[float], theirs: list[float]) -> float:
    lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
    if len(ours) != len(theirs) or lengths == 0:
        return float(ours == theirs)
    return max(0.0, float(np.dot(ours, theirs) / lengths))
