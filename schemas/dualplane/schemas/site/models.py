"""Where a model comes from, and how it is fed and read."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from dualplane.schemas.codec import Value
from dualplane.schemas.units import Fraction

MIN_SIDE, MAX_SIDE = 16, 4096

Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]
Fit = Literal["stretch", "letterbox", "letterbox_top_left", "crop", "short_side"]
Colour = Literal["rgb", "bgr"]
Scale = Literal["0-255", "0-1", "-1..1", "imagenet"]
Runtime = Literal["onnxruntime", "openvino"]

DECODERS_WITHOUT_BOXES = ("classify", "embedding", "raw")


class ModelOptions(Value):
    """How to feed a model and read its output. What is left out comes from the model file or the decoder."""

    decoder: str | None = None
    """classify, detr, embedding, end2end, obb, pose, raw, rtdetr, scores_boxes, segment, yolov5, yolov8, yolox,
    or a plug-in's name."""
    labels: str | tuple[str, ...] | None = None
    """`coco`, a file (one label a line, with or without ids; YAML; JSON), or a list."""
    threshold: Fraction = 0.3
    """Detections with a lower score are left out. A catalog model has a default of its own, and so may a file."""
    top_k: Annotated[int, Field(ge=1, le=100)] = 5
    """How many classes a classifier reports."""
    size: Side | tuple[Side, Side] | None = None
    """The input's side in pixels, or its width and height as in `640x384`, for a model that leaves them open."""
    fit: Fit | None = None
    """How a frame is brought to the input's size."""
    colour: Colour | None = None
    scale: Scale | None = None
    """The range of the input's values."""
    mean: tuple[float, float, float] | None = None
    """Subtracted from each channel, in `colour` order. On the scale 0-255, unless `scale` is `0-1`."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """Divides each channel after that."""
    fp16: bool = False
    """On a GPU, compute in half precision."""
    runtime: Literal["auto", Runtime] = "auto"
    """What runs the model on a CPU. `auto` is the fastest that is installed and whose answers agree."""
    bf16: bool = False
    """On a CPU, compute in bfloat16. It needs OpenVINO, and a processor that has it."""

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were set, even if to their defaults."""
        return {name: value for name, value in self if name in self.model_fields_set and value is not None}

    @property
    def required_runtime(self) -> Runtime | None:
        """On a CPU. None if the model's profile decides."""
        if self.runtime != "auto":
            return self.runtime
        return "openvino" if self.bf16 else None

    def on(self, runtime: Runtime) -> Self:
        """The same model in float32, with that runtime."""
        return self.model_copy(update={"runtime": runtime, "bf16": False})

    @field_validator("size", mode="before")
    @classmethod
    def _read_two_sides(cls, size: object) -> object:
        sides = re.split(r"[xX\u00d7*,]", size) if isinstance(size, str) else size
        if not isinstance(sides, list | tuple) or (isinstance(size, str) and len(sides) == 1):
            return size
        numbers = [int(side) for side in (str(each).strip() for each in sides) if re.fullmatch(r"[0-9]{1,5}", side)]
        if len(sides) != 2 or len(numbers) != 2 or min(numbers) < MIN_SIDE or max(numbers) > MAX_SIDE:
            raise ValueError(f"write one side, or width and height as in 640x384, from {MIN_SIDE} to {MAX_SIDE}")
        return tuple(numbers)

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _read_channels(cls, given: object) -> object:
        values = given.split(",") if isinstance(given, str) else [given] if isinstance(given, int | float) else given
        if not isinstance(values, list | tuple):
            return given
        if len(values) not in (1, 3):
            raise ValueError("write one number for each of the three channels, or one for all")
        return list(values) * (3 // len(values))

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        if self.bf16 and self.runtime == "onnxruntime":
            raise ValueError("only OpenVINO computes in bfloat16; leave out runtime or bf16")
        return self

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        """Numbers on the wrong scale would give poor answers and no error."""
        if self.mean is None and self.std is None:
            return self
        largest_mean, largest_std = max(self.mean or (0,)), max(self.std or (1,))
        if self.scale in ("-1..1", "imagenet"):
            raise ValueError(f"the scale {self.scale} has its own mean and std; leave out one or the other")
        if self.scale is None and (0 < largest_mean < 1 or largest_std < 1):
            raise ValueError("mean and std look as if they are for values from 0 to 1; set scale to 0-1 or 0-255")
        if self.scale == "0-1" and (largest_mean > 1 or largest_std > 1):
            raise ValueError("mean and std are too large for the scale 0-1; set scale to 0-255")
        return self


class ModelSpec(ModelOptions):
    """A model in the site file."""

    source: str
    """An ONNX file, `hf:OWNER/REPO/FILE.onnx`, or a catalog name."""

    @model_serializer(mode="wrap")
    def _send_only_what_was_given(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo):  # type: ignore[no-untyped-def]
        """A request leaves out what is None, and so a threshold that was not given: 0.3 would count as the user's."""
        fields = dump(self)
        if info.exclude_none and "threshold" not in self.model_fields_set:
            fields.pop("threshold", None)
        return fields
