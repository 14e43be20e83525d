"""The built-in decoders and other packages' plug-ins, and the choice of the one that reads a model."""

import contextlib
import functools
import importlib.metadata
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dualplane.schemas.errors import one_line, suggest
from dualplane.vision.decoders.base import Decoder, Outputs, Prediction, Reading, Reporting, Trial
from dualplane.vision.decoders.detr import DETR, RTDETR
from dualplane.vision.decoders.scores_boxes import SCORES_BOXES
from dualplane.vision.decoders.whole_image import CLASSIFY, EMBEDDING, RAW
from dualplane.vision.decoders.yolo import END2END, OBB, POSE, SEGMENT, YOLOV5, YOLOV8, YOLOX
from dualplane.vision.errors import ModelError
from dualplane.vision.labels import Labels, label_counts
from dualplane.vision.preprocessing import Placement, Preprocessing

log = logging.getLogger(__name__)

GROUP = "dualplane.decoders"
DECODERS: Mapping[str, Decoder] = {
    "classify": CLASSIFY,
    "detr": DETR,
    "embedding": EMBEDDING,
    "end2end": END2END,
    "obb": OBB,
    "pose": POSE,
    "raw": RAW,
    "rtdetr": RTDETR,
    "scores_boxes": SCORES_BOXES,
    "segment": SEGMENT,
    "yolov5": YOLOV5,
    "yolov8": YOLOV8,
    "yolox": YOLOX,
}
# Models that people know by another name than that of their layout.
_ALIASES = {
    "yolov7": "yolov5",
    "yolov9": "yolov8",
    "yolo11": "yolov8",
    "yolov11": "yolov8",
    "yolov10": "end2end",
    "yolo12": "yolov8",
    "yolo26": "yolov8",
    "ultraface": "scores_boxes",
}


class DecoderUndecided(ModelError):
    """No decoder is certain, so the user has to name one."""

    candidates: Sequence[str] = ()


def decoder_named(written: str) -> tuple[str, Decoder]:
    """With its usual name. A plug-in cannot replace a built-in decoder."""
    name = written.strip().lower()
    if name not in DECODERS and name in plugin_names():
        return name, load_plugin(name)
    built_in = {_letters(each): each for each in DECODERS} | _ALIASES
    if usual := built_in.get(_letters(name)):
        return usual, DECODERS[usual]
    raise ModelError(f"there is no decoder {written!r}; {suggest(written, {*DECODERS, *plugin_names()})}")


def detect_decoder(trial: Trial, labels: Labels) -> str:
    readings = _built_in_readings(trial)
    if not any(reading.is_certain for reading in readings.values()):
        readings |= _plugin_readings(trial)
    certain = [name for name, reading in readings.items() if reading.is_certain]
    if len(certain) == 1:
        return certain[0]
    # The number of labels tells a classifier from an embedding, and a first class from an objectness.
    if len(trial.outputs) == 1 and (counts := label_counts(labels)):
        fitting = [name for name, reading in readings.items() if reading.classes in (None, *counts)]
        if len(fitting) == 1 and readings[fitting[0]].classes is not None:
            return fitting[0]
        readings = {name: readings[name] for name in fitting} or readings  # The others would only refuse the labels.
    outputs = f"the model's outputs, {_shapes(trial)}"
    if not readings:
        raise DecoderUndecided(f"no decoder reads {outputs}; install a plug-in, or set the decoder to raw")
    error = DecoderUndecided(f"cannot tell how to read {outputs}; set the decoder to {_any(sorted(readings))}")
    error.candidates = sorted(readings)
    raise error


def reading_of(name: str, decoder: Decoder, trial: Trial) -> Reading:
    if reading := decoder.match(trial):
        return reading
    readings = _built_in_readings(trial) | _plugin_readings(trial)
    others = [other for other, reading in readings.items() if reading.is_certain] or sorted(readings)
    fix = f"try the decoder {_any(others)}" if others else "export it in that form"
    raise ModelError(f"the decoder {name} reads {decoder.expects}, but the model gives {_shapes(trial)}; {fix}")


def plugin_names() -> list[str]:
    return sorted({entry.name.lower() for entry in importlib.metadata.entry_points(group=GROUP)})


def load_plugin(name: str) -> Decoder:
    """Imports it only now. Whatever it raises, now or later, becomes one line that names its package."""
    entries = [entry for entry in importlib.metadata.entry_points(group=GROUP) if entry.name.lower() == name]
    packages = sorted(entry.dist.name if entry.dist else entry.value for entry in entries)
    if len(entries) > 1:
        raise ModelError(f"{' and '.join(packages)} each offer a decoder {name}; uninstall all but one")
    plugin = f"the decoder {name} of the package {packages[0]}"
    with _reporting_errors(plugin):
        decoder = entries[0].load()
        if not isinstance(decoder, Decoder) or not isinstance(decoder.preprocessing, Preprocessing):
            raise TypeError(f"{entries[0].value} is not a Decoder with a Preprocessing")
    return replace(decoder, match=functools.partial(_match_plugin, plugin, decoder))


def _match_plugin(plugin: str, decoder: Decoder, trial: Trial) -> Reading | None:
    with _reporting_errors(plugin):
        # Copies, because the other decoders look at the same trial.
        reading = decoder.match(replace(trial, outputs=[output.copy() for output in trial.outputs]))
        if reading is None:
            return None
        if not isinstance(reading, Reading) or not isinstance(reading.classes, int | None):
            raise TypeError("match did not return a Reading with a whole number of classes")

    @_reporting_errors(plugin)
    def decode(outputs: Outputs, placement: Placement, reporting: Reporting) -> Prediction:
        if not isinstance(prediction := reading.decode(outputs, placement, reporting), Prediction):
            raise TypeError("decode did not return a Prediction")
        return prediction

    return replace(reading, decode=decode, decode_batch=None)


@contextlib.contextmanager
def _reporting_errors(plugin: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:  # noqa: BLE001 - Another's code may raise anything.
        raise ModelError(
            f"{plugin} is broken ({type(error).__name__}: {one_line(error)}); upgrade or uninstall it"
        ) from None


def _built_in_readings(trial: Trial) -> dict[str, Reading]:
    """Without `raw`, which reads anything."""
    readings = {name: decoder.match(trial) for name, decoder in DECODERS.items() if decoder is not RAW}
    return {name: reading for name, reading in readings.items() if reading}


def _plugin_readings(trial: Trial) -> dict[str, Reading]:
    readings = {}
    for name in (name for name in plugin_names() if name not in DECODERS):
        try:
            if reading := load_plugin(name).match(trial):
                readings[name] = reading
        except ModelError as error:
            log.warning("%s", error)
    return readings


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name)


def _any(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _shapes(trial: Trial) -> str:
    return " and ".join(f"[{','.join(map(str, ('N', *output.shape)))}]" for output in trial.outputs)
