"""The worker's actor: starts a consumer for each stream that it is assigned, and reports on them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import Metric

from dualplane.policy.cluster.reconciliation import HeldAssignments
from dualplane.runtime.control.plane import PREVIEW_WATCHES, ControlPlane, handovers, inbox, releases, worker_requests
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes, lanes_of, ping_any
from dualplane.runtime.service.base import Service, Tick
from dualplane.runtime.service.metrics import counter
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import now_s, wait_until, wall_s
from dualplane.schemas.api.status import ExplainReply, ExplainRequest
from dualplane.schemas.control import messages
from dualplane.schemas.control.checkup import Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import (
    AssignmentUpdate,
    MeasureRequest,
    QuotaUpdate,
    Release,
    Released,
    WarmRequest,
)
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.schemas.wire.previews import WatchPreviews
from dualplane.worker.backpressure import BackpressureSender
from dualplane.worker.consumer import StreamConsumer, WorkerContext
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.engine import Engine
from dualplane.worker.models.registry import ModelRegistry
from dualplane.worker.models.watchdog import MustRestart, Watchdog
from dualplane.worker.pictures import JpegMaker, MakeJpeg, PictureSender
from dualplane.worker.pipeline import DEFAULT_SCHEDULING, Pipeline, Route, SchedulingPolicy
from dualplane.worker.previews import Previewer
from dualplane.worker.telemetry.metrics import worker_metrics
from dualplane.worker.telemetry.monitors import LinkMonitor
from dualplane.worker.telemetry.outcome_reporter import OutcomeReporter
from dualplane.worker.telemetry.stream_reports import merge_reports

_TICK_S = 2.0
_RECENT_S = 15.0
_DRAIN_S = 30.0
_NO_MOVES_S = 1.5
_FINISH_S = 12.0
_LAST_REPORTS_S = 2.0

MailboxMessage = (
    AssignmentUpdate | QuotaUpdate | MeasureRequest | WarmRequest | Release | Released | ExplainRequest | Tick
)


class Worker(Service[MailboxMessage]):
    """The worker service. It lets a stream go only when told to, so streams run on without the control plane."""

    role = "worker"

    def __init__(
        self,
        settings: Settings,
        control: ControlPlane,
        planes: DataPlanes,
        engines: Sequence[Engine],
        problems: Sequence[str] = (),
        loop_cpu: Callable[[], float] = lambda: 0.0,
        policy: SchedulingPolicy = DEFAULT_SCHEDULING,
        make_jpeg: MakeJpeg | None = None,
    ) -> None:
        super().__init__(settings.name, control)
        self._watchdog = Watchdog(settings.hang_limit)
        self._planes = planes
        self._link = LinkMonitor(planes, self.heartbeat_now)
        self._closing = False
        self._devices = Devices(engines, policy.splitter)
        self._measuring: asyncio.Task[None] | None = None
        self._problems = list(problems)
        self._loop_cpu = loop_cpu
        self._assignments = HeldAssignments()
        self._consumers: dict[tuple[str, str], StreamConsumer] = {}
        """By stream and broker."""
        self._registry = ModelRegistry(self._devices, self._watchdog, self.spawn, self.heartbeat_now)
        self._reporter = OutcomeReporter(planes.values())
        self._pipeline = Pipeline(self.name, self._devices, self.spawn, self._watchdog, policy, self._reporter)
        self._pictures = PictureSender(make_jpeg or JpegMaker(self._pipeline.decoding).make)
        self._backpressure = BackpressureSender(self._pipeline, policy.rate_allocator(), planes, self.heartbeat_now)
        self._previewer = Previewer(self._pipeline.routes)
        self._started_at = 0.0
        hooks = (
            self.heartbeat_now,
            self.count_malformed,
            self._notify_target,
            self._share_tracking,
            self._consumers_of,
        )
        self._contexts = {
            broker: WorkerContext(plane, self._registry, self._pipeline, self._pictures, *hooks)
            for broker, plane in planes.items()
        }

    async def start(self) -> None:
        self._started_at = wall_s()
        await self.listen(inbox(self.role, self.name), self.tell, AssignmentUpdate, QuotaUpdate)
        await self.listen(worker_requests(self.name), self.tell, MeasureRequest, WarmRequest, ExplainRequest)
        await self.listen(releases(self.name), self.tell, Release)
        await self.listen(handovers(self.name), self.tell, Released)
        await self.listen(PREVIEW_WATCHES, self._previewer.renew, WatchPreviews)
        self.spawn(self._previewer.run())
        self.spawn(self._reporter.run())
        self.spawn(self._pipeline.decoding.run())
        self.spawn(self._watchdog.run())
        self.spawn(self._link.run())
        self.spawn(self._backpressure.run())
        self.spawn(self._devices.watch_health())
        self.spawn(self._end_after_fault())
        self.every(_TICK_S, Tick())
        await super().start()

    async def handle(self, message: MailboxMessage) -> None:
        is_free_to_measure = not self._measuring or self._measuring.done()
        match message:
            case Tick():
                users: list[Route | StreamConsumer] = [*self._pipeline.routes.values(), *self._consumers.values()]
                self._registry.unload_idle({model for user in users for model in user.plan.stages.values()})
            case AssignmentUpdate() | WarmRequest() if not self._closing:
                self._apply(message)
            case QuotaUpdate():
                self._pipeline.fair_queue.set_quotas(message.terms)
                self._pipeline.set_readers(message.readers)
                self._pipeline.forbid_pictures(message.without_pictures)
                self._pipeline.waiting_limits.max_bytes = message.max_waiting_bytes
            case MeasureRequest() if message.device in self._devices.working and is_free_to_measure:
                self._measuring = self.spawn(self._measure(message))
            case Release():
                for consumer in self._consumers_of(message.stream):
                    consumer.release(message.epoch)
            case Released():
                for consumer in self._consumers_of(message.stream):
                    consumer.retry_now()
            case ExplainRequest():
                await self._explain(message)

    async def wind_down(self) -> None:
        """Waits for as long as streams are being moved away. Any that are left it lets go of by itself."""
        give_up_s = now_s() + _DRAIN_S
        while self._consumers and now_s() < give_up_s and await wait_until(self._is_draining, _NO_MOVES_S):
            await wait_until(lambda: not self._consumers, _NO_MOVES_S / 10)
        self._closing = True
        for consumer in self._consumers.values():
            consumer.stop()
        await wait_until(lambda: not self._consumers, _FINISH_S)
        self._reporter.cut_all()
        await wait_until(lambda: self._reporter.has_sent_all, _LAST_REPORTS_S)

    async def check_ready(self) -> None:
        await super().check_ready()
        await ping_any(self._planes)
        if now_s() - self._pipeline.executor.inferred_s > _RECENT_S:
            await self._devices.probe()

    async def examine(self, *, throughput: bool) -> Findings:
        found = {
            "devices": await self._devices.check(),
            "lanes": await examine_lanes(self._planes, throughput=throughput),
        }
        return (await super().examine(throughput=throughput)).model_copy(update=found)

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        lanes = lanes_of(self._planes)
        yield from worker_metrics(self._consumers.values(), self._pipeline, self._devices.reports(), lanes)
        yield counter(
            "pictures", "Events' pictures, by whether they were sent.", self._pictures.counts, "tenant", "status"
        )

    def heartbeat(self) -> Heartbeat:
        reports = {
            "problems": [*self._problems, *self._devices.faults.values()],
            "broker_outage": self._link.outage,
            "link_down": self._link.outage is not None,
            "lanes": lanes_of(self._planes),
            "slowdown": round(self._pipeline.executor.slowdown.ratio, 2),
            "waits_s": self._backpressure.waits_s,
            "chores": self._loop_cpu(),
            "devices": self._devices.reports(),
            "models": self._registry.reports(),
            "streams": merge_reports(each.report(self._backpressure.rates) for each in self._consumers.values()),
            "used": {tenant: totals.report() for tenant, totals in self._pipeline.meter.totals.items()},
            "started_at": self._started_at,
        }
        return super().heartbeat().model_copy(update=reports)

    async def _end_after_fault(self) -> None:
        """While any device works, it carries the streams until they have moved. Else they fail over, as in a crash."""
        await self._devices.faulted.wait()
        if self._devices.working:
            await self.leave()
        faults = "; ".join(self._devices.faults.values())
        raise MustRestart(f"{faults}, so this worker ends and its streams go elsewhere")

    async def _measure(self, request: MeasureRequest) -> None:
        engine = self._devices.engines[request.device]
        reply = messages.MeasureReply(identity=request.model.identity, device_name=engine.device.name)
        try:
            await engine.fetch(request.model)
            reply = reply.model_copy(update=dict(await engine.measure(request.model)))
        except DualplaneError as error:
            reply = reply.model_copy(update={"failure": str(error)})
        await self.send(inbox(request.asker_role, request.asker), reply)

    async def _explain(self, request: ExplainRequest) -> None:
        recents = [consumer.stats.recent for consumer in self._consumers_of(request.stream)]
        if recent := max(recents, key=lambda each: len(each.samples), default=None):
            reply = ExplainReply(ticket=request.ticket, stages=recent.stages(), fault=recent.fault)
            await self.send(inbox("gateway", request.gateway), reply)

    def _is_draining(self) -> bool:
        return not self._consumers or any(consumer.assignment.moving_to for consumer in self._consumers.values())

    async def _notify_target(self, assignment: messages.StreamAssignment) -> None:
        if assignment.moving_to:
            await self.send(handovers(assignment.moving_to), Released(stream=assignment.stream, epoch=assignment.epoch))

    def _share_tracking(self, stream: str, tracking: Tracking) -> None:
        for consumer in self._consumers_of(stream):
            consumer.catch_up(tracking)

    def _apply(self, message: AssignmentUpdate | WarmRequest) -> None:
        update = AssignmentUpdate(warm=[message.model]) if isinstance(message, WarmRequest) else message
        if update.start:
            self._pipeline.forbid_pictures(update.without_pictures)
        for model in update.warm:
            self._registry.get(model)
        for stream in self._assignments.apply(update):
            assignment = self._assignments.held.get(stream)
            for broker, context in self._contexts.items():
                consumer = self._consumers.get((stream, broker))
                if consumer and assignment:
                    consumer.update(assignment)
                elif consumer:
                    consumer.stop()
                elif assignment:
                    self._consumers[stream, broker] = StreamConsumer(assignment, context)
                    self.spawn(self._consume(stream, broker))
        self._registry.expect(update.costs, update.runtimes)
        self.heartbeat_now()

    def _consumers_of(self, stream: str) -> list[StreamConsumer]:
        return [self._consumers[stream, broker] for broker in self._contexts if (stream, broker) in self._consumers]

    async def _consume(self, stream: str, broker: str) -> None:
        await self._consumers[stream, broker].run()
        del self._consumers[stream, broker]
        self.heartbeat_now()
