"""How a stream's frames have fared in the last seconds. A frame costs one append, and the sums wait. Pure."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dualplane.schemas.api.status import Stages
from dualplane.schemas.control.heartbeat import RECENT_S, RecentLosses
from dualplane.schemas.wire.reasons import FAULTS, SHED

_MOST_SAMPLES = 256
_SUM_EVERY_S = 1.0

FrameTimes = tuple[float, float, float, float, float, float, Mapping[str, float]]
"""When a frame was answered, and then in milliseconds: its whole time, the part of that until it arrived, the part
until it started, its decoding, and its batch's inference. Last, its seconds by stage."""


class _Count(NamedTuple):
    at_s: float
    frames: int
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
        before = self._counts[0] if self._counts else _Count(now_s, 0, {})
        now = _Count(now_s, outcomes.total(), {key: count for key, count in reasons.items() if key in SHED + FAULTS})
        self._counts.append(now)
        times_ms = sorted([sample[1] for sample in self.samples])
        self.latency_ms = (_percentile(times_ms, 0.5), _percentile(times_ms, 0.99)) if times_ms else None
        lost = {key: more for key, count in now.lost.items() if (more := count - before.lost.get(key, 0))}
        overdue = self._overdue(1000 * deadline_s) if times_ms and times_ms[-1] > 1000 * deadline_s else 0.0
        if lost or overdue:
            fault = self.fault if lost.keys() & FAULTS else None
            self.losses = RecentLosses(frames=now.frames - before.frames, lost=lost, overdue=overdue, fault=fault)
        else:
            self.losses = None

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
        return round(sum(_ran(sample) and sample[1] > deadline_ms for sample in self.samples) / len(self.samples), 3)


def _ran(sample: FrameTimes) -> bool:
    return sample[5] > 0


def _percentile(ordered: Sequence[float], share: float) -> float:
    return round(ordered[math.ceil(share * len(ordered)) - 1], 1)
