"""Tells the producers of live streams to slow down while their tenant cannot be given all that they send."""

import asyncio
import math
import statistics
from collections.abc import Callable, Iterable

from dualplane.policy.placement.lanes import total_capacity
from dualplane.policy.streams.overload import ALLOWANCE_LASTS_S, UNLIMITED_FPS, has_risen_sharply
from dualplane.runtime.data.brokers import DataPlanes, lanes_of
from dualplane.runtime.service.timing import now_s, until_next_tick_s
from dualplane.schemas.codec import encode
from dualplane.schemas.wire.frames import Allowance
from dualplane.schemas.wire.reasons import SLOWED
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.pipeline import Pipeline
from dualplane.worker.scheduling.rate_allocator import Headroom, RateAllocator, RateLimit
from dualplane.worker.streams.active_stream import ActiveStream

_PERIOD_S = 0.5


class BackpressureSender:
    """Sends allowances through the broker, so they work with the control plane down, and for any tenant."""

    def __init__(
        self, pipeline: Pipeline, allocator: RateAllocator, planes: DataPlanes, on_delay: Callable[[], None]
    ) -> None:
        self.rates: dict[ActiveStream, RateLimit] = {}
        self.waits_s = (0.0, 0.0)
        self._pipeline = pipeline
        self._planes = planes
        self._on_delay = on_delay
        self._allocator = allocator
        self._sent: dict[ActiveStream, tuple[float, float]] = {}

    async def run(self) -> None:
        while True:
            since_s, busy_s = now_s(), self._pipeline.meter.worked_s(now_s())
            await asyncio.sleep(until_next_tick_s(_PERIOD_S))
            self._decide(now_s() - since_s, self._pipeline.meter.worked_s(now_s()) - busy_s)
            # One that was slowed, here or before a move, is told that it is over rather than left to wait for that.
            live = {
                stream: self.rates[stream].fps if stream in self.rates else UNLIMITED_FPS
                for stream in self._pipeline.routes
                if stream.spec.delivery == "live"
                and (stream in self.rates or stream in self._sent or stream.stats.reasons[SLOWED])
            }
            self._sent = {stream: sent for stream, sent in self._sent.items() if stream in live}
            await asyncio.gather(*(self._send(stream, fps) for stream, fps in live.items()))

    def _decide(self, elapsed_s: float, busy_s: float) -> None:
        pipeline = self._pipeline
        costs = {stream: _frame_cost(stream, route.plan.model) for stream, route in pipeline.routes.items()}
        headroom = Headroom(max(1 - busy_s / elapsed_s, 0.0), total_capacity(lanes_of(self._planes)))
        before_s, self.waits_s = self.waits_s, _waits_s(costs)
        if has_risen_sharply(before_s, self.waits_s):
            self._on_delay()
        self.rates = self._allocator.allocate(costs, pipeline.fair_queue.quotas, headroom, now_s())
        for stream in costs:
            # A lossless producer is never told: its frames are taken more slowly, and wait on the broker.
            rate = self.rates.get(stream) if stream.spec.delivery == "lossless" else None
            stream.token_bucket.fps = rate.fps if rate else math.inf

    async def _send(self, stream: ActiveStream, fps: float) -> None:
        sent_fps, sent_s = self._sent.get(stream, (math.inf, 0.0))
        needs_renewal = fps < UNLIMITED_FPS and now_s() - sent_s > ALLOWANCE_LASTS_S / 3
        is_due = needs_renewal or not math.isclose(fps, sent_fps, rel_tol=0.03)
        if is_due and (route := self._pipeline.routes.get(stream)) and stream.newest_run:
            self._sent[stream] = (fps, now_s())
            await route.checkpointer.consumer.send_feedback(encode(Allowance(run=stream.newest_run, fps=fps)))


def _waits_s(streams: Iterable[ActiveStream]) -> tuple[float, float]:
    waits_s = [
        (stream.spec.deadline * delay.for_device / delay.frames, stream.spec.deadline * delay.for_link / delay.frames)
        for stream in streams
        if (delay := stream.stats.queue_delay).frames
    ]
    device_s, link_s = (round(statistics.median_low(each), 2) for each in zip(*waits_s or [(0.0, 0.0)], strict=True))
    return device_s, link_s


def _frame_cost(stream: ActiveStream, model: LoadedModel) -> float:
    """The share of the worker that one frame a second takes."""
    extra_s = stream.stats.extra_decode_s + sum(stream.stats.added_stage_s.values())
    return 1 / model.frames_per_s(extra_s, stream.stats.added_gpu_s, stream.runs)
