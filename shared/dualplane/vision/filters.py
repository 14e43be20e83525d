"""Takes out the detections that a stream's masks hide, and those outside its limits on size. Pure."""

import cv2
import numpy as np

from dualplane.schemas.site.spec import MaskSpec, StreamSpec, for_label
from dualplane.schemas.wire.checkpoint import Box
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.events.geometry import anchor, counts_for


def filtered(found: DetectionArrays, spec: StreamSpec, width: int, height: int) -> DetectionArrays:
    """`width` and `height` are those of the image that the boxes refer to, however far it was shrunk."""
    masks = [(mask, np.array(mask.points, np.float32)) for mask in spec.detection_masks.values()]
    boxes = (found.boxes / (width, height, width, height)).clip(0, 1).tolist()
    kept = [
        n
        for n, (label, box) in enumerate(zip(found.labels, boxes, strict=True))
        if _has_allowed_area(label, box, spec) and not any(_is_hidden(label, box, *each) for each in masks)
    ]
    return found.select(kept)


def _has_allowed_area(label: str, box: Box, spec: StreamSpec) -> bool:
    area = round((box[2] - box[0]) * (box[3] - box[1]), 12)  # So that a box just at a limit is within it.
    return for_label(spec.min_area, label, 0.0) <= area <= for_label(spec.max_area, label, 1.0)


def _is_hidden(label: str, box: Box, mask: MaskSpec, corners: np.ndarray) -> bool:
    """A mask's edge belongs to it, so one that reaches the frame's edge hides a box that the frame cuts off."""
    return counts_for(mask, label) and cv2.pointPolygonTest(corners, anchor(box, mask), measureDist=False) >= 0
