"""From a catalog model's downloaded files to the bytes of its ONNX file."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from dualplane.inference.catalog.detr import build_detector
from dualplane.inference.catalog.resnet import build_classifier
from dualplane.schemas.errors import one_line
from dualplane.vision.errors import ModelError

_BUILDERS = {"detr-resnet-50": build_detector, "resnet-18": build_classifier}


def convert(name: str, weights: Path, class_names: Path | None) -> bytes:
    labels = None if class_names is None else _read_class_names(class_names)
    try:
        model = _BUILDERS[name](load_file(weights), labels)
    except (SafetensorError, KeyError) as error:
        raise _damaged(weights, error) from None
    data: bytes = model.SerializeToString(deterministic=True)
    return data


def _read_class_names(config: Path) -> tuple[str, ...]:
    """ImageNet lists synonyms, as in "tabby, tabby cat". The first one is the label."""
    try:
        names = json.loads(config.read_bytes())["id2label"]
        return tuple(names[str(index)].partition(",")[0] for index in range(len(names)))
    except (ValueError, KeyError) as error:
        raise _damaged(config, error) from None


def _damaged(download: Path, error: Exception) -> ModelError:
    return ModelError(f"the download {download.resolve()} is damaged ({one_line(error)}); delete it and try again")
