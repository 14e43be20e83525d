"""Points, lines and polygons in coordinates from 0 to 1, with y pointing down. Pure.

OpenCV's test for a point in a polygon rounds to float32, and the gateway would have to import it.
"""

import math
from collections.abc import Sequence

from dualplane.schemas.site.spec import Point, RegionSpec
from dualplane.schemas.wire.checkpoint import Box

_MARGIN, _MARGIN_BY_SIZE, _MAX_MARGIN = 0.016, 0.03, 0.05
_JUST_INSIDE = 1e-6


def counts_for(region: RegionSpec, label: str) -> bool:
    return not region.labels or label in region.labels


def anchor(box: Box, region: RegionSpec) -> Point:
    x1, y1, x2, y2 = box
    return (x1 + x2) / 2, y2 if region.anchor == "bottom" else (y1 + y2) / 2


def anchor_in_frame(box: Box, region: RegionSpec) -> Point:
    """Just inside, so that an object that the frame cuts off is in an area that reaches the frame's border."""
    x, y = anchor(box, region)
    return min(max(x, _JUST_INSIDE), 1 - _JUST_INSIDE), min(max(y, _JUST_INSIDE), 1 - _JUST_INSIDE)


def margin(box: Box, direction: Point) -> float:
    """How far past a boundary an object has surely crossed it. A large box jitters by more than a small one."""
    extent = abs(direction[0]) * (box[2] - box[0]) + abs(direction[1]) * (box[3] - box[1])
    return min(_MARGIN + _MARGIN_BY_SIZE * extent, _MAX_MARGIN)


def border_ahead(point: Point, direction: Point) -> tuple[float, int]:
    """How far it is to the frame's border that way, and the axis that ends there. `direction` has the length 1."""
    return min((((step > 0) - point[axis]) / step, axis) for axis, step in enumerate(direction) if step)


def heading(start: Point, end: Point) -> Point:
    length = math.dist(start, end)
    return (end[0] - start[0]) / length, (end[1] - start[1]) / length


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


def way_from_edge(point: Point, corners: Sequence[Point]) -> Point:
    """From the nearest place on the polygon's outline to the point."""

    def way(start: Point, end: Point) -> Point:
        dx, dy = end[0] - start[0], end[1] - start[1]
        along = ((point[0] - start[0]) * dx + (point[1] - start[1]) * dy) / (dx * dx + dy * dy or 1.0)
        along = min(max(along, 0.0), 1.0)
        return point[0] - start[0] - along * dx, point[1] - start[1] - along * dy

    return min((way(start, end) for start, end in _edges(corners)), key=lambda each: math.hypot(*each))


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
