"""Decides which detection continues which track. A box is a row of centre x, centre y, width and height.

Only arithmetic that IEEE 754 rounds exactly is used (no `exp`, `log` or BLAS), so that a stream's next owner
decides the same on a different processor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualplane.vision import kalman
from dualplane.vision.kalman import Doubles, Estimates

Integers = NDArray[np.int64]

_PEOPLE = frozenset({"person", "people", "pedestrian"})
_REACH_SIGMAS = 4.0
_MIN_SIZE_AGREEMENT = 0.25
_MIN_SIZE_AGREEMENT_RELABELLED = 0.6
_RELABELLED_WEIGHT = 0.5
_MISS_WEIGHT = 0.2
_YOUTH_HITS = 2.0
# The least affinity in each stage.
_CLOSE = 0.05
_WEAK = 0.05
_LOOSE = 0.002


class Expected(NamedTuple):
    """The tracks, moved on to this frame."""

    estimates: Estimates
    labels: Sequence[str]
    frames_unseen: Doubles
    hits: Integers


class Found(NamedTuple):
    """This frame's detections. The first `strong` of them reached the threshold."""

    boxes: Doubles
    labels: Sequence[str]
    strong: int


def associate(expected: Expected, found: Found) -> dict[int, int]:
    """Maps detections to tracks, by index.

    Strong detections choose first and weak ones continue what is left, as in ByteTrack. Last, strong detections
    may take a distant track, which at a low frame rate is often their own.
    """
    variance = expected.estimates[2] + kalman.detector_variance(expected.estimates[0])
    tracks, detections = _within_reach(expected.estimates[0], variance, found.boxes)
    affinity = _affinity(expected, variance, found, tracks, detections)
    is_strong = detections < found.strong
    plausible = np.flatnonzero(affinity >= np.where(is_strong, _LOOSE, _WEAK))
    stage = np.where(is_strong, np.where(affinity >= _CLOSE, 0, 2), 1)
    order = plausible[np.lexsort((-affinity[plausible], stage[plausible]))]
    return _best_first(tracks[order].tolist(), detections[order].tolist())


def _within_reach(boxes: Doubles, variance: Doubles, found: Doubles) -> tuple[Integers, Integers]:
    """Index pairs. Only this looks at every track with every detection."""
    reach = np.maximum(_REACH_SIGMAS * np.sqrt(variance[:, :2]), boxes[:, 2:] / 2)
    low, high = boxes[:, :2] - reach, boxes[:, :2] + reach
    x, y = found[:, 0].copy(), found[:, 1].copy()
    near = (x >= low[:, :1]) & (x <= high[:, :1]) & (y >= low[:, 1:]) & (y <= high[:, 1:])
    return np.divmod(np.flatnonzero(near), len(found))


def _affinity(expected: Expected, variance: Doubles, found: Found, tracks: Integers, detections: Integers) -> Doubles:
    """How likely each pair is, as a density over positions measured in the track's own size."""
    ours, theirs = expected.estimates[0].take(tracks, 0), found.boxes.take(detections, 0)
    surprise = np.square(theirs - ours) / variance.take(tracks, 0)
    # Heavy tails (Student's t), because a real detector's boxes jump when an object turns or is half hidden.
    moved, resized = 1 + (surprise[:, 0] + surprise[:, 1]) / 6, 1 + (surprise[:, 2] + surprise[:, 3]) / 4
    likelihood = 1 / (np.square(np.square(moved)) * np.square(resized))

    areas = expected.estimates[0, :, 2] * expected.estimates[0, :, 3]
    sharpness = areas / (2 * np.pi * np.sqrt(variance[:, 0] * variance[:, 1]))
    trust = expected.hits / ((expected.hits + _YOUTH_HITS) * (1 + _MISS_WEIGHT * (expected.frames_unseen - 1)))

    ratios = np.minimum(ours[:, 2:], theirs[:, 2:]) / np.maximum(ours[:, 2:], theirs[:, 2:])
    kinship = _kinship(expected.labels, found.labels, tracks, detections, ratios[:, 0] * ratios[:, 1])
    affinity: Doubles = likelihood * (sharpness * trust)[tracks] * kinship
    return affinity


def _kinship(
    ours: Sequence[str], theirs: Sequence[str], tracks: Integers, detections: Integers, size_agreement: Doubles
) -> Doubles:
    """A track may change its label if it keeps its shape, but never between a person and a thing."""
    # The lowest bit says whether the label is a person's.
    codes = {label: 2 * n + (label.lower() in _PEOPLE) for n, label in enumerate(dict.fromkeys([*ours, *theirs]))}
    our_codes = np.array([codes[label] for label in ours])[tracks]
    difference = our_codes ^ np.array([codes[label] for label in theirs])[detections]
    may_change = (difference & 1 == 0) & (size_agreement >= _MIN_SIZE_AGREEMENT_RELABELLED)
    return np.where(difference == 0, size_agreement >= _MIN_SIZE_AGREEMENT, may_change * _RELABELLED_WEIGHT)


def _best_first(tracks: list[int], detections: list[int]) -> dict[int, int]:
    matches: dict[int, int] = {}
    taken: set[int] = set()
    for track, detection in zip(tracks, detections, strict=True):
        if detection not in matches and track not in taken:
            matches[detection] = track
            taken.add(track)
    return matches
