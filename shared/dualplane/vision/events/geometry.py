"""Points, lines and polygons in coordinates from 0 to 1, with y pointing down. Pure.

OpenCV's test for a point in a polygon rounds to float32, and the gateway would have to import it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.schemas.site.spec import Point, RegionSpec
from dualplane.schemas.wire.checkpoint import Box


class TrackedBox(NamedTuple):
    """A tracked object's box, as shares of the frame's width and height."""

    track_id: int
    label: str
    box: Box

    def anchor(self, region: RegionSpec) -> Point:
        x1, y1, x2, y2 = self.box
        # Just inside, so that a box that the frame cuts off is in a zone that reaches the frame's edge.
        return (x1 + x2) / 2, min(y2, 1 - 1e-6) if region.anchor == "bottom" else (y1 + y2) / 2

    def counts_for(self, region: RegionSpec) -> bool:
        return not region.labels or self.label in region.labels


def offset(point: Point, start: Point, end: Point) -> float:
    """The distance from the endless line, positive on the right as seen from `start` looking at `end`."""
    cross = (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])
    return cross / (math.dist(start, end) or 1.0)


def is_inside(point: Point, corners: Sequence[Point]) -> bool:
    x, y = point
    crossings = sum(
        (y1 > y) != (y2 > y) and x < x1 + (y - y1) * (x2 - x1) / (y2 - y1) for (x1, y1), (x2, y2) in _edges(corners)
    )
    return crossings % 2 == 1


def distance_to_edge(point: Point, corners: Sequence[Point]) -> float:
    def distance(start: Point, end: Point) -> float:
        dx, dy = end[0] - start[0], end[1] - start[1]
        along = ((point[0] - start[0]) * dx + (point[1] - start[1]) * dy) / (dx * dx + dy * dy or 1.0)
        along = min(max(along, 0.0), 1.0)
        return math.dist(point, (start[0] + along * dx, start[1] + along * dy))

    return min(distance(start, end) for start, end in _edges(corners))


def overlap(first: Box, second: Box) -> float:
    """Intersection over union."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (areas - width * height)


def _edges(corners: Sequence[Point]) -> "zip[tuple[Point, Point]]":
    return zip(corners, (*corners[1:], corners[0]), strict=True)
