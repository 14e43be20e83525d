import numpy as np
import pytest

from dualplane.schemas.site.spec import StreamSpec
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.filters import Filter

BOXES = {
    "person": (0.1, 0.2, 0.2, 0.7),  # 5% of the picture. It stands in the lower half, with its centre above.
    "dog": (0.5, 0.9, 0.6, 1.0),  # 1%, and cut off by the frame.
    "car": (0.5, 0.0, 1.0, 0.4),  # 20%
}
LOWER_HALF = {"points": [[0, 0.5], [1, 0.5], [1, 1], [0, 1]]}


@pytest.mark.parametrize("size", [(3840, 2160), (416, 234)])
@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({"masks": {"a": LOWER_HALF}}, "car"),
        ({"masks": {"a": LOWER_HALF | {"only": "detections"}}}, "car"),
        ({"masks": {"a": LOWER_HALF | {"only": "motion"}}}, "person dog car"),
        ({"masks": {"a": LOWER_HALF | {"anchor": "centre"}}}, "person car"),
        ({"masks": {"a": LOWER_HALF | {"labels": ["person", "car"]}}}, "dog car"),
        ({"masks": {"a": LOWER_HALF, "b": {"points": [[0.5, 0], [1, 0], [1, 1]]}}}, ""),
        ({"min_area": "5%"}, "person car"),
        ({"max_area": 0.05}, "person dog"),
        ({"min_area": {"person": "6%"}}, "dog car"),
        ({"min_area": {"*": "6%", "dog": "0.5%"}, "max_area": {"car": "10%"}}, "dog"),
    ],
)
def test_what_is_left_does_not_depend_on_the_resolution(settings, left, size):
    found = DetectionArrays(list(BOXES), [0.9] * 3, np.array(list(BOXES.values())) * (size * 2))
    assert found.select(Filter(StreamSpec(model="m", **settings), *size).shown(found, range(3))).labels == left.split()
