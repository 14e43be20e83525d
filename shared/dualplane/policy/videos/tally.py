"""Counts the frames and events in a video job's log, and knows where the job can go on."""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

from pydantic import BaseModel, Field

from dualplane.schemas.api.jobs import Count, Grouping
from dualplane.schemas.codec import Message
from dualplane.schemas.control.jobs import FilePosition, Segment, VideoPlan
from dualplane.schemas.local_times import local_time, time_zone
from dualplane.schemas.wire.results import OK, STILL, Event

_PERIOD_S = 900
"""Every time zone's hours start on a quarter."""
_QUIET_S = 300.0
"""No track or visit outlasts so long a time without a detection."""
_DIRECTIONS = ("left_to_right", "right_to_left")


class _Key(NamedTuple):
    file: int
    period: int | None
    label: str
    line: str | None
    direction: str | None
    zone: str | None


class _Place(BaseModel):
    file: str | None = None
    offset_s: float = 0.0


class _Anything(BaseModel):
    """A detection, of which only the presence counts."""


class _Line(BaseModel):
    status: str
    captured_at: float | None = None
    meta: _Place = _Place()
    detections: list[_Anything] = []
    events: list[Event] = []
    muted: list[Event] = []


class TallyState(Message):
    """A tally of the start of a log, saved so that only the rest has to be read."""

    kind: ClassVar[str] = "tally"
    size_bytes: int = 0
    frames: list[int] = Field(default_factory=list)
    failed_frames: int = 0
    counts: list[tuple[_Key, int]] = []
    blank: FilePosition = FilePosition()
    seen_s: float = 0.0
    is_empty: bool = True


class Tally:
    """Takes each line of the log once, in order."""

    def __init__(self, plan: VideoPlan, saved: TallyState) -> None:
        self.plan = plan
        self.size_bytes = saved.size_bytes
        self.frames = list(saved.frames)
        """Of each file, up to the last that has a line."""
        self.lines = sum(self.frames)
        self.failed_frames = saved.failed_frames
        self.blank = saved.blank
        """The latest start of a file at which nothing was being tracked. From there, a replay gives the same events."""
        self._numbers = {each.name: number for number, each in enumerate(plan.segments)}
        self._counts = Counter(dict(saved.counts))
        self._totals = Counter[tuple[str | None, ...]]()
        for key, count in saved.counts:
            self._totals[key.line, key.direction, key.zone] += count
        self._seen_s, self._is_empty = saved.seen_s, saved.is_empty

    @classmethod
    def empty(cls, plan: VideoPlan) -> Self:
        return cls(plan, TallyState())

    def state(self) -> TallyState:
        return TallyState(
            size_bytes=self.size_bytes,
            frames=self.frames,
            failed_frames=self.failed_frames,
            counts=list(self._counts.items()),
            blank=self.blank,
            seen_s=self._seen_s,
            is_empty=self._is_empty,
        )

    @property
    def position(self) -> FilePosition:
        """The start of the last file that has a line."""
        return (
            FilePosition(file=len(self.frames) - 1, frame=self.lines - self.frames[-1]) if self.frames else self.blank
        )

    def add(self, text: bytes) -> None:
        line = _Line.model_validate_json(text)
        number = self._numbers.get(line.meta.file or "", 0)
        segment = self.plan.segments[number]
        if number >= len(self.frames):
            self._begin(number, segment)
        self.frames[number] += 1
        self.lines, self.size_bytes = self.lines + 1, self.size_bytes + len(text)
        self.failed_frames += line.status not in (OK, STILL)
        if line.status != STILL:
            self._is_empty = line.status == OK and not line.detections
        if line.events or line.muted or not self._is_empty:
            self._seen_s = segment.start_s + line.meta.offset_s
        period = None if line.captured_at is None else int(line.captured_at // _PERIOD_S)
        for event in (*line.events, *line.muted):
            if event.type in ("cross", "enter"):
                self._counts[_Key(number, period, event.label or "", event.line, event.direction, event.zone)] += 1
                self._totals[event.line, event.direction, event.zone] += 1

    def totals(self) -> list[Count]:
        """Of every line and zone, even if nothing was counted there."""
        return [
            Count(line=line, direction=direction, zone=zone, count=self._totals[line, direction, zone])
            for line, direction, zone in _regions(self.plan)
        ]

    def grouped(self, by: Grouping) -> list[Count]:
        """Only where something was counted. Times are in the job's time zone."""
        zone, counts = time_zone(self.plan.timezone), Counter[tuple[str | None, ...]]()
        order = sorted(self._counts, key=lambda key: (key.period is None, key.period or 0) if by != "file" else key[:1])
        for key in order:
            if by == "file" or by == "label":
                group = self.plan.segments[key.file].name if by == "file" else key.label
            elif key.period is None:
                group = "unknown"
            else:
                hour = local_time(key.period * _PERIOD_S, zone).replace(minute=0)
                group = hour.isoformat(" ", "minutes") if by == "hour" else hour.date().isoformat()
            counts[group, key.line, key.direction, key.zone] += self._counts[key]
        return [
            Count(group=group, line=line, direction=direction, zone=region, count=count)
            for (group, line, direction, region), count in counts.items()
        ]

    def _begin(self, number: int, segment: Segment) -> None:
        is_new = not self.frames or self.plan.segments[len(self.frames) - 1].recording != segment.recording
        quiet_s = _QUIET_S + self.plan.cooldown_s  # A replay knows of no earlier alarm.
        if is_new or (self._is_empty and segment.start_s - self._seen_s > quiet_s):
            self.blank = FilePosition(file=number, frame=self.lines)
        if is_new:
            self._seen_s, self._is_empty = 0.0, True
        self.frames += [0] * (number + 1 - len(self.frames))


def _regions(plan: VideoPlan) -> Iterator[tuple[str | None, str | None, str | None]]:
    yield from ((line, direction, None) for line in plan.lines for direction in _DIRECTIONS)
    yield from ((None, None, zone) for zone in plan.zones)
