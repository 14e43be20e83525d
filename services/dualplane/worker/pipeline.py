"""The path of a frame through the worker: to a device, back into order, through the ordered stages, and out."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.policy.batching.splitting import SlotOffer, Splitter
from dualplane.policy.streams.audiences import audiences
from dualplane.runtime.data.plane import DataPlane
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s, wait_until
from dualplane.schemas.control.messages import Readers
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.checkpoint import PoisonFrameRecord
from dualplane.schemas.wire.results import DROPPED, FAILED, LATE, SHED_BY_WORKER, Gap, Result, Timings
from dualplane.worker.executor import BatchExecutor, milliseconds
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.models.watchdog import Watchdog
from dualplane.worker.scheduling.batching import (
    Backlogs,
    DueTime,
    WaitingLimits,
    earliest_deadline,
    shed_late,
    take_batch,
)
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.scheduling.meter import Meter
from dualplane.worker.scheduling.rate_allocator import RateAllocator
from dualplane.worker.stages.base import StagePlan
from dualplane.worker.streams.active_stream import ActiveStream, PendingFrame
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.publisher import ResultPublisher
from dualplane.worker.streams.reorder_buffer import ReorderBuffer
from dualplane.worker.telemetry.outcome_reporter import OutcomeReporter

log = logging.getLogger(__name__)

_PUBLISH_TIMEOUT_S = 5.0
_RETRY_DISPATCH_S = 0.01
_TILE_COST_KEYS = ("tiles", "motion", "max_side", "model", "source")
_MOST_DEATHS = 2  # One could be a coincidence.


class SchedulingPolicy(NamedTuple):
    """How a worker shares itself between streams and tenants. Benchmarks replace the defaults, for comparison."""

    fair_queue: Callable[[], FairQueue] = FairQueue
    """Which tenants may run frames next."""
    due_s: DueTime = earliest_deadline
    """Which of their streams goes first."""
    rate_allocator: Callable[[], RateAllocator] = RateAllocator
    """Which streams must slow down."""
    splitter: type[Splitter] = Splitter
    """Which device takes how many frames."""


DEFAULT_SCHEDULING = SchedulingPolicy()


class Route(NamedTuple):
    """What a stream's frames pass through, in that order."""

    plan: StagePlan
    buffer: ReorderBuffer
    checkpointer: Checkpointer
    publisher: ResultPublisher


class Pipeline:
    """Keeps the devices busy. Frames bypass the worker's mailbox, since they must not delay a command."""

    def __init__(
        self,
        worker: str,
        devices: Devices,
        spawn: Spawn,
        watchdog: Watchdog,
        policy: SchedulingPolicy,
        reporter: OutcomeReporter,
    ) -> None:
        self.routes: dict[ActiveStream, Route] = {}
        self.decoding = DecodingPool(sum(device.slots for device in devices.reports()))
        self.executor = BatchExecutor(worker, devices, watchdog, self.decoding)
        self.fair_queue = policy.fair_queue()
        self.waiting_limits = WaitingLimits()
        self.meter = Meter(devices.reports(), self.fair_queue)
        self._splitter = devices.splitter
        self._take_batch = partial(take_batch, can_decode=self.decoding.has_room, due_s=policy.due_s)
        self._spawn = spawn
        self._reporter = reporter
        self._tenants_without_pictures: Collection[str] = ()
        self._publishers: dict[tuple[DataPlane, str, Delivery], ResultPublisher] = {}
        self._readers: dict[str, Readers | None] | None = None
        self._audience_of = audiences(None)
        self._ready: dict[ActiveStream, LoadedModel] = {}
        self._backlogs = Backlogs()
        self._dispatch_due = False
        self._retry: asyncio.TimerHandle | None = None
        self._is_running_alone = False

    def attach(self, plan: StagePlan, buffer: ReorderBuffer, checkpointer: Checkpointer, plane: DataPlane) -> None:
        """Also switches an attached stream to other settings or models."""
        stream = buffer.stream
        if any(getattr(stream.spec, key) != getattr(plan.spec, key) for key in _TILE_COST_KEYS):
            stream.stats.tile_runs = None
        stream.spec, stream.timezone = plan.spec, plan.timezone
        stream.allow_pictures(by_tenant=stream.tenant not in self._tenants_without_pictures)
        self._reporter.start(stream)
        stream.stats.set_added_stages(stage.name for stage in plan.stages)
        key = (plane, stream.tenant, stream.spec.delivery)
        if key not in self._publishers:
            self._publishers[key] = ResultPublisher(*key, lambda name: self._audience_of(name), self._note_published)
            self._spawn(self._publishers[key].run())
        self.routes[stream] = Route(plan, buffer, checkpointer, self._publishers[key])
        self._size_batches()
        self.wake(stream)

    def detach(self, stream: ActiveStream) -> None:
        self.routes.pop(stream, None)
        self._ready.pop(stream, None)
        self.decoding.release_all(stream)
        self._reporter.end(stream)
        self._size_batches()

    def set_readers(self, readers: dict[str, Readers | None] | None) -> None:
        if readers != self._readers:
            self._readers, self._audience_of = readers, audiences(readers)

    def forbid_pictures(self, tenants: Collection[str]) -> None:
        """For these tenants, and no others."""
        if tenants != self._tenants_without_pictures:
            self._tenants_without_pictures = tenants
            for stream in self.routes:
                stream.allow_pictures(by_tenant=stream.tenant not in tenants)

    def wake(self, stream: ActiveStream) -> None:
        """The stream has accepted a message."""
        if stream not in self.routes:
            return
        self.advance(stream)
        self._ready[stream] = self.routes[stream].plan.model
        for frame in self.waiting_limits.shed(stream, self._ready):
            self.executor.finish(frame, self.routes[frame.stream].plan, DROPPED, reason=SHED_BY_WORKER)
            self.advance(frame.stream)
        if not self._dispatch_due and self._splitter.has_free_slot:
            # Not at once, so that frames that came in one read from the socket share a batch.
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def advance(self, stream: ActiveStream) -> None:
        """Runs the ordered stages on the frames whose turn has come, and offers what is final to the publisher."""
        if route := self.routes.get(stream):
            for delivery in route.buffer.take_in_order():
                route.buffer.results.finalize(delivery)
            route.publisher.offer(route.buffer.results, route.checkpointer)

    def _note_published(self, stream: ActiveStream, outcomes: list[Result | Gap]) -> None:
        self._reporter.note_published(stream, outcomes)
        if (route := self.routes.get(stream)) and (route.buffer.read_more() or route.buffer.has_finished):
            self.wake(stream)

    def _size_batches(self) -> None:
        tightest_s = min((each.spec.deadline for each in self.routes if each.spec.delivery == "live"), default=math.inf)
        most: dict[LoadedModel, int] = {}
        for plan, *_ in self.routes.values():
            most[plan.model] = max(most.get(plan.model, 1), plan.max_batch)
        for model, frames in most.items():
            for device, speed in model.speeds.items():
                speed.allow_for(tightest_s)
                speed.limit_to(max(frames, model.replicas[device].model.max_batch))

    def _dispatch(self) -> None:
        self._dispatch_due = False
        if self._retry:
            self._retry.cancel()
        while self._splitter.has_free_slot and not self._is_running_alone and self._shed():
            if stream := next((each for each in self._ready if each.waiting[0].must_run_alone), None):
                if self._splitter.is_idle:
                    self._start_alone(self.routes[stream], stream.waiting.popleft())
                return
            now = now_s()
            yielding = self.executor.spacing.yielding(now)
            if not (taken := self._take_batch(self._ready, self.fair_queue, self._splitter, now, yielding=yielding)):
                # The frames wait for credit, a process or a faster device, which may take longer than expected.
                self._retry = asyncio.get_running_loop().call_later(_RETRY_DISPATCH_S, self._dispatch)
                return
            model, offer, frames = taken
            if frames[0].slow:
                self.decoding.reserve(frames[0])
            batch = {frame: self.routes[frame.stream].plan for frame in frames}
            self._occupy(offer, model, frames, partial(self._run, batch, offer.device))

    def _shed(self) -> bool:
        """Answers the frames that are too late, and says whether any are left to run."""
        now = now_s()
        backlogged = self._backlogs.lasting(self._ready, now)
        for stream, model in list(self._ready.items()):
            for frame, reason in shed_late(stream, model.quickest_s, now, is_backlogged=stream.payer in backlogged):
                timings = Timings(queue_ms=milliseconds(now - frame.sent_s))
                frame.note_time(timings, now)
                self.executor.finish(frame, self.routes[stream].plan, LATE, reason=reason, timings=timings)
                self.advance(stream)
            if not stream.waiting:
                del self._ready[stream]
        return bool(self._ready)

    def _occupy(
        self, offer: SlotOffer, model: LoadedModel, frames: Sequence[PendingFrame], work: Callable[[], Awaitable[None]]
    ) -> None:
        async def work_then_dispatch() -> None:
            await work()
            self.meter.finish(offer.device, model, frames, now_s())
            self._splitter.finish(chunk)
            self._is_running_alone = False
            for frame in frames:
                if frame.is_deferred and (route := self.routes.get(frame.stream)):
                    frame.is_deferred, frame.taken_s = False, 0.0
                    route.buffer.put_back(frame)
                    self._ready[frame.stream] = route.plan.model
                elif frame.slow:
                    self.decoding.release(frame)
            self._dispatch()

        self.meter.start(frames, now_s())
        chunk = self._splitter.start(offer, round(sum(frame.stream.runs for frame in frames)))
        self._spawn(work_then_dispatch())

    def _start_alone(self, route: Route, frame: PendingFrame) -> None:
        self._is_running_alone = True
        offer = next(self._splitter.offers(route.plan.model.speeds, 1, now_s()))
        self._occupy(offer, route.plan.model, [frame], partial(self._run_alone, route, frame, offer.device))

    async def _run_alone(self, route: Route, frame: PendingFrame, device: str) -> None:
        """With nothing else running, so that if this worker dies too, the next one knows what of."""
        stream, results, run, seq = frame.stream, route.buffer.results, frame.message.run, frame.message.seq
        deaths = record.deaths if (record := results.poison) and (record.run, record.seq) == (run, seq) else 0
        if deaths >= _MOST_DEATHS:
            log.error("gave up on frame %d of %s", seq, stream.name, extra={"stream": stream.name})
            reason = f"it killed or hung {deaths} workers that ran it alone"
            self.executor.finish(frame, route.plan, FAILED, reason=reason)
            self.advance(stream)
            # Or the next such frame could overwrite its record and kill us before this outcome is out.
            lost = route.checkpointer.consumer.lost
            await wait_until(lambda: not results.unpublished or lost.is_set(), _PUBLISH_TIMEOUT_S)
            return
        results.poison = PoisonFrameRecord(run=run, seq=seq, deaths=deaths + 1)
        await route.checkpointer.save()
        await self._run({frame: route.plan}, device)
        results.poison, frame.maybe_poison = None, False
        await route.checkpointer.save()

    async def _run(self, batch: dict[PendingFrame, StagePlan], device: str) -> None:
        await self.executor.run(batch, device)
        for stream in dict.fromkeys(frame.stream for frame in batch):
            self.advance(stream)
