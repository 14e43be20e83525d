"""What the operator wants: the contents of a site file."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.limits import MIB
from dualplane.schemas.local_times import time_zone_name
from dualplane.schemas.names import PlainName, ScopedName
from dualplane.schemas.site.cameras import Polygon, SourceOptions
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.outputs import OutputSpec
from dualplane.schemas.site.schedules import Cooldown, Schedule
from dualplane.schemas.units import DAY_S, Age, Bytes, BytesPerSecond, Fraction, Seconds

Delivery = Literal["live", "lossless"]
Fps = Annotated[float, Field(gt=0, le=1000)]
Deadline = Annotated[Seconds, Field(le=60)]
Priority = Annotated[int, Field(ge=-100, le=100)]

MAX_ZONES = 32
OTHER_LABELS = "*"
"""In a setting by label, the key for all the labels that it does not name."""
_DEFAULT_SOURCE_FPS = 5.0


def _normalised(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"coordinates go from 0 to 1, not to {value:g}; divide pixels by the frame's width and height")
    return value


Coordinate = Annotated[float, AfterValidator(_normalised)]
Point = Annotated[tuple[Coordinate, ...], Field(min_length=2, max_length=2)]


class RegionSpec(Value):
    """What zones, lines and masks have in common."""

    labels: tuple[str, ...] = ()
    """Only these count. By default, all do."""
    anchor: Literal["bottom", "centre"] = "bottom"
    """The point of a box that says where its object is. `bottom` is where a person or a car stands."""


class PolygonSpec(RegionSpec):
    """What zones and masks have in common."""

    points: Annotated[tuple[Point, ...], Field(min_length=3, max_length=64)]
    """The polygon's corners, in order."""

    @model_validator(mode="after")
    def _has_area(self) -> Self:
        (x0, y0), *others = self.points
        if all((ax - x0) * (by - y0) == (ay - y0) * (bx - x0) for ax, ay in others for bx, by in others):
            raise ValueError("the points lie on one line; give a polygon's corners")
        return self


class ZoneSpec(PolygonSpec):
    """An area where objects give `enter`, `dwell` and `leave` events. Points go from 0, 0 at the top left to 1, 1."""

    dwell: Seconds | None = None
    """An object that stays so long gives one `dwell` event."""
    schedule: Schedule | None = None
    """When the zone is on, in the site's time zone. By default, always."""
    cooldown: Cooldown | None = None
    """For so long after an `enter` or a `dwell`, the next ones are muted: stored and counted, but not sent."""


class MaskSpec(PolygonSpec):
    """An area that is hidden from detections and from the motion gate. Points go from 0, 0 at the top left to 1, 1."""

    labels: tuple[str, ...] = ()
    """Only these are hidden, and motion in the area still counts. By default, all are."""
    only: Literal["detections", "motion"] | None = None
    """Hide only the objects in the area, or only its motion. By default, both."""

    @property
    def hides_detections(self) -> bool:
        return self.only != "motion"

    @property
    def hides_motion(self) -> bool:
        return self.only != "detections" and not self.labels

    @model_validator(mode="after")
    def _hides_something(self) -> Self:
        if self.only == "motion" and self.labels:
            raise ValueError("motion has no label; remove either labels or `only: motion`")
        return self


class LineSpec(RegionSpec):
    """A line where objects give `cross` events. Points go from 0, 0 at the top left to 1, 1."""

    points: Annotated[tuple[Point, ...], Field(min_length=2, max_length=2)]
    """Its two ends. A crossing's direction is as seen from the first, looking at the second."""

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if self.points[0] == self.points[1]:
            raise ValueError("the two ends are the same point; move one")
        return self


def _not_pixels(value: object) -> object:
    if re.fullmatch(r"([2-9]|[1-9]\d+)(\.\d*)?\s*(px)?", str(value)):
        raise ValueError("an area is a share of the picture, not pixels; divide by its width and height, or write 2%")
    return value


_Area = Annotated[Fraction, Field(gt=0), BeforeValidator(_not_pixels, json_schema_input_type=float | str)]

AreaLimit = Annotated[
    Annotated[_Area, Tag("all")] | Annotated[dict[str, _Area], Field(max_length=1000), Tag("by label")],
    Discriminator(lambda value: "by label" if isinstance(value, dict) else "all"),
]
"""A share of the picture's area, for all labels or by label."""


def for_label(limit: float | Mapping[str, float] | None, label: str, otherwise: float) -> float:
    if isinstance(limit, Mapping):
        return limit.get(label, limit.get(OTHER_LABELS, otherwise))
    return otherwise if limit is None else limit


def labels_of(limit: float | Mapping[str, float] | None) -> tuple[str, ...]:
    """Those that a setting by label names."""
    return tuple(label for label in limit if label != OTHER_LABELS) if isinstance(limit, Mapping) else ()


def _device_type(text: str) -> str:
    if len(text) > 100 or not re.search(r"[A-Za-z0-9]", text):
        raise ValueError(f"{text[:100]!r} is not a type of device; write cpu, gpu, or words from a name, such as A100")
    return text


def _at_least_one_mib(size_bytes: int) -> int:
    if size_bytes < MIB:
        raise ValueError("too small; use 1MiB or more")
    return size_bytes


DeviceType = Annotated[str, AfterValidator(_device_type)]
"""`cpu`, `gpu`, or words from a device's name, such as `A100`."""

_Counts = Annotated[dict[DeviceType, Annotated[float, Field(ge=0, le=1e6)]], Field(max_length=32)]

Share = Annotated[
    Annotated[Fraction, Tag("share")] | Annotated[_Counts, Tag("devices")],
    Discriminator(lambda value: "devices" if isinstance(value, dict) else "share"),
]
"""Of the pool's measured capacity, or so many devices by type. A CPU counts in cores."""


class Retention(Value):
    """How much of a tenant's past the history keeps. The oldest goes first."""

    pictures: Age = 30 * DAY_S
    events: Age = 90 * DAY_S
    outcomes: Age = 7 * DAY_S
    counts: Age = 5 * 366 * DAY_S
    """Uptime stays as long, since it tells a gap in the counts from a zero."""
    max_size: Annotated[Bytes, AfterValidator(_at_least_one_mib)] | None = None
    """For all of it together. By default, a share of the disk."""

    @field_validator("pictures", mode="before")
    @classmethod
    def _is_no_switch(cls, value: object) -> object:
        if str(value).lower() in ("false", "no", "off", "none", "0", "0d"):
            raise ValueError("this is a time, such as 30d; to keep none, write `pictures: false` beside `history`")
        return value


class TenantSpec(Value):
    """A team's share of the cluster, and its limits."""

    guaranteed: Share = 0.0
    """What the tenant gets whenever it needs it."""
    weight: Annotated[float, Field(ge=0.01, le=1000)] = 1.0
    """Its part of what others leave idle."""
    ceiling: Share = 1.0
    """The most that it gets, even of an idle pool."""
    max_streams: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    max_bandwidth: BytesPerSecond | None = None
    """For the frames of all its streams together."""
    max_queued: Annotated[Bytes, AfterValidator(_at_least_one_mib)] | None = None
    """For all its queues on one broker together."""
    pictures: bool = True
    """Whether its streams' events may have pictures."""
    history: Retention = Retention()

    def promises_more_than(self, other: "TenantSpec") -> bool:
        """Of anything."""
        ours, theirs = (each if isinstance(each, dict) else {"": each} for each in (self.guaranteed, other.guaranteed))
        return any(amount > theirs.get(kind, 0.0) for kind, amount in ours.items())

    @model_validator(mode="after")
    def _ceiling_is_above_guarantee(self) -> Self:
        low, high = self.guaranteed, self.ceiling
        if isinstance(low, float) and isinstance(high, float) and low > high:
            raise ValueError(f"the guarantee of {low:.0%} is above the ceiling of {high:.0%}; raise the ceiling")
        if isinstance(low, dict) and isinstance(high, dict):
            for kind in low.keys() & high.keys():
                if low[kind] > high[kind]:
                    raise ValueError(f"more {kind} is guaranteed than the ceiling allows; raise the ceiling")
        return self


class ModelStage(Value):
    """The settings of a stage that runs a model of its own on what the stream's model has found."""

    decoders: ClassVar[tuple[str, ...]]
    """Its model must have one of these."""
    model: PlainName
    labels: tuple[str, ...] = ()
    """Only detections with these labels. By default, all."""


class ClassifySettings(ModelStage):
    """A classifier, which is shown the crop of each detection. An embedding model works as it does under `embed`."""

    decoders: ClassVar[tuple[str, ...]] = ("classify", "embedding")


class EmbedSettings(ModelStage):
    """An embedding model, which gives each detection an `embedding` of its crop."""

    decoders: ClassVar[tuple[str, ...]] = ("embedding",)


_MODEL_STAGES = ("classify", "embed")
"""The fields of `StreamSpec` that hold a `ModelStage`."""


class TileSettings(Value):
    """How a frame is cut into overlapping tiles, in which the model finds what is too small in the whole frame."""

    max_tiles: Annotated[int, Field(ge=2, le=128)] = 50
    """Tiles grow until so many cover the frame. Each costs one run of the model."""
    size: Annotated[int, Field(ge=32, le=16384)] | None = None
    """A tile's least side, in pixels of the frame as it is sent. By default, that of the model's input."""
    overlap: Annotated[Fraction, Field(le=0.5)] = 0.2
    """The least share of a tile that its neighbour sees too."""
    moving: bool = False
    """Run only the tiles in which something has moved. `motion` turns this on too."""


_DEFAULT_TILES = TileSettings()


class StreamSpec(SourceOptions):
    """One camera's or producer's frames, and what is done with them."""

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
    masks: Annotated[dict[PlainName, MaskSpec], Field(max_length=32)] = {}
    min_area: AreaLimit | None = None
    """A box that covers less of the picture is left out. One share, such as 0.5%, or one by label."""
    max_area: AreaLimit | None = None
    """A box that covers more of the picture is left out."""
    thresholds: Annotated[dict[str, Fraction], Field(max_length=1000)] = {}
    """By label, the least score that counts. Other labels have that of `*`, or the model's."""
    tiles: bool | TileSettings = False
    """Also run the model on overlapping parts of each frame, to find small objects."""
    classify: ClassifySettings | None = None
    embed: EmbedSettings | None = None
    pictures: bool = True
    """Keep a picture of each frame that has an event."""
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
    def scheduled_zones(self) -> list[str]:
        return [name for name, zone in self.zones.items() if zone.schedule]

    @property
    def tile_settings(self) -> TileSettings | None:
        return _DEFAULT_TILES if self.tiles is True else self.tiles or None

    @property
    def detection_masks(self) -> dict[str, MaskSpec]:
        return {name: mask for name, mask in self.masks.items() if mask.hides_detections}

    @property
    def motion_masks(self) -> tuple[Polygon, ...]:
        return tuple(mask.points for mask in self.masks.values() if mask.hides_motion and self.notices_motion)

    @property
    def has_moving_tiles(self) -> bool:
        """Whether only the tiles in which something has moved are run."""
        return (settings := self.tile_settings) is not None and (settings.moving or bool(self.motion))

    @property
    def notices_motion(self) -> bool:
        return bool(self.motion) or self.has_moving_tiles

    @property
    def model_stages(self) -> dict[str, ModelStage]:
        return {key: stage for key in _MODEL_STAGES if (stage := getattr(self, key))}

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model, *(stage.model for stage in self.model_stages.values()))

    @property
    def loops(self) -> bool:
        return self.delivery == "live" if self.loop is None else self.loop

    @model_validator(mode="after")
    def _some_area_is_allowed(self) -> Self:
        for label in (*labels_of(self.min_area), *labels_of(self.max_area), OTHER_LABELS):
            least, most = for_label(self.min_area, label, 0.0), for_label(self.max_area, label, 1.0)
            if least >= most:
                what = "object" if label == OTHER_LABELS else label
                limits = f"from {100 * least:g}% to {100 * most:g}% of the picture"
                raise ValueError(f"no {what} can cover {limits}; lower min_area, or raise max_area")
        return self


class SubscriptionSpec(Value):
    """Keeps the results of some streams until a reader takes them."""

    streams: str = "*"
    """A pattern over the names of the tenant's streams."""
    owner: PlainName | None = None
    """The name of the token that may read it. By default the first subscriber token to ask."""


def _image_pattern(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,254}|([A-Za-z0-9][A-Za-z0-9_.:/@-]{0,253}[:/@])?\*", text):
        raise ValueError(
            f"{text[:70]!r} is not an image; write one such as trainer:2, trainer:* or registry.example/lab/*"
        )
    return text


ImagePattern = Annotated[str, AfterValidator(_image_pattern)]


class Site(Value):
    """All that a site file declares."""

    version: Literal[1] = 1
    timezone: Annotated[str, AfterValidator(time_zone_name)] | None = None
    """Such as Europe/Berlin. Schedules go by it, and so do the hours and days of counts."""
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

    @field_validator("tenants")
    @classmethod
    def _guarantees_fit(cls, tenants: dict[str, TenantSpec]) -> dict[str, TenantSpec]:
        total = sum(each.guaranteed for each in tenants.values() if isinstance(each.guaranteed, float))
        if total > 1 + 1e-9:
            raise ValueError(f"the guarantees add up to {total:.0%}; lower them to 100% or less")
        return tenants
