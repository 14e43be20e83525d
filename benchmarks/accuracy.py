"""Counts how many of YOLOX-Nano's detections on labelled COCO photographs are right.

    DUALPLANE_BENCH_DATA=FOLDER python -m benchmarks.accuracy [--json]

docs/results/models.md describes the method.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.data import data_folder
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.inference.sources import fetch_model, with_published_options
from dualplane.media.errors import BadFrame
from dualplane.schemas.errors import DualplaneError, validated
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.wire.results import Detection
from dualplane.vision.decoders.boxes import overlaps

MIN_OVERLAP = 0.5

Labelled = tuple[str, tuple[float, float, float, float]]


def count_matches(detections: Sequence[Detection], labelled: Sequence[Labelled]) -> int:
    """From the best score down, each detection claims the free box of its class that it overlaps most."""
    free = list(labelled)
    for detection in sorted(detections, key=lambda each: -each.score):
        if rivals := [each for each in free if each[0] == detection.label]:
            shares = overlaps(np.array(detection.box), np.array([box for _, box in rivals]))
            if shares.max() >= MIN_OVERLAP:
                free.remove(rivals[shares.argmax()])
    return len(labelled) - len(free)


def read_instances(path: Path) -> dict[str, list[Labelled]]:
    """Each image's labelled objects, by file name. Crowds are left out, as in COCO's own evaluation."""
    instances = json.loads(path.read_bytes())
    names = {category["id"]: category["name"] for category in instances["categories"]}
    by_id: dict[int, list[Labelled]] = {image["id"]: [] for image in instances["images"]}
    for annotation in instances["annotations"]:
        if not annotation.get("iscrowd"):
            x, y, width, height = annotation["bbox"]
            by_id[annotation["image_id"]].append((names[annotation["category_id"]], (x, y, x + width, y + height)))
    return {image["file_name"]: by_id[image["id"]] for image in instances["images"]}


def measure(data: Path, source: str, threshold: float | None) -> dict[str, object]:
    device = choose_device("cpu")
    spec = with_published_options(validated(ModelSpec, source=source, labels="coco", threshold=threshold), data)
    model = Model(fetch_model(source, data), spec, device)
    model.warm_up()
    images = read_instances(data / "coco" / "instances.json")
    detections = matches = 0
    times_s = []
    for name, labelled in images.items():
        batch = model.predict([(data / "coco" / "images" / name).read_bytes()])
        if isinstance(prediction := batch.items[0], BadFrame):
            raise BadFrame(f"{name}: {prediction}")
        detections += len(prediction.detections)
        matches += count_matches(prediction.detections, labelled)
        times_s.append(batch.decode_s + batch.infer_s)
    return {
        "images": len(images),
        "labelled": sum(map(len, images.values())),
        "detections": detections,
        "matches": matches,
        "frame_ms": round(float(np.median(times_s)) * 1000, 1),
        "device": device.name,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--model", default="models/yolox_nano/yolox_nano.onnx", help="another COCO detector")
    parser.add_argument("--threshold", type=float, help="by default, the model's")
    arguments = parser.parse_args()
    try:
        figures = measure(data_folder(), arguments.model, arguments.threshold)
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(figures) if arguments.json else "\n".join(f"{k}: {v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
