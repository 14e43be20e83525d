"""Where a model comes from, and how it is fed and read."""

from typing import Annotated

from pydantic import Field

from dualplane.schemas.codec import Value
from dualplane.schemas.units import Fraction

Side = Annotated[int, Field(ge=16, le=4096)]


class ModelOptions(Value):
    """How to feed a model and read its output. What is left out comes from the model file or the decoder."""

    decoder: str | None = None
    """`classify`, `detr` or `yolox`."""
    labels: str | tuple[str, ...] | None = None
    """`coco`, a text file with one label a line, or a list."""
    threshold: Fraction = 0.3
    """Detections with a lower score are left out."""
    top_k: Annotated[int, Field(ge=1, le=100)] = 5
    """How many classes a classifier reports."""
    size: Side | None = None
    """The input's side in pixels, for a model that leaves it open."""


class ModelSpec(ModelOptions):
    source: str
    """An ONNX file, `hf:OWNER/REPO/FILE.onnx`, or a catalog name."""
