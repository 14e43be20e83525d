"""Zones and lines, in coordinates from 0 to 1 with 0, 0 at the top left."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.units import Seconds


def _normalised(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"coordinates go from 0 to 1, not to {value:g}; divide pixels by the frame's width and height")
    return value


Coordinate = Annotated[float, AfterValidator(_normalised)]
Point = Annotated[tuple[Coordinate, ...], Field(min_length=2, max_length=2)]


class RegionSpec(Value):
    labels: tuple[str, ...] = ()
    """Only these count. By default, all do."""
    anchor: Literal["bottom", "centre"] = "bottom"
    """The point of a box that says where its object is. `bottom` is where a person or a car stands."""


class ZoneSpec(RegionSpec):
    points: Annotated[tuple[Point, ...], Field(min_length=3, max_length=64)]
    """The polygon's corners, in order."""
    dwell: Seconds | None = None
    """An object that stays so long gives one `dwell` event."""

    @model_validator(mode="after")
    def _has_area(self) -> Self:
        (x0, y0), *others = self.points
        if all((ax - x0) * (by - y0) == (ay - y0) * (bx - x0) for ax, ay in others for bx, by in others):
            raise ValueError("the points lie on one line; give a polygon's corners")
        return self


class LineSpec(RegionSpec):
    points: Annotated[tuple[Point, ...], Field(min_length=2, max_length=2)]
    """Its two ends. A crossing's direction is as seen from the first, looking at the second."""

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if self.points[0] == self.points[1]:
            raise ValueError("the two ends are the same point; move one")
        return self
