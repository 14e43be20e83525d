"""The path of a frame through the worker: keeps every device busy, and hands outcomes to the outboxes."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from dualplane.policy.audiences import audiences
from dualplane.policy.splitting import Offer
from dualplane.policy.turns import Turns
from dualplane.runtime.data import Consumer, DataPlane
from dualplane.runtime.service import Spawn
from dualplane.runtime.timing import now_s, wait_until
from dualplane.schemas.checkpoint import Suspicion
from dualplane.schemas.control import Readers
from dualplane.schemas.results import DROPPED, FAILED, LATE, SHED_BY_WORKER, Timings
from dualplane.schemas.site import Delivery
from dualplane.worker.batching import shed_late, take_batch
from dualplane.worker.checkpointer import Checkpointer
from dualplane.worker.decoding_pool import DecodingPool
from dualplane.worker.devices import Devices
from dualplane.worker.flow import Flow
from dualplane.worker.inference import Inference, Task, milliseconds
from dualplane.worker.job import Job
from dualplane.worker.meter import Meter
from dualplane.worker.outbox import Outbox
from dualplane.worker.shelf import ShelvedModel
from dualplane.worker.waiting_limits import WaitingLimits
from dualplane.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

_VERDICT_TIMEOUT_S = 5.0
_SECOND_LOOK_S = 0.01
_MOST_DEATHS = 2  # One could be a coincidence.


@dataclass
class Route:
    """What a flow's frames run on, and where their outcomes go."""

    model: ShelvedModel
    second: ShelvedModel | None
    checkpointer: Checkpointer
    outbox: Outbox

    @property
    def consumer(self) -> Consumer:
        return self.checkpointer.consumer

    def frame_cost(self, flow: Flow) -> float:
        """The share of the worker that one frame a second takes."""
        extra_s = flow.tally.extra_decode_s + (flow.tally.second_stage_s if self.second else 0.0)
        return (self.model.service_s + extra_s) / self.model.slots


class Pipeline:
    """Frames bypass the actor's mailbox: the broker's prefetch bounds them, and they must not delay a command."""

    def __init__(self, worker: str, devices: Devices, spawn: Spawn, watchdog: Watchdog) -> None:
        self.routes: dict[Flow, Route] = {}
        self.decoding = DecodingPool(sum(device.slots for device in devices.reports()))
        self.inference = Inference(worker, devices, watchdog, self.decoding)
        self.turns = Turns()
        self.waiting_limits = WaitingLimits()
        self.meter = Meter(devices.reports(), self.turns)
        self._splitter = devices.splitter
        self._spawn = spawn
        self._outboxes: dict[tuple[DataPlane, str, Delivery], Outbox] = {}
        self._readers: dict[str, Readers | None] | None = None
        self._audience_of = audiences(None)
        self._ready: dict[Flow, ShelvedModel] = {}
        self._dispatch_due = False
        self._second_look: asyncio.TimerHandle | None = None
        self._trying_suspect = False

    def attach(
        self, flow: Flow, model: ShelvedModel, second: ShelvedModel | None, checkpointer: Checkpointer, plane: DataPlane
    ) -> None:
        """Also switches an attached flow to another model."""
        key = (plane, flow.tenant, flow.spec.delivery)
        if key not in self._outboxes:
            self._outboxes[key] = Outbox(*key, lambda stream: self._audience_of(stream))
            self._spawn(self._outboxes[key].run())
        self.routes[flow] = Route(model, second, checkpointer, self._outboxes[key])
        self._size_chunks()
        self.wake(flow)

    def detach(self, flow: Flow) -> None:
        self.routes.pop(flow, None)
        self._ready.pop(flow, None)
        self.decoding.release_all(flow)
        self._size_chunks()

    def hear_readers(self, readers: dict[str, Readers | None] | None) -> None:
        if readers != self._readers:
            self._readers, self._audience_of = readers, audiences(readers)

    def wake(self, flow: Flow) -> None:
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

    def offer(self, flow: Flow) -> None:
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
            if not (taken := take_batch(self._ready, self.turns, self._splitter, now, has_room, giving_way)):
                # The frames wait for credit, a process or a faster device, which may take longer than expected.
                self._second_look = asyncio.get_running_loop().call_later(_SECOND_LOOK_S, self._dispatch)
                return
            model, offer, jobs = taken
            if jobs[0].slow:
                self.decoding.reserve(jobs[0])
            tasks = [Task(job, self.routes[job.flow].second) for job in jobs]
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
        self, offer: Offer, model: ShelvedModel, jobs: Sequence[Job], work: Callable[[], Awaitable[None]]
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

    def _put_back(self, job: Job) -> None:
        job.is_put_off, job.taken_s = False, 0.0
        if route := self.routes.get(job.flow):
            job.flow.put_back(job)
            self._ready[job.flow] = route.model
        else:
            self.decoding.release(job)

    def _try_suspect(self, route: Route, job: Job) -> None:
        self._trying_suspect = True
        offer = next(self._splitter.offers(route.model.paces, 1, now_s()))
        self._occupy(offer, route.model, [job], partial(self._run_alone, route, offer.device, job))

    async def _run_alone(self, route: Route, device: str, job: Job) -> None:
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
        job.flow.progress.suspicion = Suspicion(run=frame.run, seq=frame.seq, deaths=deaths + 1)
        await route.checkpointer.save()
        await self._run(route.model, device, [Task(job, route.second)])
        job.flow.progress.suspicion, job.suspect = None, False
        await route.checkpointer.save()

    async def _run(self, model: ShelvedModel, device: str, tasks: Sequence[Task]) -> None:
        await self.inference.run(model, device, tasks)
        for task in tasks:
            self.offer(task.job.flow)
