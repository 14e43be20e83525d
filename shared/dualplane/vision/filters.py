"""Says what a stream's masks hide, and what is outside its limits on size. Pure."""

from collections.abc import Sequence

import cv2
import numpy as np

from dualplane.schemas.site.spec import OTHER_LABELS, StreamSpec, for_label, labels_of
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.events.geometry import anchor, counts_for


class Filter:
    """`width` and `height` are those of the image that the boxes refer to, however far it was shrunk."""

    def __init__(self, spec: StreamSpec, width: int, height: int) -> None:
        self._spec, self._size = spec, (width, height) * 2
        self._masks = [(mask, np.array(mask.points, np.float32)) for mask in spec.detection_masks.values()]
        self._named = {*labels_of(spec.min_area), *labels_of(spec.max_area)}
        self.goes_by_label = bool(self._named) or any(mask.labels for mask, _ in self._masks)

    def hides(self, label: str, corners: Sequence[float]) -> bool:
        """A mask's edge belongs to it, so one that reaches the frame's edge hides a box that the frame cuts off."""
        x1, y1, x2, y2 = (min(max(edge / side, 0.0), 1.0) for edge, side in zip(corners, self._size, strict=True))
        area = round((x2 - x1) * (y2 - y1), 12)  # So that a box just at a limit is within it.
        if not for_label(self._spec.min_area, label, 0.0) <= area <= for_label(self._spec.max_area, label, 1.0):
            return True
        return any(
            counts_for(mask, label) and cv2.pointPolygonTest(outline, anchor((x1, y1, x2, y2), mask), False) >= 0
            for mask, outline in self._masks
        )

    def shown(self, found: DetectionArrays, positions: Sequence[int]) -> list[int]:
        """Those of the positions that it does not hide, going by each detection's own label."""
        boxes = found.boxes.tolist()
        return [n for n in positions if not self.hides(found.labels[n], boxes[n])]

    def shown_by_some_label(self, found: DetectionArrays) -> list[int]:
        """What a tracker must be given, since only it can tell an object's label."""
        labels = [OTHER_LABELS, *self._named]
        return [n for n, box in enumerate(found.boxes.tolist()) if not all(self.hides(each, box) for each in labels)]
