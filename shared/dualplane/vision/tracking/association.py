"""Decides which detection continues which track. A box is a row of centre x, centre y, width and height.

Only arithmetic that IEEE 754 rounds exactly is used (no `exp`, `log` or BLAS), so that a stream's next owner
decides the same on a different processor. Pairs are taken best first, so no assignment solver is needed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualplane.vision.tracking import kalman
from dualplane.vision.tracking.kalman import Doubles, Estimates

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

_PEOPLE = frozenset({"person", "people", "pedestrian"})
_REACH_SIGMAS = 4.0
_MIN_SIZE_AGREEMENT = 0.25
_MIN_SIZE_AGREEMENT_RELABELLED = 0.5
_RELABELLED_WEIGHT = 0.5
_MISS_WEIGHT = 1.0
_YOUTH_HITS = 2.0
# The least affinity in each stage.
_CLOSE = 0.05
_WEAK = 0.05
_LOOSE = 0.002
# An object that stood still and sets off surprises the filter, but still overlaps its last box.
_MIN_OVERLAP = 0.1
_OVERLAP_FRAMES = 3


class PredictedTracks(NamedTuple):
    """The tracks, moved on to this frame."""

    estimates: Estimates
    labels: Sequence[str]
    frames_unseen: Doubles
    hits: Integers


class FrameDetections(NamedTuple):
    """This frame's detections. The first `strong` of them reached the threshold."""

    boxes: Doubles
    labels: Sequence[str]
    strong: int


def associate(expected: PredictedTracks, found: FrameDetections) -> dict[int, int]:
    """Maps detections to tracks, by index.

    Strong detections choose first and weak ones continue what is left, as in ByteTrack. Last, strong detections
    may take a distant track, which at a low frame rate is often their own.
    """
    variance = expected.estimates[2] + kalman.detector_variance(expected.estimates[0])
    tracks, detections = _within_reach(expected.estimates[0], variance, found.boxes)
    if not len(tracks):
        return {}
    ours, theirs = expected.estimates[0].take(tracks, 0), found.boxes.take(detections, 0)
    same_label, same_kind = _compare_labels(expected.labels, found.labels, tracks, detections)
    affinity = _likelihood(ours, theirs, variance.take(tracks, 0)) * _trust(expected)[tracks]
    affinity *= _resemblance(ours, theirs, same_label, same_kind)

    is_strong = detections < found.strong
    overlaps = same_label & (expected.frames_unseen[tracks] <= _OVERLAP_FRAMES) & _overlap_enough(ours, theirs)
    plausible = np.where(is_strong, (affinity >= _LOOSE) | overlaps, affinity >= _WEAK).nonzero()[0]
    stage = np.where(is_strong, np.where(affinity >= _CLOSE, 0, 2), 1)
    order = plausible[np.lexsort((-affinity[plausible], stage[plausible]))]
    return _best_first(tracks[order].tolist(), detections[order].tolist())


def _within_reach(boxes: Doubles, variance: Doubles, found: Doubles) -> tuple[Integers, Integers]:
    """Index pairs. Only this looks at every track with every detection."""
    reach = np.maximum(_REACH_SIGMAS * np.sqrt(variance[:, :2]), boxes[:, 2:])
    low, high = boxes[:, :2] - reach, boxes[:, :2] + reach
    x, y = found[:, 0].copy(), found[:, 1].copy()
    near = (x >= low[:, :1]) & (x <= high[:, :1]) & (y >= low[:, 1:]) & (y <= high[:, 1:])
    tracks, detections = near.nonzero()
    return tracks, detections


def _likelihood(ours: Doubles, theirs: Doubles, variance: Doubles) -> Doubles:
    """A density over positions measured in the track's own size, so that a sure track beats a vague one."""
    distance = np.square(theirs - ours) / variance
    # Heavy tails (Student's t), because a real detector's boxes jump when an object turns or is half hidden.
    moved, resized = 1 + (distance[:, 0] + distance[:, 1]) / 6, 1 + (distance[:, 2] + distance[:, 3]) / 4
    spread = 2 * np.pi * np.sqrt(variance[:, 0] * variance[:, 1])
    density: Doubles = _area(ours[:, 2:]) / (spread * np.square(np.square(moved) * resized))
    return density


def _trust(expected: PredictedTracks) -> Doubles:
    """A young track may be a false alarm, and an object that is not seen may have left."""
    trust: Doubles = expected.hits / ((expected.hits + _YOUTH_HITS) * (1 + _MISS_WEIGHT * (expected.frames_unseen - 1)))
    return trust


def _compare_labels(
    ours: Sequence[str], theirs: Sequence[str], tracks: Integers, detections: Integers
) -> tuple[Flags, Flags]:
    """For each pair, whether the labels are equal, and whether both are people or both are things."""
    # The lowest bit of a code marks a person.
    codes = {label: 2 * n + (label.lower() in _PEOPLE) for n, label in enumerate(dict.fromkeys([*ours, *theirs]))}
    our_codes = np.array([codes[label] for label in ours])[tracks]
    difference = our_codes ^ np.array([codes[label] for label in theirs])[detections]
    return difference == 0, difference & 1 == 0


def _resemblance(ours: Doubles, theirs: Doubles, same_label: Flags, same_kind: Flags) -> Doubles:
    """A track may change its label if it keeps its size and shape, but never between a person and a thing."""
    agreement = _area(np.minimum(ours[:, 2:], theirs[:, 2:]) / np.maximum(ours[:, 2:], theirs[:, 2:]))
    may_change = same_kind & (agreement >= _MIN_SIZE_AGREEMENT_RELABELLED)
    return np.where(same_label, agreement >= _MIN_SIZE_AGREEMENT, may_change * _RELABELLED_WEIGHT)


def _overlap_enough(ours: Doubles, theirs: Doubles) -> Flags:
    our_sizes, their_sizes = ours[:, 2:], theirs[:, 2:]
    sides = (our_sizes + their_sizes) / 2 - np.abs(ours[:, :2] - theirs[:, :2])
    shared = _area(np.minimum(np.maximum(sides, 0), np.minimum(our_sizes, their_sizes)))
    return shared >= _MIN_OVERLAP * (_area(our_sizes) + _area(their_sizes) - shared)


def _area(sizes: Doubles) -> Doubles:
    return sizes[:, 0] * sizes[:, 1]


def _best_first(tracks: list[int], detections: list[int]) -> dict[int, int]:
    matches: dict[int, int] = {}
    taken: set[int] = set()
    for track, detection in zip(tracks, detections, strict=True):
        if detection not in matches and track not in taken:
            matches[detection] = track
            taken.add(track)
    return matches
