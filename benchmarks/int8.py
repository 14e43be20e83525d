"""Measures what int8 gains in speed and loses in accuracy, for ResNet-18 and YOLOX-Nano.

    DUALPLANE_BENCH_DATA=FOLDER python -m benchmarks.int8 [--json]

Both are calibrated on videos, and scored on the COCO photographs.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.accuracy import count_matches, read_instances
from benchmarks.data import data_folder
from dualplane.inference.devices import choose_device
from dualplane.inference.model import Model
from dualplane.inference.quantize.conversion import quantize
from dualplane.inference.quantize.report import Comparison, agreement, compare
from dualplane.inference.sources import fetch_model
from dualplane.media.files.reader import demo_clip, read_frames
from dualplane.media.images.codec import decode_image, encode_jpeg
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.site.models import ModelOptions

VIDEOS = ("video/car-detection.mp4", "video/one-by-one-person-detection.mp4")
YOLOX = "models/yolox_nano/yolox_nano.onnx"


def quietly(what: str, done: int, total: int | None) -> None:
    pass


def frames_of(video: Path, fps: float) -> list[bytes]:
    return [encoded.image for encoded in read_frames(video, fps)]


def views(photo: bytes) -> list[bytes]:
    """The whole and four corners, each also mirrored, since 13 frames are too few to count a share on."""
    pixels = decode_image(photo)
    height, width = pixels.shape[0] * 2 // 3, pixels.shape[1] * 2 // 3
    corners = [rows[:, columns] for rows in (pixels[:height], pixels[-height:]) for columns in np.s_[:width, -width:]]
    return [encode_jpeg(part[:, ::way]) for part in (pixels, *corners) for way in (1, -1)]


def trial(path: Path, options: ModelOptions, calibration: Sequence[bytes], scored: Sequence[bytes]) -> Comparison:
    cpu = choose_device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        quantize(path, options, calibration, int8 := Path(folder, "int8.onnx"), quietly)
        return compare(Model(path, options, cpu), Model(int8, ModelOptions(), cpu), scored, quietly)


def speed(name: str, found: Comparison) -> dict[str, float]:
    return {
        f"{name}_float_ms": round(found.original_ms, 1),
        f"{name}_int8_ms": round(found.other_ms, 1),
        f"{name}_speed_up": round(found.speed_up, 2),
    }


def measure(data: Path) -> dict[str, object]:
    calibration = [frame for video in VIDEOS for frame in frames_of(data / video, 0.2)] + frames_of(demo_clip(), 2)
    labelled = read_instances(data / "coco" / "instances.json")
    photos = [(data / "coco" / "images" / name).read_bytes() for name in labelled]
    resnet = trial(
        fetch_model("resnet-18"), ModelOptions(), calibration, [view for each in photos for view in views(each)]
    )
    yolox = trial(fetch_model(YOLOX, data), ModelOptions(labels="coco"), calibration, photos)
    figures: dict[str, object] = {"calibration_frames": len(calibration), **speed("resnet", resnet)}
    figures |= {"resnet_frames": len(resnet.pairs), "resnet_top1_agreement": round(agreement(resnet.pairs)[0], 3)}
    in_top5 = [before.classes[0].label in {each.label for each in after.classes} for before, after in resnet.pairs]
    figures |= {"resnet_top1_in_top5": round(sum(in_top5) / len(in_top5), 3), **speed("yolox", yolox)}
    for arm, answers in zip(("float", "int8"), zip(*yolox.pairs, strict=True), strict=True):
        found = [answer.detections for answer in answers]
        figures[f"yolox_{arm}_detections"] = sum(map(len, found))
        figures[f"yolox_{arm}_matches"] = sum(map(count_matches, found, labelled.values()))
    return figures | {"yolox_agreement": round(agreement(yolox.pairs)[0], 3), "device": choose_device("cpu").name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args()
    try:
        figures = measure(data_folder())
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(figures) if arguments.json else "\n".join(f"{k}: {v}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
