"""What an ONNX file may say about its own use, so that it needs no options."""

import ast
import json
from collections.abc import Mapping

from pydantic import ValidationError

from dualplane.schemas.codec import Value
from dualplane.schemas.errors import first_mistake
from dualplane.schemas.site.models import MAX_SIDE, MIN_SIDE
from dualplane.vision.errors import ModelError
from dualplane.vision.labels import Labels

METADATA_KEY = "dualplane"


class Metadata(Value):
    """A model's decoder, labels and preprocessing, stored as JSON under one key of the file's `metadata_props`."""

    decoder: str | None = None
    labels: Labels = None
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
        preprocessing={**theirs.preprocessing, **ours.preprocessing},
    )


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
    return Metadata(labels=labels, preprocessing=preprocessing)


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
