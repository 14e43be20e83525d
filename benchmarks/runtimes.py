"""Measures what OpenVINO gains in speed and loses in accuracy, in float32 and in bfloat16.

    DUALPLANE_BENCH_DATA=FOLDER python -m benchmarks.runtimes [--json] [--models NAME...]

Each takes turns with ONNX Runtime on one core, frame by frame, on the COCO photographs.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.accuracy import count_matches, read_instances
from benchmarks.data import data_folder
from benchmarks.int8 import YOLOX, quietly, views
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.inference.quantize.report import agreement, compare
from dualplane.inference.runtimes.openvino_library import has_bfloat16
from dualplane.inference.sources import fetch_model
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.site.models import ModelOptions

MODELS = {
    "yolox": (YOLOX, ModelOptions(labels="coco")),
    "ultraface": ("models/ultraface/version-RFB-640.onnx", ModelOptions(threshold=0.7)),
    "resnet": ("resnet-18", ModelOptions()),
    "detr": ("detr-resnet-50", ModelOptions(threshold=0.9)),
}
_FIND_COCO_OBJECTS = ("yolox", "detr")
_TOO_SLOW_FOR_VIEWS = "detr"


def measure(data: Path, name: str) -> dict[str, object]:
    (source, options), cpu = MODELS[name], choose_device("cpu")
    labelled = read_instances(data / "coco" / "instances.json")
    photos = [(data / "coco" / "images" / photo).read_bytes() for photo in labelled]
    frames = photos + ([] if name == _TOO_SLOW_FOR_VIEWS else [view for each in photos for view in views(each)[1:]])
    path, figures = fetch_model(source, data), {}
    reference = Model(path, options.on("onnxruntime"), cpu)
    for precision in ("float32", "bfloat16") if has_bfloat16() else ("float32",):
        tried = options.on("openvino").model_copy(update={"bf16": precision == "bfloat16"})
        found = compare(reference, Model(path, tried, cpu), frames, quietly)
        figures[precision] = {
            "onnxruntime_ms": round(found.original_ms, 1),
            "openvino_ms": round(found.other_ms, 1),
            "speed_up": round(found.speed_up, 2),
            "agreement": round(agreement(found.pairs)[0], 3),
        }
        if name in _FIND_COCO_OBJECTS:
            for arm, answers in zip(("onnxruntime", "openvino"), zip(*found.pairs, strict=True), strict=True):
                boxes = [answer.detections for answer in answers[: len(photos)]]
                figures[precision][f"{arm}_detections"] = sum(map(len, boxes))
                figures[precision][f"{arm}_matches"] = sum(map(count_matches, boxes, labelled.values()))
    return {"frames": len(frames), **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    try:
        figures = {name: measure(data_folder(), name) for name in arguments.models}
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(figures | {"device": choose_device("cpu").name}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
