"""What is counted of a stream. It outlives the lease, which ends with its connection. Pure."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.policy.streams.rates import RateMeter
from dualplane.schemas.api.status import Stages
from dualplane.schemas.api.usage import ResourceUsage
from dualplane.schemas.control.heartbeat import RECENT_S, RecentLosses
from dualplane.schemas.wire.reasons import FAULTS, SHED, short_reason
from dualplane.schemas.wire.results import OK

_MOST_SAMPLES = 256
_SUM_EVERY_S = 1.0
_SMOOTHING = 0.05
_SIZE_SMOOTHING = 0.2
_FAULT_CHARACTERS = 200
_MOVING_TILE_FRAMES = 5
_IN_MODEL_TIME = ("decode", "detect", "tiles")

FrameTimes = tuple[float, float, float, float, float, float, Mapping[str, float]]
"""When a frame was answered, and then in milliseconds: its whole time, the part of that until it arrived, the part
until it started, its decoding, and its batch's inference. Last, its seconds by stage."""


class _Count(NamedTuple):
    at_s: float
    frames: int
    ok: int
    lost: Mapping[str, int]


class RecentFrames:
    """A stream's latency, losses and time by stage, over its last frames."""

    def __init__(self) -> None:
        self.samples: deque[FrameTimes] = deque(maxlen=_MOST_SAMPLES)
        self.fault: str | None = None
        """The reason of the last frame that was bad or failed."""
        self.latency_ms: tuple[float, float] | None = None
        self.losses: RecentLosses | None = None
        self._counts: deque[_Count] = deque()

    def update(self, outcomes: Counter[str], reasons: Counter[str], deadline_s: float, now_s: float) -> None:
        """Brings `latency_ms` and `losses` up to date, if they are older than a second."""
        if self._counts and now_s - self._counts[-1].at_s < _SUM_EVERY_S:
            return
        while self.samples and now_s - self.samples[0][0] > RECENT_S:
            self.samples.popleft()
        while len(self._counts) > 1 and now_s - self._counts[1].at_s >= RECENT_S:
            self._counts.popleft()
        before = self._counts[0] if self._counts else _Count(now_s, 0, 0, {})
        all_lost = {key: count for key, count in reasons.items() if key in SHED + FAULTS}
        now = _Count(now_s, outcomes.total(), outcomes[OK], all_lost)
        self._counts.append(now)
        times_ms = sorted([sample[1] for sample in self.samples])
        self.latency_ms = (_percentile(times_ms, 0.5), _percentile(times_ms, 0.99)) if times_ms else None
        lost = {key: more for key, count in now.lost.items() if (more := count - before.lost.get(key, 0))}
        fault, frames = self.fault if lost.keys() & FAULTS else None, now.frames - before.frames
        overdue = 0.0
        if frames and times_ms and times_ms[-1] > 1000 * deadline_s:
            overdue = round(self._overdue(1000 * deadline_s) * (now.ok - before.ok) / frames, 3)
        self.losses = RecentLosses(frames=frames, lost=lost, overdue=overdue, fault=fault) if lost or overdue else None

    def stages(self) -> Stages | None:
        """Of the frames that ran. If none did, of those that were late, which have only waited."""
        if not (samples := [sample for sample in self.samples if _ran(sample)] or self.samples):
            return None
        _, whole, arrived, started, decode, infer = map(statistics.fmean, zip(*(s[:6] for s in samples), strict=True))
        stage_s = Counter[str]()
        for sample in samples:
            stage_s.update(sample[6])
        return Stages(
            frames=len(samples),
            link_ms=round(arrived, 1),
            queue_ms=round(max(started - arrived, 0.0), 1),
            decode_ms=round(decode, 1),
            infer_ms=round(infer, 1),
            rest_ms=round(max(whole - started - decode - infer, 0.0), 1),
            by_stage_ms={name: round(1000 * total_s / len(samples), 2) for name, total_s in stage_s.items()},
        )

    def _overdue(self, deadline_ms: float) -> float:
        """As a share of the frames that ran."""
        taken_ms = [sample[1] for sample in self.samples if _ran(sample)]
        return sum(each > deadline_ms for each in taken_ms) / max(len(taken_ms), 1)


def _ran(sample: FrameTimes) -> bool:
    return sample[5] > 0


def _percentile(ordered: Sequence[float], share: float) -> float:
    return round(ordered[math.ceil(share * len(ordered)) - 1], 1)


@dataclass
class QueueDelay:
    """How a live stream's frames have fared since it was last read. Waits are summed shares of the deadline."""

    frames: int = 0
    late: int = 0
    bytes: int = 0
    for_link: float = 0.0
    for_device: float = 0.0


@dataclass
class TenantTotals:
    """What one tenant has had of this worker."""

    device_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    frames: int = 0
    bytes: int = 0

    def report(self) -> ResourceUsage:
        return ResourceUsage(device_s=dict(self.device_s), frames=self.frames, bytes=self.bytes)


@dataclass
class StreamStats:
    """One stream's counters, rates and costs on this worker."""

    tenant_totals: TenantTotals = field(default_factory=TenantTotals)
    frames: int = 0
    """All that the producer had to offer, whether they were run, shed or withheld."""
    bytes: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    recent: RecentFrames = field(default_factory=RecentFrames)
    frame_bytes: float = 0.0
    batch_bytes: int = 0
    """The most bytes of images that one message of several frames has had."""
    stage_total_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    added_stage_s: dict[str, float] = field(default_factory=dict)
    """For each frame, of late: the batch stages that its model's own time does not cover."""
    added_gpu_s: float = 0.0
    """The part of those that is a GPU's own time, for the frames that a GPU ran."""
    added_frames: int = 0
    """How many frames have run with all those stages."""
    tile_runs: float | None = None
    """For each frame, of late: what its tiles take, in runs of its model. None until a frame has shown it."""
    tile_frames: int = 0
    """How many frames have shown it."""
    frame_size: tuple[int, int] | None = None
    """The source's own, of the last frame that ran."""
    extra_decode_s: float = 0.0
    """For each frame, of late: what decoding takes beyond an ordinary frame's, which is part of the model's cost."""
    all_extra_decode_s: float = 0.0
    """Summed turn by turn, so that one long image does not count all at once."""
    decoding: RateMeter = field(default_factory=lambda: RateMeter(0, 0.0))
    """Of that, in seconds a second."""
    queue_delay: QueueDelay = field(default_factory=QueueDelay)
    meter: RateMeter = field(default_factory=lambda: RateMeter(0, 0.0))
    behind_s: float = 0.0
    """How much longer a live stream's frames take to arrive than when `meter` started. It runs on the producer's time,
    or a full link would hide how much is sent, and a backlog would look like a burst."""
    has_published: bool = False
    """Since `quiet_s` was last called."""
    _published_s: float | None = None

    @property
    def fps(self) -> float:
        return self.meter.rate

    @property
    def bytes_per_s(self) -> float:
        return self.fps * self.frame_bytes

    def quiet_s(self, now_s: float) -> float | None:
        if self.has_published:
            self.has_published, self._published_s = False, now_s
        return None if self._published_s is None else round(now_s - self._published_s, 1)

    def start_at(self, fps: float, bytes_per_s: float, now_s: float) -> None:
        self.meter, self.behind_s = RateMeter(self.frames, now_s, fps), 0.0
        if fps and bytes_per_s:
            self.frame_bytes = bytes_per_s / fps

    def note_image(self, size_bytes: int) -> None:
        self.frames += 1
        self.bytes += size_bytes
        self.frame_bytes += (_SIZE_SMOOTHING if self.frame_bytes else 1.0) * (size_bytes - self.frame_bytes)

    def note_outcome(self, status: str, reason: str | None, frames: int = 1) -> None:
        self.outcomes[status] += frames
        if status != OK:
            self.reasons[short := short_reason(status, reason)] += frames
            if short in FAULTS:
                self.recent.fault = reason and reason[:_FAULT_CHARACTERS]

    def set_added_stages(self, names: Iterable[str]) -> None:
        before = self.added_stage_s
        self.added_stage_s = {name: before.get(name, 0.0) for name in names if name not in _IN_MODEL_TIME}
        self.added_frames = self.added_frames if self.added_stage_s.keys() <= before.keys() else 0
        self.added_gpu_s = self.added_gpu_s if self.added_stage_s else 0.0

    def note_added_stages(self, stage_s: Mapping[str, float], gpu_s: Mapping[str, float]) -> None:
        """At first these are plain means, or a new stage would count for too little."""
        self.added_frames += 1
        weight = max(_SMOOTHING, 1 / self.added_frames)
        for name, mean_s in self.added_stage_s.items():
            self.added_stage_s[name] += weight * (stage_s.get(name, 0.0) - mean_s)
        if gpu_s:
            added_s = sum(gpu_s.get(name, 0.0) for name in self.added_stage_s)
            self.added_gpu_s += weight * (added_s - self.added_gpu_s)

    def note_tiles(self, runs: float) -> None:
        """At first it is the plain mean, or the first frame would count for many."""
        self.tile_frames = 1 if self.tile_runs is None else self.tile_frames + 1
        before = self.tile_runs or 0.0
        self.tile_runs = before + max(_SMOOTHING, 1 / self.tile_frames) * (runs - before)

    def known_tile_runs(self, *, are_moving: bool) -> float | None:
        """One frame says little of moving tiles, since the first runs them all."""
        if self.tile_runs is None or (are_moving and self.tile_frames < _MOVING_TILE_FRAMES):
            return None
        return round(self.tile_runs, 1)

    def note_decoding(self, extra_s: float) -> None:
        self.extra_decode_s += _SMOOTHING * (extra_s - self.extra_decode_s)

    def measure_rates(self, now_s: float) -> None:
        self.meter.update(self.frames, now_s - self.behind_s)
        self.decoding.update(self.all_extra_decode_s, now_s)

    def placement_costs(self, declared_fps: float | None) -> dict[str, float]:
        """By stage. Placement multiplies them by the stream's rate, so decoding must not come to more than the stream
        gets, or images that are mostly shed would seem to fill the worker.
        """
        decode_s = round(min(self.extra_decode_s, self.decoding.rate / max(self.fps, declared_fps or 1.0)), 3)
        return ({"decode": decode_s} if decode_s else {}) | self.added_stage_s

    def take_queue_delay(self) -> QueueDelay:
        delay, self.queue_delay = self.queue_delay, QueueDelay()
        return delay
