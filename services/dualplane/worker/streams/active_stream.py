"""A stream while this worker holds its lease, and its frames and messages on their way through the worker. Pure."""

import math
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from typing import Any, NamedTuple

from dualplane.policy.batching.fair_queue import jobs_payer
from dualplane.schemas.names import is_internal, job_of, tenant_of
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.frames import FrameHeader
from dualplane.schemas.wire.results import BAD_FRAME, DROPPED, LATE, OK, Event, Gap, Result, Timings
from dualplane.worker.stages.base import BatchFrame, TrackerInput
from dualplane.worker.telemetry.stream_stats import StreamStats

_WINDOW_S = 30.0
_BURST_S = 0.25


class SenderClock:
    """Reads a producer's time stamps on the worker's clock, even when one of the two clocks is wrong.

    It takes the quickest recent arrival as instant, so that whatever is slower counts as waiting. The window moves with
    the producer's clock, so that a worker that was frozen still knows how old the frames are that it wakes up to.
    """

    def __init__(self, assumed_offset_s: float) -> None:
        """The assumption holds until a frame arrives that did not have to wait for us."""
        self.offset_s = assumed_offset_s
        self._lags: deque[tuple[float, float]] = deque()
        """Each `(sent_at, lag)` that could yet become the window's least."""

    def observe(self, sent_at: float, arrived_s: float) -> None:
        lag_s = arrived_s - sent_at
        while self._lags and self._lags[-1][1] >= lag_s:
            self._lags.pop()
        # One sample a second is enough to follow a drift, and bounds the window's size.
        if not self._lags or abs(sent_at - self._lags[-1][0]) >= 1:
            self._lags.append((sent_at, lag_s))
        while abs(sent_at - self._lags[0][0]) > _WINDOW_S:
            self._lags.popleft()
        self.offset_s = self._lags[0][1]


class TokenBucket:
    """Limits how many of a lossless stream's frames the worker starts each second."""

    def __init__(self) -> None:
        self.fps = math.inf
        self._tokens = 0.0
        self._filled_s = 0.0

    def has_token(self, now_s: float) -> bool:
        if self.fps == math.inf:
            return True
        self._tokens = min(self._tokens + (now_s - self._filled_s) * self.fps, 1 + _BURST_S * self.fps)
        self._filled_s = now_s
        return self._tokens >= 1

    def take(self) -> None:
        self._tokens = max(self._tokens - 1, 0.0)


class Snapshot(NamedTuple):
    """An image and its final result, from which a preview is made."""

    image: bytes
    result: Result
    arrived_s: float


@dataclass(eq=False, slots=True)
class LastImage:
    """The newest image of a stream that ran here, through any broker. It outlasts a lease that is taken again."""

    image: bytes | None = None
    result: Result | None = None
    picture: str | None = None
    """The id of a picture of it, once a broker has one. That may be an earlier owner's, whose image we never had."""
    number: int = -1
    """The tracker's, for the last frame that it is known to show."""
    is_reviewed: bool = False
    """A `still` frame has followed it."""


class ActiveStream:
    """What scheduling knows of a stream: its settings, who pays for it, and the frames that wait for a device."""

    def __init__(self, name: str, spec: StreamSpec, stats: StreamStats, last_image: LastImage | None = None) -> None:
        self.name = name
        self.spec = spec
        self.timezone: tzinfo = UTC
        self.stats = stats
        self.tenant = tenant_of(name)
        self.is_video_job = bool(job_of(name))
        self.is_internal = is_internal(name)
        self.payer = jobs_payer(self.tenant) if self.is_video_job else self.tenant
        self.waiting: deque[PendingFrame] = deque()
        self.held = 0
        """Frames that have been read from their messages, and not yet answered."""
        self.arrived_bytes = 0
        """Of the frames that have come since `WaitingLimits` last looked."""
        self.served_s = 0.0
        self.long_turn_s = -math.inf
        """When its last turn ended that was mostly decoding."""
        self.token_bucket = TokenBucket()
        self.newest_run: str | None = None
        self.watched = False
        self.snapshot: Snapshot | None = None
        """Its newest frame that has not been previewed. It is kept unwatched too, so a viewer need not wait for one."""
        self.takes_pictures = False
        self.last_image = last_image or LastImage()

    def allow_pictures(self, *, by_tenant: bool) -> None:
        self.takes_pictures = by_tenant and self.spec.pictures and not self.is_internal
        if not self.takes_pictures:
            self.last_image.image = self.last_image.picture = None

    @property
    def runs(self) -> float:
        """What a frame takes, in runs of its model. Until that is measured, it may have all its tiles."""
        if (settings := self.spec.tile_settings) is None:
            return 1.0
        return 1.0 + (settings.max_tiles if self.stats.tile_runs is None else self.stats.tile_runs)

    def result_for(self, frame: FrameHeader, status: str, **fields: Any) -> Result:
        """A change in the camera's state is passed on whatever becomes of the frame that carried it."""
        events = []
        if (origin := frame.origin) and origin.camera_state:
            events.append(Event(type="camera", state=origin.camera_state, reason=origin.reason))
        return Result(
            stream=self.name,
            run=frame.run,
            seq=frame.seq,
            leg=frame.leg,
            status=status,
            captured_at=frame.captured_at,
            frozen=origin is not None and origin.frozen,
            meta=frame.meta | fields.pop("meta", {}),
            events=events,
            **fields,
        )


@dataclass(eq=False, slots=True)
class PendingDelivery:
    """A frame or other message from the broker that has not been acknowledged, and the outcomes that it has given."""

    tag: int | None
    """None for the outcomes that came with the last owner's checkpoint."""
    outcomes: list[Result | Gap] = field(default_factory=list)
    done: bool = False
    unsaved: bool = False
    """Its outcomes are final, and may be published only once a checkpoint has them."""
    redelivered: bool = False
    ends_message: bool = True
    """The frames of a batch share a tag, which is acknowledged only with the last of them."""
    is_last: bool = False
    is_left_over: bool = False
    to_track: TrackerInput | None = None
    """This and the two above are passed on to the `OrderedFrame`."""
    stage_s: dict[str, float] = field(default_factory=dict)
    image: bytes | None = None
    """For a preview: kept until the result is final, and so has its track ids."""
    image_arrived_s: float = 0.0
    own_image: bytes | None = None
    """The frame's image as it came, kept until it is known whether the frame has an event."""


@dataclass
class SlowDecoding:
    """How far a frame has got whose image is decoded in a child process, over as many turns as that takes."""

    is_huge: bool = False
    data: BatchFrame | None = None
    stages_done: int = 0
    preview: bytes | None = None


@dataclass(eq=False, slots=True)
class PendingFrame:
    """A frame that needs an outcome."""

    stream: ActiveStream
    delivery: PendingDelivery
    message: FrameHeader
    image: bytes
    arrived_s: float
    clock: SenderClock
    maybe_poison: bool = False
    """Workers have died while they held it, so it is run alone."""
    was_backlogged: bool = False
    """It waited on the broker for those before it to be run, and not for the link."""
    is_inherited: bool = False
    """It was waiting when this worker took the stream, so its wait says nothing about this worker."""
    taken_s: float = 0.0
    """Its part of its batch."""
    gpu_s: float = 0.0
    """The part of that which was a GPU's own time, until it has been charged."""
    extra_decode_s: float = 0.0
    """Beyond what an ordinary frame takes, over all its turns."""
    slow: SlowDecoding | None = None
    has_started: bool = False
    holds_process: bool = False
    """A child process is decoding it, so it is finished however late it gets."""
    is_deferred: bool = False
    """Its turn has ended without an outcome, and it goes back to wait for another."""

    @property
    def is_huge(self) -> bool:
        return self.slow is not None and self.slow.is_huge

    @property
    def must_run_alone(self) -> bool:
        """A slow image is decoded first, beside other work: a child process cannot take the worker with it."""
        return self.maybe_poison and (not self.slow or bool(self.slow.data and self.slow.data.resized))

    @property
    def sent_s(self) -> float:
        return self.message.sent_at + self.clock.offset_s

    @property
    def deadline_s(self) -> float:
        return self.sent_s + self.stream.spec.deadline

    @property
    def transit_s(self) -> float:
        return 0.0 if self.was_backlogged else max(self.arrived_s - self.sent_s, 0.0)

    def note_time(self, timings: Timings, now_s: float) -> None:
        whole_ms, transit_ms = 1000 * max(now_s - self.sent_s, 0.0), 1000 * self.transit_s
        parts = (timings.queue_ms, timings.decode_ms, timings.infer_ms, self.delivery.stage_s)
        self.stream.stats.recent.samples.append((now_s, whole_ms, transit_ms, *parts))

    def finish(self, result: Result) -> None:
        stream, stats, size = self.stream, self.stream.stats, len(self.image)
        self.delivery.outcomes.append(result)
        self.delivery.done = True
        if result.status == OK:
            self.delivery.image = self.slow.preview if self.slow else self.image
            self.delivery.image_arrived_s = self.arrived_s
        if stream.takes_pictures and result.status not in (BAD_FRAME, DROPPED):
            self.delivery.own_image = self.image
        if result.status != LATE:
            stats.note_decoding(self.extra_decode_s)
        stats.note_outcome(result.status, result.reason)
        stats.tenant_totals.bytes += size  # Only now, since a move hands waiting frames back.
        if result.timings and stream.spec.delivery == "live" and not self.is_inherited:
            delay, transit_s = stats.queue_delay, self.transit_s
            delay.frames += 1
            delay.late += result.status == LATE
            delay.bytes += size
            delay.for_link += min(transit_s / stream.spec.deadline, 1.0)
            delay.for_device += min(max(result.timings.queue_ms / 1000 - transit_s, 0.0) / stream.spec.deadline, 1.0)
