"""What the catalog holds, and which files each model is made from."""

from collections.abc import Mapping
from dataclasses import dataclass

from dualplane.inference.files.hub import HubFile


@dataclass(frozen=True)
class CatalogEntry:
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
