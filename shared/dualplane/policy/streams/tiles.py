"""Where a frame's tiles lie, and how many a stream is expected to have."""

import functools
import math

from dualplane.schemas.records.cluster import ModelInput
from dualplane.schemas.site.spec import StreamSpec, TileSettings

Tile = tuple[int, int, int, int]
"""x1, y1, x2, y2 in pixels of the frame."""

_ROUNDING = 1e-6


@functools.lru_cache(256)  # A camera sends one size, frame after frame.
def tiles_of(frame: tuple[int, int], model: tuple[int, int], settings: TileSettings) -> tuple[Tile, ...]:
    """The smallest tiles of the model's shape that the settings allow, row by row. None if one would cover all."""
    most, overlap = settings.max_tiles, settings.overlap

    def scale_for(counts: tuple[int, int]) -> float:
        return max(frame[axis] / model[axis] / (count - (count - 1) * overlap) for axis, count in enumerate(counts))

    least = settings.size / max(model) if settings.size else 1.0
    scale = max(least, min(scale_for((columns, most // columns)) for columns in range(1, most + 1)))
    across, down = (_spans(frame[axis], math.ceil(model[axis] * scale - _ROUNDING), overlap) for axis in (0, 1))
    tiles = tuple((left, top, right, bottom) for top, bottom in down for left, right in across)
    return tiles if len(tiles) > 1 else ()


def _spans(length: int, side: int, overlap: float) -> list[tuple[int, int]]:
    """Evenly spread, from edge to edge."""
    if side >= length:
        return [(0, length)]
    steps = math.ceil((length - side) / (side * (1 - overlap)) - _ROUNDING)
    starts = (round(step * (length - side) / steps) for step in range(steps + 1))
    return [(start, start + side) for start in starts]


def least_fps(spec: StreamSpec) -> float:
    """What must fit after a trial. Nobody asked for a default rate, and the cost of moving tiles comes and goes."""
    fps = spec.declared_fps or 0.0
    return min(fps, spec.min_fps) if spec.fps is None or spec.has_moving_tiles else fps


def expected_tiles(spec: StreamSpec, model: ModelInput | None, source: tuple[int, int] | None) -> int:
    """How many a frame has, from the `source`'s own size. While that is not known, the most that it may have."""
    if (settings := spec.tile_settings) is None:
        return 0
    most_px = spec.max_side if spec.source else None  # A producer's frames are not shrunk.
    if model is None or not (size := source or (most_px and (most_px, most_px))):
        return settings.max_tiles
    scale = min((most_px or math.inf) / max(size), 1.0)
    return len(tiles_of((round(size[0] * scale), round(size[1] * scale)), (model.width, model.height), settings))
