"""What an ONNX file says of itself: the inputs that its graph takes, and metadata that spares the user options."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from dualplane.schemas.codec import Value
from dualplane.schemas.errors import first_mistake
from dualplane.schemas.site.models import MAX_SIDE, MIN_SIDE
from dualplane.schemas.units import Fraction
from dualplane.vision.decoders.detr import SIZES_INPUT
from dualplane.vision.errors import ModelError
from dualplane.vision.labels import Labels
from dualplane.vision.preprocessing import Size

MASK_INPUT = "pixel_mask"
_IMAGE_TYPES = ("float32", "float16", "float64", "uint8")
_CHANNELS = (1, 3)

Layout = Literal["NCHW", "NHWC"]
METADATA_KEY = "dualplane"


@dataclass(frozen=True)
class Port:
    """An input or an output of a graph."""

    name: str
    type: str
    """As NumPy calls it."""
    shape: tuple[int | None, ...]
    """None stands for a dimension that is left open."""

    def __str__(self) -> str:
        return f"{self.name} {self.type}[{','.join('?' if n is None else str(n) for n in self.shape)}]"


@dataclass(frozen=True)
class Signature:
    """A graph's inputs and outputs, and the form in which it takes images."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    image: Port
    mask: Port | None
    """Exports of DETR take a mask of the padding beside the image."""
    sizes: Port | None
    """Exports of RT-DETR take the width and height to which they scale their boxes."""
    layout: Layout
    channels: int
    fixed_batch: int | None
    fixed_size: Size | None


def read_signature(inputs: Sequence[Port], outputs: Sequence[Port]) -> Signature:
    mask = next((each for each in inputs if each.name == MASK_INPUT and len(each.shape) == 3), None)
    sizes = next((each for each in inputs if each.name == SIZES_INPUT and len(each.shape) == 2), None)
    images = [each for each in inputs if each not in (mask, sizes)]
    layout = _layout(images[0]) if len(images) == 1 else None
    if layout is None:
        raise ModelError(
            f"the model takes {', '.join(map(str, inputs)) or 'no input'}; use an image model, exported with one "
            "input of [N,C,H,W] or [N,H,W,C] that has 1 or 3 channels of float32, float16 or uint8"
        )
    image = images[0]
    batch, channels, height, width = (image.shape[layout.index(axis)] for axis in "NCHW")
    if (height is None) != (width is None):
        raise ModelError(f"the model takes {image}; export it with both sides fixed or both open")
    if batch is None and any(output.shape[:1] == (1,) for output in outputs):
        batch = 1  # Only the input was marked as dynamic.
    size = (width, height) if width and height else None
    return Signature(tuple(inputs), tuple(outputs), image, mask, sizes, layout, channels or 3, batch, size)


def _layout(port: Port) -> Layout | None:
    if port.type not in _IMAGE_TYPES or len(port.shape) != 4:
        return None
    first, last = port.shape[1], port.shape[3]
    if first in _CHANNELS:
        return "NCHW"
    if last in _CHANNELS:
        return "NHWC"
    # PyTorch's exporters may leave every dimension open, the channels too.
    return "NCHW" if first is None else "NHWC" if last is None and port.shape[2] else None


class Metadata(Value):
    """A model's decoder, labels and preprocessing, stored as JSON under one key of the file's `metadata_props`."""

    decoder: str | None = None
    labels: Labels = None
    threshold: Fraction | None = None
    preprocessing: Mapping[str, object] = {}
    """The fields of `Preprocessing` that differ from the decoder's."""

    def as_properties(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True)}


def read_metadata(properties: Mapping[str, str]) -> Metadata:
    """Our own key wins over what Ultralytics' exporter wrote."""
    try:
        ours = Metadata.model_validate_json(properties.get(METADATA_KEY, "{}"))
    except ValidationError as error:
        raise bad_metadata(error) from None
    theirs = _read_ultralytics(properties)
    return Metadata(
        decoder=ours.decoder or theirs.decoder,
        labels=ours.labels or theirs.labels,
        threshold=ours.threshold,
        preprocessing={**theirs.preprocessing, **ours.preprocessing},
    )


def settles_pixels(properties: Mapping[str, str]) -> bool:
    """Whether the metadata tells scale and colour. Ultralytics' exporters have one way for each kind of model."""
    ours = read_metadata({METADATA_KEY: properties.get(METADATA_KEY, "{}")})
    is_ultralytics = "names" in properties and bool({"task", "stride"} & properties.keys())
    return is_ultralytics or bool(ours.decoder or {"mean", "std"} & ours.preprocessing.keys())


def _read_ultralytics(properties: Mapping[str, str]) -> Metadata:
    """The keys are common words, so what has another form is some other tool's and is passed over."""
    labels = _class_names(_literal(properties.get("names", "")))
    preprocessing: dict[str, object] = {}
    match _literal(properties.get("imgsz", "")):
        case [int(height), int(width)] if MIN_SIDE <= min(height, width) <= max(height, width) <= MAX_SIDE:
            preprocessing["size"] = (width, height)
    if labels and properties.get("task") == "classify":
        preprocessing |= {"fit": "crop", "mean": (0, 0, 0), "std": (255, 255, 255)}
        return Metadata(decoder="classify", labels=labels, preprocessing=preprocessing)
    decoder = None
    if labels and properties.get("task") in ("segment", "pose", "obb"):
        decoder = properties["task"]
    elif properties.get("head") == "RTDETRDecoder":
        decoder = "rtdetr"
    return Metadata(decoder=decoder, labels=labels, preprocessing=preprocessing)


def _class_names(names: object) -> Labels:
    if isinstance(names, dict):
        by_number = {str(key): name for key, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if isinstance(names, list) and names and all(isinstance(name, str | int) for name in names):
        return tuple(map(str, names))
    return None


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def bad_metadata(error: ValidationError) -> ModelError:
    return ModelError(f"the model's {METADATA_KEY!r} metadata is wrong ({first_mistake(error)}); correct it")
