"""What the operator wants: the contents of a site file."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.names import PlainName, ScopedName
from dualplane.schemas.units import Fraction, Seconds

Delivery = Literal["live", "lossless"]
Fps = Annotated[float, Field(gt=0, le=1000)]
Deadline = Annotated[Seconds, Field(le=60)]
Side = Annotated[int, Field(ge=16, le=4096)]

_DEFAULT_SOURCE_FPS = 5.0


class TenantSpec(Value):
    guaranteed: Fraction = 0.0
    """The tenant's share of the measured capacity."""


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


class StreamSpec(Value):
    model: PlainName
    """A key of `models`, or a catalog name."""
    source: str | None = None
    """A video file or a folder of images. Without it, a producer pushes the frames."""
    fps: Fps | None = None
    """Frames a second: what is sampled from `source`, and what admission reserves."""
    deadline: Deadline = 1.0
    """A live frame older than this is not run."""
    delivery: Delivery = "live"
    track: bool = False
    """Give each detection a `track_id` that follows the object from frame to frame."""
    loop: bool | None = None
    """Whether `source` starts again at its end. By default a live stream does and a lossless one does not."""

    @property
    def declared_fps(self) -> float | None:
        if self.fps is None and self.source is not None and self.delivery == "live":
            return _DEFAULT_SOURCE_FPS
        return self.fps

    @property
    def loops(self) -> bool:
        return self.delivery == "live" if self.loop is None else self.loop


class SubscriptionSpec(Value):
    streams: str = "*"
    """A pattern over the names of the tenant's streams."""


class Site(Value):
    version: Literal[1] = 1
    tenants: dict[PlainName, TenantSpec] = {}
    models: dict[PlainName, ModelSpec] = {}
    streams: dict[ScopedName, StreamSpec] = {}
    subscriptions: dict[ScopedName, SubscriptionSpec] = {}
    """Durable subscriptions, which collect results from before their reader first connects."""

    @model_validator(mode="after")
    def _guarantees_fit(self) -> Self:
        total = sum(tenant.guaranteed for tenant in self.tenants.values())
        if total > 1 + 1e-9:
            raise ValueError(f"the tenants' guarantees add up to {total:.0%}; lower them to 100% or less")
        return self
