"""What the operator wants: the contents of a site file."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.names import PlainName, ScopedName
from dualplane.schemas.site.cameras import SourceOptions
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.outputs import OutputSpec
from dualplane.schemas.site.tenants import TenantSpec
from dualplane.schemas.site.zones import LineSpec, ZoneSpec
from dualplane.schemas.units import Seconds

Delivery = Literal["live", "lossless"]
Fps = Annotated[float, Field(gt=0, le=1000)]
Deadline = Annotated[Seconds, Field(le=60)]
Priority = Annotated[int, Field(ge=-100, le=100)]

MAX_ZONES = 32
_DEFAULT_SOURCE_FPS = 5.0


def _image_pattern(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,254}|([A-Za-z0-9][A-Za-z0-9_.:/@-]{0,253}[:/@])?\*", text):
        raise ValueError(
            f"{text[:70]!r} is not an image; write one such as trainer:2, trainer:* or registry.example/lab/*"
        )
    return text


ImagePattern = Annotated[str, AfterValidator(_image_pattern)]


class ModelStage(Value):
    """The settings of a stage that runs a model of its own on what the stream's model has found."""

    decoder: ClassVar[str]
    """The decoder that its model must have."""
    model: PlainName
    labels: tuple[str, ...] = ()
    """Only detections with these labels. By default, all."""


class ClassifySettings(ModelStage):
    """A classifier, which is shown the crop of each detection."""

    decoder: ClassVar[str] = "classify"


_MODEL_STAGES = ("classify",)
"""The fields of `StreamSpec` that hold a `ModelStage`."""


class StreamSpec(SourceOptions):
    model: PlainName
    """A key of `models`, or a catalog name."""
    fps: Fps | None = None
    """Frames a second: what is sampled from `source`, and what admission reserves."""
    deadline: Deadline = 1.0
    """A live frame older than this is not run."""
    delivery: Delivery = "live"
    priority: Priority = 0
    """Under overload, live streams with a lower one are slowed first."""
    min_fps: Fps = 1.0
    """A live stream is never slowed below this."""
    track: bool = False
    """Give each detection a `track_id` that follows the object from frame to frame."""
    zones: Annotated[dict[PlainName, ZoneSpec], Field(max_length=MAX_ZONES)] = {}
    lines: Annotated[dict[PlainName, LineSpec], Field(max_length=32)] = {}
    classify: ClassifySettings | None = None
    loop: bool | None = None
    """Whether `source` starts again at its end. By default a live stream does and a lossless one does not."""

    @property
    def declared_fps(self) -> float | None:
        if self.fps is None and self.source is not None and self.delivery == "live":
            return _DEFAULT_SOURCE_FPS
        return self.fps

    @property
    def tracked(self) -> bool:
        return self.track or bool(self.zones or self.lines)

    @property
    def model_stages(self) -> dict[str, ModelStage]:
        return {key: stage for key in _MODEL_STAGES if (stage := getattr(self, key))}

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model, *(stage.model for stage in self.model_stages.values()))

    @property
    def loops(self) -> bool:
        return self.delivery == "live" if self.loop is None else self.loop


class SubscriptionSpec(Value):
    streams: str = "*"
    """A pattern over the names of the tenant's streams."""
    owner: PlainName | None = None
    """The name of the token that may read it. By default the first subscriber token to ask."""


class Site(Value):
    version: Literal[1] = 1
    tenants: dict[PlainName, TenantSpec] = {}
    models: dict[PlainName, ModelSpec] = {}
    streams: dict[ScopedName, StreamSpec] = {}
    subscriptions: dict[ScopedName, SubscriptionSpec] = {}
    """Durable subscriptions, which collect results from before their reader first connects."""
    outputs: dict[ScopedName, OutputSpec] = {}
    """Webhooks and MQTT brokers that are sent events."""
    images: Annotated[list[ImagePattern], Field(max_length=1000)] = []
    """What container jobs may run: an image, or the start of one and then `*`."""
    cameras: str | None = None
    """A CSV file with more streams, one a row."""

    @model_validator(mode="after")
    def _guarantees_fit(self) -> Self:
        total = sum(each.guaranteed for each in self.tenants.values() if isinstance(each.guaranteed, float))
        if total > 1 + 1e-9:
            raise ValueError(f"the tenants' guarantees add up to {total:.0%}; lower them to 100% or less")
        return self
