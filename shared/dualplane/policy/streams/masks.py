"""Finds masks that leave a stream, a zone or a line nothing to see.

An area is a set of cells on a grid over the picture, held as the bits of an integer. So the gateway needs no OpenCV.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dualplane.schemas.errors import InvalidInput, KeyPath
from dualplane.schemas.site.cameras import Polygon
from dualplane.schemas.site.spec import OTHER_LABELS, LineSpec, MaskSpec, StreamSpec

_CELLS = 128
"""Along each side of the picture."""
_PICTURE = (1 << _CELLS**2) - 1
_BESIDE_LINE = 1.5 / _CELLS


def check_masks(spec: StreamSpec, known_labels: Sequence[str] | None, path: KeyPath) -> None:
    """`known_labels` are all that the model finds, and `path` is the stream's."""
    if not spec.masks:
        return
    motion_masks = {name: mask for name, mask in spec.masks.items() if mask.hides_motion}
    if names := _hiding(_PICTURE, spec.detection_masks, known_labels or ()) or _hiding(_PICTURE, motion_masks, ()):
        raise InvalidInput(f"{_hide(names)} the whole picture; leave a part free", (*path, "masks", names[0]))
    for name, zone in spec.zones.items():
        area = _area(zone.points) or _cell(*zone.points[0])
        if names := _hiding(area, spec.detection_masks, zone.labels or known_labels or ()):
            message = f"{_hide(names)} all of the zone {name}; leave a part of it free, or write `only: motion`"
            raise InvalidInput(message, (*path, "masks", names[0]))
    for name, line in spec.lines.items():
        for side in (-1, 1):
            if names := _hiding(_beside(line, side), spec.detection_masks, line.labels or known_labels or ()):
                message = f"{_hide(names)} a side of the line {name}, so nothing is seen to cross; leave room on both"
                raise InvalidInput(message, (*path, "masks", names[0]))


def _hide(names: list[str]) -> str:
    return f"the mask {names[0]} hides" if len(names) == 1 else f"the masks {', '.join(names)} together hide"


def _hiding(area: int, masks: Mapping[str, MaskSpec], labels: Sequence[str]) -> list[str]:
    """The masks that between them hide all of the area from each of the labels, if they do. No labels means any."""
    over = {name: mask for name, mask in masks.items() if _area(mask.points) & area}
    names: dict[str, None] = {}
    for label in labels or [OTHER_LABELS]:
        own = [name for name, mask in over.items() if not mask.labels or label in mask.labels]
        if not own or area & ~_union(_area(over[name].points) for name in own):
            return []
        names |= dict.fromkeys(own)
    return list(names)


@functools.lru_cache(maxsize=1024)
def _area(corners: Polygon) -> int:
    """The cells whose centres are inside."""
    crossings = defaultdict[int, list[int]](list)
    for (x1, y1), (x2, y2) in zip(corners, (*corners[1:], corners[0]), strict=True):
        for row in range(_cells_before(min(y1, y2)), _cells_before(max(y1, y2))):
            crossings[row].append(_cells_before(x1 + ((row + 0.5) / _CELLS - y1) * (x2 - x1) / (y2 - y1)))
    # Each edge turns the cells to its left from outside to inside, or back.
    rows = {row: functools.reduce(operator.xor, ((1 << x) - 1 for x in each)) for row, each in crossings.items()}
    return _union(cells << row * _CELLS for row, cells in rows.items())


def _beside(line: LineSpec, side: int) -> int:
    """The cells along one side of it, short of its ends."""
    (x1, y1), (x2, y2) = line.points
    dx, dy, away = x2 - x1, y2 - y1, side * _BESIDE_LINE / math.dist(*line.points)
    steps = (step / _CELLS for step in range(2, _CELLS - 1))
    return _union(_cell(x1 + along * dx - away * dy, y1 + along * dy + away * dx) for along in steps)


def _cells_before(place: float) -> int:
    """How many have their centres before it."""
    return math.ceil(place * _CELLS - 0.5)


def _cell(x: float, y: float) -> int:
    column, row = (min(max(int(each * _CELLS), 0), _CELLS - 1) for each in (x, y))
    return 1 << row * _CELLS + column


def _union(areas: Iterable[int]) -> int:
    return functools.reduce(operator.or_, areas, 0)
