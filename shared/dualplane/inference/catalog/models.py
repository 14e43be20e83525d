"""The catalog's models. Each is converted once, and its cached file then needs no network."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dualplane.inference.files.cache import cache_dir, locked
from dualplane.inference.files.hub import HubFile, Progress, download

_LOCK_TIMEOUT_S = 1800


@dataclass(frozen=True)
class CatalogEntry:
    """A model that is known by name, and the files that it is made from."""

    summary: str
    weights: HubFile
    class_names: HubFile | None = None
    """A `config.json` with `id2label`, for labels that are not built in."""
    edition: int = 1
    """Part of the cached file's name. Raise it with any change to the files above or to the graph."""


CATALOG: Mapping[str, CatalogEntry] = {
    "detr-resnet-50": CatalogEntry(
        "finds people, vehicles and the other COCO objects",
        HubFile("facebook/detr-resnet-50", "model.safetensors", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"),
    ),
    "resnet-18": CatalogEntry(
        "sorts whole images into the 1,000 ImageNet classes",
        HubFile("timm/resnet18.a1_in1k", "model.safetensors", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
        HubFile("microsoft/resnet-50", "config.json", "34c2154c194f829b11125337b98c8f5f9965ff19"),
    ),
}


def cached_model(name: str, progress: Progress) -> Path:
    path = cache_dir().absolute() / "models" / f"{name}.{CATALOG[name].edition}.onnx"
    if not os.path.isfile(path):  # noqa: PTH113 - `Path.is_file` raises in a folder that cannot be read.
        with locked(path.with_suffix(".lock"), [path.parent], f"fetching {name}", _LOCK_TIMEOUT_S):
            if not path.is_file():  # Whoever held the lock may have built it.
                _store(path, _build(name, progress))
    return path


def _build(name: str, progress: Progress) -> bytes:
    from dualplane.inference.catalog.convert import convert

    entry = CATALOG[name]
    class_names = download(entry.class_names, progress) if entry.class_names else None
    weights = download(entry.weights, progress)
    progress(f"Converting {name}", 0, None)
    data = convert(name, weights, class_names)
    progress(f"Converting {name}", len(data), len(data))
    return data


def _store(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Before the rename, or a power cut could leave a cut-off model in place.
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
