"""Decides which candidate continues which track."""

from collections.abc import Sequence
from typing import NamedTuple

import lap
import numpy as np

from dualplane.vision.tracking import kalman
from dualplane.vision.tracking.boxes import Doubles, Flags, Integers, area, overlaps
from dualplane.vision.tracking.candidates import Candidates, kind_of
from dualplane.vision.tracking.history import TrackHistory
from dualplane.vision.tracking.kalman import Estimates, Innovation
from dualplane.vision.tracking.occlusion import compare

_REACH_SIGMAS = 4.0
# Heavy tails (Student's t), because a real detector's boxes jump when an object turns or is half hidden.
_SHIFT_TAIL, _GROWTH_TAIL = 5.7, 3.1
_ODD_SIZE_SURPRISE = 15.0
"""The most that a hidden part counts against a pair, in variances."""
_MIN_SIZE_AGREEMENT = 0.25
_MIN_SIZE_AGREEMENT_RELABELLED = 0.46
_RELABELLED_WEIGHT = 0.6
_MISS_WEIGHT = 1.8
_YOUTH_HITS = 1.2
# The least affinity in each round.
_CLOSE = 0.014
_WEAK = 0.1
_LOOSE = 0.002
_TENTATIVE = 0.008
# An object that stood still and sets off surprises the filter. It can go so far, in its own size.
_STRIDE, _STRIDE_PER_S = 0.18, 2.4
_STRIDE_SIZE_AGREEMENT = 0.75
_STRIDE_UNSEEN_S = 0.3
_PART_OF = 0.4
"""What comes in over the border may first show only a head, of which so much lies in its next box."""
_SAME_PLACE = 0.6
"""The least overlap with which a lost track is found again."""
# Or it is found where it was going, give or take this share of the way.
_OFF_COURSE = 0.3
_COURSE_HITS = 3
_COURSE_SIZE_AGREEMENT = 0.7


class PredictedTracks(NamedTuple):
    """The tracks, moved on to this frame."""

    histories: Sequence[TrackHistory]
    last_boxes: Doubles
    estimates: Estimates


class Matches(NamedTuple):
    """Row by row: a track, its candidate, and how they differ."""

    tracks: Integers
    candidates: Integers
    innovation: Innovation


def associate(expected: PredictedTracks, found: Candidates, frame_size: Doubles, step_s: float) -> Matches:
    """Strong candidates choose first and weak ones continue what is left, as in ByteTrack.

    Then strong ones may take a distant or a lost track. Last come the tentative tracks, which have only been weak.
    """
    boxes = expected.estimates[0]
    variance = expected.estimates[2] + kalman.detector_variance(boxes)
    strides = np.sqrt(area(boxes[:, 2:])) * (_STRIDE + _STRIDE_PER_S * step_s)
    tracks, candidates = _within_reach(expected, variance, strides, found)
    ours, theirs, variance = boxes.take(tracks, 0), found.boxes.take(candidates, 0), variance.take(tracks, 0)
    last = expected.last_boxes.take(tracks, 0)
    seen = compare(last, ours, variance, theirs, frame_size)

    facts = [(each.hits, each.misses, each.unseen_s, each.id is None, each.is_lost) for each in expected.histories]
    hits, misses, unseen_s, is_tentative, is_lost = np.array(facts, np.float64).take(tracks, 0).T
    # A young track may be a false alarm, and an object that is not seen may have left.
    trust = hits / ((hits + _YOUTH_HITS) * (1 + _MISS_WEIGHT * misses))
    same_label, agreement = _same_label(expected, found, tracks, candidates), _size_agreement(ours, theirs, seen)
    relabelled = (agreement >= _MIN_SIZE_AGREEMENT_RELABELLED) * _RELABELLED_WEIGHT
    resemblance = np.where(same_label, agreement >= _MIN_SIZE_AGREEMENT, relabelled)
    affinity = _likelihood(ours, seen, variance) * trust * resemblance

    is_strong, is_followed = found.is_strong[candidates], is_tentative + is_lost == 0
    sets_off = (unseen_s <= _STRIDE_UNSEEN_S) & (agreement >= _STRIDE_SIZE_AGREEMENT)
    sets_off &= np.square(seen.shift).sum(axis=1) <= np.square(strides[tracks])
    of_union, of_smaller = overlaps(last, theirs)
    off_course, travelled = (np.square(each).sum(axis=1) for each in (seen.shift, ours[:, :2] - last[:, :2]))
    on_course = (hits >= _COURSE_HITS) & (agreement >= _COURSE_SIZE_AGREEMENT)
    on_course &= off_course <= travelled * _OFF_COURSE * _OFF_COURSE
    comes_in = (hits + misses == 1) & (seen.is_cut & (seen.growth > 0)).any(axis=1) & (of_smaller >= _PART_OF)
    rounds = [
        is_followed & ~is_strong & (affinity >= _WEAK),
        is_followed & is_strong & ((affinity >= _LOOSE) | sets_off | comes_in & same_label),
        (is_lost > 0) & is_strong & same_label & ((of_union >= _SAME_PLACE) | on_course),
        (is_tentative > 0) & (affinity >= _TENTATIVE),
    ]
    close = np.flatnonzero(is_followed & is_strong & (affinity >= _CLOSE))
    order = close[_likeliest_together(tracks[close], candidates[close], affinity[close] / _CLOSE)].tolist()
    best_first = np.argsort(-affinity, kind="stable")
    for is_plausible in rounds:
        order += best_first[is_plausible[best_first]].tolist()
    pairs = np.array(_first_come(order, tracks.tolist(), candidates.tolist()), np.int64)
    return Matches(tracks[pairs], candidates[pairs], Innovation._make(each.take(pairs, 0) for each in seen))


def _within_reach(
    expected: PredictedTracks, variance: Doubles, strides: Doubles, found: Candidates
) -> tuple[Integers, Integers]:
    """Index pairs. Only this looks at every track with every candidate. No person becomes a thing."""
    boxes = expected.estimates[0]
    reach = np.maximum(np.maximum(_REACH_SIGMAS * np.sqrt(variance[:, :2]), boxes[:, 2:]), strides[:, None])
    ends = boxes[:, :2], expected.last_boxes[:, :2]
    low, high = np.minimum(*ends) - reach, np.maximum(*ends) + reach
    x, y = found.boxes[:, 0].copy(), found.boxes[:, 1].copy()
    near = (x >= low[:, :1]) & (x <= high[:, :1]) & (y >= low[:, 1:]) & (y <= high[:, 1:])
    tracks, candidates = near.nonzero()
    our_kinds = np.array([kind_of(each.label) for each in expected.histories])
    same_kind = our_kinds[tracks] & np.array([each.kinds for each in found.each])[candidates] > 0
    return tracks[same_kind], candidates[same_kind]


def _same_label(expected: PredictedTracks, found: Candidates, tracks: Integers, candidates: Integers) -> Flags:
    ours, theirs = [each.label for each in expected.histories], [each.votes or (each.label,) for each in found.each]
    return np.array([ours[n] in theirs[m] for n, m in zip(tracks.tolist(), candidates.tolist(), strict=True)], bool)


def _size_agreement(ours: Doubles, theirs: Doubles, seen: Innovation) -> Doubles:
    ratios = np.minimum(ours[:, 2:], theirs[:, 2:]) / np.maximum(ours[:, 2:], theirs[:, 2:])
    return area(np.where(seen.is_cut, 1.0, ratios))


def _likelihood(ours: Doubles, seen: Innovation, variance: Doubles) -> Doubles:
    """A density over positions measured in the track's own size, so that a sure track beats a vague one."""
    growth = np.square(seen.growth) / variance[:, 2:] * ~seen.is_cut
    np.minimum(growth, _ODD_SIZE_SURPRISE, out=growth, where=seen.is_odd)
    moved = 1 + (np.square(seen.shift) / variance[:, :2]).sum(axis=1) / _SHIFT_TAIL
    resized = 1 + growth.sum(axis=1) / _GROWTH_TAIL
    spread = 2 * np.pi * np.sqrt(variance[:, 0] * variance[:, 1])
    density: Doubles = area(ours[:, 2:]) / (spread * np.square(np.square(moved) * resized))
    return density


def _likeliest_together(tracks: Integers, candidates: Integers, odds: Doubles) -> Flags:
    """Which of the pairs give the largest product of odds. In a crowd, the best pair alone may spoil two others."""
    chosen: Flags = (np.bincount(tracks)[tracks] == 1) & (np.bincount(candidates)[candidates] == 1)
    if not chosen.all():
        contested = np.flatnonzero(~chosen)
        rows, columns = (np.unique(each[contested], return_inverse=True)[1] for each in (tracks, candidates))
        # A logarithm that is straight between powers of two, in whole numbers, is the same on every processor.
        mantissa, exponent = np.frexp(odds[contested])
        costs = np.zeros((max(rows.max(), columns.max()) + 1,) * 2)
        costs[rows, columns] = -np.ceil(1024 * (exponent + 2 * mantissa - 2))
        chosen[contested] = lap.lapjv(costs, return_cost=False)[0][rows] == columns
    return chosen


def _first_come(order: list[int], tracks: list[int], candidates: list[int]) -> list[int]:
    """The pairs whose track and candidate no earlier pair has taken."""
    by_candidate: dict[int, int] = {}
    taken: set[int] = set()
    for pair in order:
        if candidates[pair] not in by_candidate and tracks[pair] not in taken:
            by_candidate[candidates[pair]] = pair
            taken.add(tracks[pair])
    return list(by_candidate.values())
