"""The footage that delivery is measured on: six people, one after another, walk up to a table and leave."""

from dualplane.schemas.site.models import ModelSpec

VIDEO = "video/one-by-one-person-detection.mp4"
DETECTOR = ModelSpec(source="models/yolox_nano/yolox_nano.onnx", decoder="yolox", labels="coco")
ZONES = {
    "table": {
        "points": [[0.25, 0], [0.75, 0], [0.75, 1], [0.25, 1]],
        "labels": ["person"],
        "anchor": "centre",
        "dwell": 5,
    }
}
LINES = {"door": {"points": [[0.7, 0], [0.7, 1]], "labels": ["person"], "anchor": "centre"}}
