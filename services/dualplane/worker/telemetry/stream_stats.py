"""What is counted of a stream. It outlives a flow, which ends with its connection. Pure."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dualplane.policy.streams.rates import RateMeter
from dualplane.schemas.api.usage import ResourceUsage
from dualplane.schemas.wire.reasons import FAULTS, short_reason
from dualplane.schemas.wire.results import OK
from dualplane.worker.telemetry.recent import Recent

_SMOOTHING = 0.05
_SIZE_SMOOTHING = 0.2
_FAULT_CHARACTERS = 200


@dataclass
class QueueDelay:
    """How a live stream's frames have fared since it was last read. Waits are summed shares of the deadline."""

    frames: int = 0
    late: int = 0
    bytes: int = 0
    for_link: float = 0.0
    for_device: float = 0.0


@dataclass
class Spent:
    """What one tenant has had of this worker."""

    device_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    frames: int = 0
    bytes: int = 0

    def report(self) -> ResourceUsage:
        return ResourceUsage(device_s=dict(self.device_s), frames=self.frames, bytes=self.bytes)


@dataclass
class StreamStats:
    spent: Spent = field(default_factory=Spent)
    """Its tenant's."""
    frames: int = 0
    """All that the producer had to offer, whether they were run, shed or withheld."""
    bytes: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    recent: Recent = field(default_factory=Recent)
    frame_bytes: float = 0.0
    second_stage_s: float = 0.0
    """For each frame, of late."""
    extra_decode_s: float = 0.0
    """Likewise: what decoding takes beyond an ordinary frame's, which is part of the model's cost."""
    all_extra_decode_s: float = 0.0
    """Summed turn by turn, so that one long image does not count all at once."""
    decoding: RateMeter = field(default_factory=lambda: RateMeter(0, 0.0))
    """Of that, in seconds a second."""
    strain: QueueDelay = field(default_factory=QueueDelay)
    meter: RateMeter = field(default_factory=lambda: RateMeter(0, 0.0))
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
        self.meter = RateMeter(self.frames, now_s, fps)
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

    def note_second_stage(self, taken_s: float) -> None:
        self.second_stage_s += _SMOOTHING * (taken_s - self.second_stage_s)

    def note_decoding(self, extra_s: float) -> None:
        self.extra_decode_s += _SMOOTHING * (extra_s - self.extra_decode_s)

    def measure_rates(self, now_s: float) -> None:
        self.meter.update(self.frames, now_s)
        self.decoding.update(self.all_extra_decode_s, now_s)

    def placed_decode_s(self, declared_fps: float | None) -> float:
        """For placement, which multiplies it by the stream's rate. That must not come to more than the stream gets, or
        images that are mostly shed would seem to fill the worker.
        """
        return round(min(self.extra_decode_s, self.decoding.rate / max(self.fps, declared_fps or 1.0)), 3)

    def take_strain(self) -> QueueDelay:
        strain, self.strain = self.strain, QueueDelay()
        return strain
