"""Counts how often the trial on pictures chooses a model's scale and colour rightly, wrongly, or asks.

    DUALPLANE_BENCH_DATA=FOLDER python -m benchmarks.preprocessing [--json] [--models yolox,ultraface]

docs/results/models.md describes the method.
"""

import argparse
import itertools
import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.data import data_folder
from dualplane.inference.devices import choose_device
from dualplane.inference.input_trial import PictureTrial, pictures_of
from dualplane.inference.loading import SCALES, choose_decoder
from dualplane.inference.sessions.session import Session
from dualplane.inference.sources import fetch_model
from dualplane.media.images.codec import Pixels
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.site.models import Colour, ModelOptions, Scale
from dualplane.vision.pixel_format import Candidates, FormatUndecided, PixelFormat, choose_format
from dualplane.vision.preprocessing import Floats, Preprocessing

MODELS = {
    "yolox": "models/yolox_nano/yolox_nano.onnx",
    "ultraface": "models/ultraface/version-RFB-640.onnx",
    "resnet": "resnet-18",
}
FORMATS = [PixelFormat(*each) for each in itertools.product(get_args(Scale), get_args(Colour))]
_UNIT, _IMAGENET = PixelFormat("0-1", "rgb"), PixelFormat("imagenet", "rgb")
# What is expected of YOLOv8, DETR, SSD and YOLOX, and of plain logits and boxes.
_OF_DETECTORS = (
    ([_UNIT], "usual"),
    ([_IMAGENET], "usual"),
    ([PixelFormat("-1..1", "rgb")], "usual"),
    ([PixelFormat("0-255", "bgr"), _IMAGENET], "usual"),
    ([_UNIT, _IMAGENET], None),
)
_OF_CLASSIFIERS = (([_IMAGENET], "usual"),)

Agreements = Mapping[PixelFormat, Floats]


def wrap(path: Path, own: Preprocessing, scale: Scale, target: Path) -> Path:
    """The same model, with an input that wants RGB on that scale."""
    model = onnx.load(path)
    graph, (mean, std) = model.graph, SCALES[scale]
    inner, graph.input[0].name = graph.input[0].name, "wrapped"
    order = [2, 1, 0] if own.colour == "bgr" else [0, 1, 2]
    gain, shift = np.array(std)[order] / own.std, (np.array(mean)[order] - own.mean) / own.std
    constants = {"order_": np.array(order), "gain_": gain.astype(np.float32), "shift_": shift.astype(np.float32)}
    for name, value in constants.items():
        graph.initializer.append(numpy_helper.from_array(value if name == "order_" else value[:, None, None], name))
    graph.node.insert(0, helper.make_node("Gather", ["wrapped", "order_"], ["ordered_"], axis=1))
    graph.node.insert(1, helper.make_node("Mul", ["ordered_", "gain_"], ["scaled_"]))
    graph.node.insert(2, helper.make_node("Add", ["scaled_", "shift_"], [inner]))
    model.ir_version = max(model.ir_version, 4)  # Before that, every constant had to be an input too.
    onnx.save(model, target)
    return target


def outcomes(wanted: PixelFormat, agreements: Agreements, *, is_classifier: bool) -> Iterator[tuple[str, str]]:
    """For each expectation: how the model differs from it, and what was chosen."""
    for usual, presumption in _OF_CLASSIFIERS if is_classifier else _OF_DETECTORS:
        candidates = Candidates(get_args(Scale), get_args(Colour), usual, presumption)
        try:
            chosen, _ = choose_format(candidates, agreements.__getitem__)
            outcome = "right" if chosen == wanted else "wrong_colour" if chosen.scale == wanted.scale else "wrong_scale"
        except FormatUndecided:
            outcome = "asks"
        if presumption is None:
            yield "either_usual" if wanted in usual else "neither_usual", outcome
        else:
            yield (
                "usual" if wanted == usual[0] else "other_colour" if wanted[0] == usual[0][0] else "other_scale",
                outcome,
            )


def _swapped(pixels: PixelFormat) -> PixelFormat:
    return PixelFormat(pixels.scale, "bgr" if pixels.colour == "rgb" else "rgb")


def _measure_model(path: Path, pictures: Mapping[str, Sequence[Pixels]]) -> Iterator[tuple[str, str, str]]:
    cpu = choose_device("cpu")
    choice = choose_decoder(Session(path, cpu, 1), ModelOptions())
    options, is_classifier = ModelOptions(decoder=choice.decoder_name), choice.decoder_name == "classify"
    for scale in get_args(Scale):
        with tempfile.TemporaryDirectory() as folder:
            session = Session(wrap(path, choice.preprocessing, scale, Path(folder, "wrapped.onnx")), cpu, 1)
        for name, images in pictures.items():
            trial = PictureTrial(session, options, iter(images))
            agreements = {each: trial.agreement(each) for each in FORMATS}
            # A model that wants BGR answers RGB as this one answers BGR.
            of_bgr = {each: agreements[_swapped(each)] for each in FORMATS}
            for wanted, table in ((PixelFormat(scale, "rgb"), agreements), (PixelFormat(scale, "bgr"), of_bgr)):
                yield from ((name, *each) for each in outcomes(wanted, table, is_classifier=is_classifier))


def measure(data: Path, models: Sequence[str]) -> dict[str, dict[str, Counter[str]]]:
    pictures = {"clip": list(pictures_of([])), "clip_and_photographs": list(pictures_of([data / "coco" / "images"]))}
    counts = {name: defaultdict[str, Counter[str]](Counter) for name in pictures}
    for model in models:
        for name, case, outcome in _measure_model(fetch_model(MODELS[model], data), pictures):
            counts[name][case][outcome] += 1
    return {name: dict(sorted(cases.items())) for name, cases in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--models", default=",".join(MODELS), help="some of the default's, with commas")
    arguments = parser.parse_args()
    if unknown := set(models := arguments.models.split(",")) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    try:
        figures = measure(data_folder(), models)
    except (DualplaneError, OSError) as error:
        sys.exit(str(error))
    print(json.dumps(figures, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
