"""Makes one detection for each object, of those in a whole frame and in its tiles. Pure.

A view is the whole frame or a tile. Two boxes are of one object if they agree in the area that both their views show,
which also holds where a tile's edge has cut one of them. An object takes at most one box of each view, so that people
who stand close together stay apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualplane.policy.streams.tiles import Tile
from dualplane.vision.decoders.boxes import MAX_DETECTIONS
from dualplane.vision.decoders.outlines import united
from dualplane.vision.detections import DetectionArrays

Boxes = NDArray[np.float64]
Flags = NDArray[np.bool_]

_MOST_CANDIDATES = 4 * MAX_DETECTIONS
_EDGE = 0.01
"""A box that ends within this share of a tile from its edge may go on beyond it."""
_SAME_LABEL_IOU, _OTHER_LABEL_IOU = 0.5, 0.7
_MISTAKEN_IOU = 0.35
"""Lower, since the whole frame boxes a small object roughly."""
_INSIDE = 0.6
"""A box lies inside others that cover this share of it."""
_DOUBT = 0.5
"""No box gives way to one with less than this share of its score."""
_PART_AREA, _PART_SCORE = 0.1, 0.85
"""A box inside another is a part of it if it has at least this share of its area, and at most this of its score. What
is smaller is another object, further away."""
_SPECK = 0.08
"""A box with less than this share of the whole frame's side is a few pixels to the model, and its label a guess."""
_FILLED = 0.7
"""A model that is shown one surface tends to box all of it. What really fills a tile, the whole frame shows."""


class View(NamedTuple):
    """What a model found in one area, in the pixels of the frame."""

    area: Tile
    detections: DetectionArrays


class _Object(NamedTuple):
    members: list[int]
    """Candidates. The first gives the label and, unless it `is_joined`, the outline and key points."""
    box: Boxes
    score: float
    is_joined: bool = False


def merge_views(views: Sequence[View]) -> DetectionArrays:
    """The first view is the whole frame. Returns the objects, best first."""
    candidates = _Candidates(views)
    candidates.drop_groups()
    objects = candidates.uncut_objects()
    for joined in sorted(candidates.cut_objects(objects), key=lambda each: -_area(each.box)):
        if not candidates.is_inside(joined, objects):
            objects.append(joined)
    objects = sorted(candidates.without_doubles(objects), key=lambda each: -each.score)[:MAX_DETECTIONS]
    return candidates.as_detections(objects)


class _Candidates:
    """The boxes of all views, best first. Each is taken by one object at most."""

    def __init__(self, views: Sequence[View]) -> None:
        places = [(v, view.detections, n) for v, view in enumerate(views) for n in range(len(view.detections))]
        places = sorted(places, key=lambda place: -place[1].scores[place[2]])[:_MOST_CANDIDATES]
        self._labels = [found.labels[n] for _, found, n in places]
        self._extras = [found.extras.get(n, {}) for _, found, n in places]
        self._kinds = np.unique(self._labels, return_inverse=True)[1]
        self._scores = np.array([found.scores[n] for _, found, n in places])
        self._boxes = np.array([found.boxes[n] for _, found, n in places]).reshape(-1, 4)
        self._views = np.array([v for v, _, _ in places], np.intp)
        self._areas = np.array([view.area for view in views], np.float64)
        self._is_cut = _reaches_edge(self._boxes, self._areas[self._views], self._areas[0])
        sides = (self._boxes[:, 2:] - self._boxes[:, :2]).max(axis=1)
        self._is_speck = (self._views == 0) & (sides < _SPECK * self._areas[0].max())
        self._is_free = (self._views == 0) | (_area(self._boxes) < _FILLED * _area(self._areas[self._views]))

    def drop_groups(self) -> None:
        """The whole frame's boxes in which one tile is surer of several objects. Each would swallow one at a seam."""
        areas, is_whole = _area(self._boxes), (self._views > 0) & self._is_free & ~self._is_cut
        for n in np.flatnonzero(self._views == 0):
            is_surer = is_whole & (self._kinds == self._kinds[n]) & (_PART_SCORE * self._scores >= self._scores[n])
            is_within = _area(_clipped(self._boxes, self._boxes[n])) > _INSIDE * areas
            is_part = (areas >= _PART_AREA * areas[n]) & (areas < _SAME_LABEL_IOU * areas[n])
            self._is_free[n] = np.bincount(self._views[is_surer & is_within & is_part], minlength=1).max() < 2

    def uncut_objects(self) -> list[_Object]:
        """Those that some view shows whole. That view gives the box, and the surest view the score."""
        objects = []
        for n in np.flatnonzero(~self._is_cut).tolist():
            if self._is_free[n]:
                members = [n, *self._take_matches(n, [n])]
                objects.append(_Object(members, self._boxes[n], float(self._scores[members].max())))
        return objects

    def cut_objects(self, uncut: list[_Object]) -> list[_Object]:
        """Those that are too large for the overlap and too small for the whole frame, joined from their pieces."""
        objects = []
        for n in np.flatnonzero(self._is_free).tolist():
            if self._is_free[n] and self.is_inside(_Object([n], self._boxes[n], self._scores[n]), uncut):
                self._is_free[n] = False
        for n in np.flatnonzero(self._is_free).tolist():
            if self._is_free[n]:
                members = [n]
                for member in members:  # It grows from tile to tile.
                    members += self._take_matches(member, members)
                box = np.concatenate([self._boxes[members, :2].min(0), self._boxes[members, 2:].max(0)])
                if _reaches_edge(box, self._areas[1:], self._areas[0]).all():  # Or a tile showed it whole, in vain.
                    objects.append(_Object(members, box, float(self._scores[n]), len(members) > 1))
        return objects

    def is_inside(self, piece: _Object, objects: list[_Object]) -> bool:
        kind, least = self._kinds[piece.members[0]], _DOUBT * piece.score
        boxes = [each.box for each in objects if each.score >= least and self._kinds[each.members[0]] == kind]
        return bool(boxes and _area(_clipped(np.array(boxes), piece.box)).max() > _INSIDE * _area(piece.box))

    def without_doubles(self, objects: list[_Object]) -> list[_Object]:
        """The whole frame may show a group as one object, or a small one as something else. A tile may add an arm."""
        boxes, scores = np.array([each.box for each in objects]), np.array([each.score for each in objects])
        kinds = self._kinds[[each.members[0] for each in objects]]
        in_frame = np.array([0 in self._views[each.members] for each in objects])
        areas, is_kept = _area(boxes.reshape(-1, 4)), np.ones(len(objects), np.bool_)
        for n in np.flatnonzero(in_frame):
            shared = _area(_clipped(boxes, boxes[n])) * (~in_frame & (scores >= scores[n]))
            is_group = shared[kinds == kinds[n]].sum() > _INSIDE * areas[n]
            first, *others = objects[n].members
            if self._is_speck[first]:
                shared = _area(_clipped(boxes, boxes[n])) * (~in_frame & (scores >= _DOUBT * scores[n]))
            is_mistaken = not others and (shared > _MISTAKEN_IOU * (areas + areas[n] - shared)).any()
            is_kept[n] = not (is_group or is_mistaken)
        for n in np.flatnonzero(np.logical_not(in_frame)):
            surer = is_kept & (kinds == kinds[n]) & (_PART_SCORE * scores >= scores[n])
            around = boxes[surer & (_PART_AREA * areas <= areas[n])]
            is_kept[n] = not (_area(_clipped(around, boxes[n])) > _INSIDE * areas[n]).any()
        return [each for each, kept in zip(objects, is_kept, strict=True) if kept]

    def as_detections(self, objects: list[_Object]) -> DetectionArrays:
        firsts = [each.members[0] for each in objects]
        extras = {
            position: fields
            for position, (each, n) in enumerate(zip(objects, firsts, strict=True))
            if (fields := _of_pieces([self._extras[m] for m in each.members]) if each.is_joined else self._extras[n])
        }
        boxes = np.array([each.box for each in objects]).reshape(-1, 4)
        return DetectionArrays([self._labels[n] for n in firsts], [each.score for each in objects], boxes, extras)

    def _take_matches(self, n: int, members: list[int]) -> list[int]:
        """The best match of each view that has no member yet. A weaker piece with another label is only dropped."""
        self._is_free[n] = False
        (near,) = (self._is_free & (_area(_clipped(self._boxes, self._boxes[n])) > 0)).nonzero()
        if not len(near):
            return []
        ours = _clipped(self._boxes[n], self._areas[self._views[near]])
        theirs = _clipped(self._boxes[near], self._areas[self._views[n]])
        shared = _area(_clipped(ours, theirs))
        ious = shared / np.maximum(_area(ours) + _area(theirs) - shared, 1e-9)
        matches, views = [], set(self._views[members].tolist())
        for iou, other in sorted(zip(ious.tolist(), near.tolist(), strict=True), reverse=True):
            if self._kinds[other] != self._kinds[n]:
                is_piece = self._is_cut[other] and self._views[other] != self._views[n] and other > n
                self._is_free[other] = not (is_piece and not self._is_speck[n] and iou > _OTHER_LABEL_IOU)
            elif iou > _SAME_LABEL_IOU and self._views[other] not in views:
                self._is_free[other] = False
                matches.append(other)
                views.add(self._views[other])
        return matches


def _of_pieces(pieces: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A joined object's other fields: the outline round all pieces, and the surest of each key point."""
    fields = dict(pieces[0])
    if outlines := [np.array(each["outline"], np.float32) for each in pieces if each.get("outline")]:
        fields["outline"] = tuple((round(x, 1), round(y, 1)) for x, y in united(outlines).tolist())
    if poses := [each["keypoints"] for each in pieces if each.get("keypoints")]:
        fields["keypoints"] = tuple(max(points, key=lambda point: point[2]) for points in zip(*poses, strict=True))
    return fields


def _reaches_edge(boxes: Boxes, areas: Boxes, frame: Boxes) -> Flags:
    """The frame's own edges do not count, since no view shows more."""
    margins = _EDGE * np.tile(areas[:, 2:] - areas[:, :2], 2)
    return np.asarray((((boxes - areas) * (1, 1, -1, -1) < margins) & (areas != frame)).any(axis=1))


def _clipped(boxes: Boxes, to: Boxes) -> Boxes:
    return np.concatenate([np.maximum(boxes[..., :2], to[..., :2]), np.minimum(boxes[..., 2:], to[..., 2:])], -1)


def _area(boxes: Boxes) -> Boxes:
    return np.asarray(np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(axis=-1))
