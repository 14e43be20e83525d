"""Turns a frame's detections into one candidate for each object, though a model may box it under several labels."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dualplane.schemas.wire.checkpoint import IDS_PER_FRAME, MAX_LABEL_LENGTH, MAX_TRACKS
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.tracking.boxes import Doubles, Flags, centred, corners_of, overlaps

WEAK_SCORE = 0.1
"""Detections from here up to the threshold help to follow an object, and are not reported."""

_PEOPLE = frozenset({"person", "people", "pedestrian"})
_PERSON, _THING = 1, 2
# Intersection over union, from which two boxes show one object.
_SAME_THING = 0.6
_SAME_BOX = 0.9
"""For a person and a thing, as with a rider, and for one label, whose boxes the model has already thinned out."""


class Candidate(NamedTuple):
    """An object in one frame."""

    position: int
    """Of its best detection."""
    label: str
    score: float
    votes: dict[str, float]
    """By label, the score of each of its detections that reached the threshold."""
    kinds: int
    """`kind_of` each of its labels, as bits."""
    covered: float
    """The most that it shares with a better candidate of its kind, of which it may be only a part."""
    duplicates: tuple[int, ...] = ()
    """The positions of its other detections that reached the threshold."""


class Candidates(NamedTuple):
    """A frame's candidates. Those that reached the threshold come first, in the order of their detections."""

    each: list[Candidate]
    boxes: Doubles
    is_strong: Flags
    surplus: list[int]
    """The positions of the detections that are too many to follow."""


def kind_of(label: str) -> int:
    return _PERSON if label.lower() in _PEOPLE else _THING


def candidates_of(found: DetectionArrays, threshold: float, by_label: Mapping[str, float]) -> Candidates:
    reaching = found.reaching(threshold, by_label)
    strong, weak = reaching[:IDS_PER_FRAME], sorted(set(found.reaching(WEAK_SCORE)).difference(reaching))[:MAX_TRACKS]
    ranked = [n for group in (strong, weak) for n in sorted(group, key=found.scores.__getitem__, reverse=True)]
    labels, scores = [found.labels[n][:MAX_LABEL_LENGTH] for n in ranked], [found.scores[n] for n in ranked]
    boxes, kinds = centred(found.boxes.take(ranked, 0)), list(map(kind_of, labels))
    best, covered = _duplicates(boxes, labels, kinds)
    merged: dict[int, Candidate] = {}
    for rank, first in enumerate(best):
        if first == rank:
            merged[rank] = Candidate(ranked[rank], labels[rank], scores[rank], {}, kinds[rank], covered[rank])
        if rank < len(strong):
            merged[first].votes.setdefault(labels[rank], scores[rank])
            if first != rank:
                was = merged[first]
                merged[first] = was._replace(kinds=was.kinds | kinds[rank], duplicates=(*was.duplicates, ranked[rank]))
    order = sorted(merged, key=lambda rank: (rank >= len(strong), ranked[rank]))
    is_strong = np.array(order, np.int64) < len(strong)
    return Candidates([merged[rank] for rank in order], boxes.take(order, 0), is_strong, reaching[IDS_PER_FRAME:])


def _duplicates(boxes: Doubles, labels: list[str], kinds: list[int]) -> tuple[list[int], list[float]]:
    """For boxes from the best down: the first that shows the same object as each, and how far each is `covered`."""
    best, covered = list(range(len(labels))), [0.0] * len(labels)
    if len(labels) < 2:
        return best, covered
    left, top, right, bottom = corners_of(boxes).T
    reaches = (left[:, None] < right) & (top[:, None] < bottom)
    worse, better = np.tril(reaches & reaches.T, -1).nonzero()
    of_union, of_smaller = overlaps(boxes.take(worse, 0), boxes.take(better, 0))
    for n, other, overlap, share in zip(
        *(each.tolist() for each in (worse, better, of_union, of_smaller)), strict=True
    ):
        is_same_kind = kinds[n] == kinds[other]
        if best[n] == n and overlap >= (_SAME_THING if is_same_kind and labels[n] != labels[other] else _SAME_BOX):
            best[n] = best[other]
        elif is_same_kind and share > covered[n]:
            covered[n] = share
    return best, covered
