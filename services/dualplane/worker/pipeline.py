"""The path of a frame through the worker: keeps every device busy, and hands outcomes to the outboxes."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from dualplane.policy.batching.splitting import SlotOffer
from dualplane.policy.streams.audiences import audiences
from dualplane.runtime.data.plane import Consumer, DataPlane
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s, wait_until
from dualplane.schemas.control.messages import Readers
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.checkpoint import PoisonFrameRecord
from dualplane.schemas.wire.results import DROPPED, FAILED, LATE, SHED_BY_WORKER, Timings
from dualplane.worker.executor import BatchItem, Inference, milliseconds
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.models.watchdog import Watchdog
from dualplane.worker.scheduling.batching import shed_late, take_batch
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.scheduling.meter import Meter
from dualplane.worker.scheduling.policy import SchedulingPolicy
from dualplane.worker.scheduling.waiting_limits import WaitingLimits
from dualplane.worker.streams.active_stream import PendingFrame
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.publisher import ResultPublisher
from dualplane.worker.streams.reorder_buffer import ReorderBuffer

log = logging.getLogger(__name__)

_VERDICT_TIMEOUT_S = 5.0
_SECOND_LOOK_S = 0.01
_MOST_DEATHS = 2  # One could be a coincidence.


@dataclass
class Route:
    """What a flow's frames run on, and where their outcomes go."""

    model: LoadedModel
    second: LoadedModel | None
    checkpointer: Checkpointer
    outbox: ResultPublisher

    @property
    def consumer(self) -> Consumer:
        return self.checkpointer.consumer

    def frame_cost(self, flow: ReorderBuffer) -> float:
        """The share of the worker that one frame a second takes."""
        extra_s = flow.tally.extra_decode_s + (flow.tally.second_stage_s if self.second else 0.0)
        return (self.model.service_s + extra_s) / self.model.slots


class Pipeline:
    """Frames bypass the actor's mailbox: the broker's prefetch bounds them, and they must not delay a command."""

    def __init__(
        self, worker: str, devices: Devices, spawn: Spawn, watchdog: Watchdog, policy: SchedulingPolicy
    ) -> None:
        self.routes: dict[ReorderBuffer, Route] = {}
        self.decoding = DecodingPool(sum(device.slots for device in devices.reports()))
        self.inference = Inference(worker, devices, watchdog, self.decoding)
        self.turns = policy.fair_queue()
        self.waiting_limits = WaitingLimits()
        self.meter = Meter(devices.reports(), self.turns)
        self._splitter = devices.splitter
        self._due_s = policy.due_s
        self._spawn = spawn
        self._outboxes: dict[tuple[DataPlane, str, Delivery], ResultPublisher] = {}
        self._readers: dict[str, Readers | None] | None = None
        self._audience_of = audiences(None)
        self._ready: dict[ReorderBuffer, LoadedModel] = {}
        self._dispatch_due = False
        self._second_look: asyncio.TimerHandle | None = None
        self._trying_suspect = False

    def attach(
        self,
        flow: ReorderBuffer,
        model: LoadedModel,
        second: LoadedModel | None,
        checkpointer: Checkpointer,
        plane: DataPlane,
    ) -> None:
        """Also switches an attached flow to another model."""
        key = (plane, flow.tenant, flow.spec.delivery)
        if key not in self._outboxes:
            self._outboxes[key] = ResultPublisher(*key, lambda stream: self._audience_of(stream))
            self._spawn(self._outboxes[key].run())
        self.routes[flow] = Route(model, second, checkpointer, self._outboxes[key])
        self._size_chunks()
        self.wake(flow)

    def detach(self, flow: ReorderBuffer) -> None:
        self.routes.pop(flow, None)
        self._ready.pop(flow, None)
        self.decoding.release_all(flow)
        self._size_chunks()

    def hear_readers(self, readers: dict[str, Readers | None] | None) -> None:
        if readers != self._readers:
            self._readers, self._audience_of = readers, audiences(readers)

    def wake(self, flow: ReorderBuffer) -> None:
        """The flow has accepted a message."""
        if flow not in self.routes:
            return
        self.offer(flow)
        self._ready[flow] = self.routes[flow].model
        for job in self.waiting_limits.shed(flow, self._ready):
            self.inference.finish(job, self.routes[job.flow].model.record, DROPPED, reason=SHED_BY_WORKER)
            self.offer(job.flow)
        if not self._dispatch_due and self._splitter.has_free_slot:
            # Not at once, so that frames that came in one read from the socket share a batch.
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def offer(self, flow: ReorderBuffer) -> None:
        """The flow may have outcomes to save or to publish."""
        if route := self.routes.get(flow):
            route.outbox.offer(flow, route.checkpointer)

    def _size_chunks(self) -> None:
        tightest_s = min((flow.spec.deadline for flow in self.routes if flow.spec.delivery == "live"), default=math.inf)
        for model in {route.model for route in self.routes.values()}:
            for pace in model.paces.values():
                pace.allow_for(tightest_s)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        if self._second_look:
            self._second_look.cancel()
        while self._splitter.has_free_slot and not self._trying_suspect and self._shed():
            if suspected := next((flow for flow in self._ready if flow.waiting[0].must_run_alone), None):
                if self._splitter.is_idle:
                    self._try_suspect(self.routes[suspected], suspected.waiting.popleft())
                return
            now, has_room = now_s(), self.decoding.has_room
            giving_way = self.inference.spacing.giving_way(now)
            if not (
                taken := take_batch(self._ready, self.turns, self._splitter, now, has_room, giving_way, self._due_s)
            ):
                # The frames wait for credit, a process or a faster device, which may take longer than expected.
                self._second_look = asyncio.get_running_loop().call_later(_SECOND_LOOK_S, self._dispatch)
                return
            model, offer, jobs = taken
            if jobs[0].slow:
                self.decoding.reserve(jobs[0])
            tasks = [BatchItem(job, self.routes[job.flow].second) for job in jobs]
            self._occupy(offer, model, jobs, partial(self._run, model, offer.device, tasks))

    def _shed(self) -> bool:
        """Answers the frames that are too late, and says whether any are left to run."""
        now = now_s()
        for flow, model in list(self._ready.items()):
            for job, reason in shed_late(flow, model.quickest_s, now):
                timings = Timings(queue_ms=milliseconds(now - job.sent_s))
                job.note_time(timings, now)
                self.inference.finish(job, model.record, LATE, reason=reason, timings=timings)
                self.offer(flow)
            if not flow.waiting:
                del self._ready[flow]
        return bool(self._ready)

    def _occupy(
        self, offer: SlotOffer, model: LoadedModel, jobs: Sequence[PendingFrame], work: Callable[[], Awaitable[None]]
    ) -> None:
        async def work_then_dispatch() -> None:
            await work()
            self.meter.finish(offer.device, model, jobs, tab, now_s())
            self._splitter.finish(chunk)
            self._trying_suspect = False
            for job in jobs:
                if job.is_put_off:
                    self._put_back(job)
                elif job.slow:
                    self.decoding.release(job)
            self._dispatch()

        tab, chunk = self.meter.start(jobs, now_s()), self._splitter.start(offer, len(jobs))
        self._spawn(work_then_dispatch())

    def _put_back(self, job: PendingFrame) -> None:
        job.is_put_off, job.taken_s = False, 0.0
        if route := self.routes.get(job.flow):
            job.flow.put_back(job)
            self._ready[job.flow] = route.model
        else:
            self.decoding.release(job)

    def _try_suspect(self, route: Route, job: PendingFrame) -> None:
        self._trying_suspect = True
        offer = next(self._splitter.offers(route.model.paces, 1, now_s()))
        self._occupy(offer, route.model, [job], partial(self._run_alone, route, offer.device, job))

    async def _run_alone(self, route: Route, device: str, job: PendingFrame) -> None:
        """With nothing else running, so that if this worker dies too, the next one knows what of."""
        frame, deaths = job.frame, job.flow.deaths_caused_by(job.frame)
        if deaths >= _MOST_DEATHS:
            log.error("gave up on frame %d of %s", frame.seq, job.flow.stream, extra={"stream": job.flow.stream})
            reason = f"it killed or hung {deaths} workers that ran it alone"
            self.inference.finish(job, route.model.record, FAILED, reason=reason)
            self.offer(job.flow)
            # Or the next suspect could overwrite its record and kill us before this outcome is out.
            await wait_until(lambda: not job.flow.has_finished or route.consumer.lost.is_set(), _VERDICT_TIMEOUT_S)
            return
        job.flow.progress.suspicion = PoisonFrameRecord(run=frame.run, seq=frame.seq, deaths=deaths + 1)
        await route.checkpointer.save()
        await self._run(route.model, device, [BatchItem(job, route.second)])
        job.flow.progress.suspicion, job.suspect = None, False
        await route.checkpointer.save()

    async def _run(self, model: LoadedModel, device: str, tasks: Sequence[BatchItem]) -> None:
        await self.inference.run(model, device, tasks)
        for task in tasks:
            self.offer(task.job.flow)
