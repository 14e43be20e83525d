"""The worker's actor: turns orders into owners of streams, and reports on them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import Metric

from dualplane.policy.cluster.reconciliation import HeldAssignments
from dualplane.policy.placement.lanes import total_capacity
from dualplane.runtime.control.plane import PREVIEW_WATCHES, ControlPlane, handovers, inbox, releases, worker_requests
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes, lanes_of, ping_any
from dualplane.runtime.service.base import Service, Tick
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import now_s, wait_until, wall_s
from dualplane.schemas.api.explanation import ExplainReply, ExplainRequest
from dualplane.schemas.control.checkup import Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import (
    AssignmentUpdate,
    MeasureReply,
    MeasureRequest,
    QuotaUpdate,
    Release,
    Released,
    StreamAssignment,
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
from dualplane.worker.pipeline import Pipeline, Route
from dualplane.worker.previews import Previewer
from dualplane.worker.scheduling.policy import DEFAULT_SCHEDULING, SchedulingPolicy
from dualplane.worker.telemetry.link import LinkWatch
from dualplane.worker.telemetry.metrics import lane_metrics, worker_metrics
from dualplane.worker.telemetry.reports import one_for_each_stream

_TICK_S = 2.0
_RECENT_S = 15.0
_DRAIN_S = 30.0
_NO_TAKERS_S = 1.5
_FINISH_S = 12.0

MailboxMessage = AssignmentUpdate | QuotaUpdate | MeasureRequest | Release | Released | ExplainRequest | Tick


class Worker(Service[MailboxMessage]):
    """It lets a stream go only when it is told to, so streams keep running without the control plane."""

    role = "worker"

    def __init__(
        self,
        settings: Settings,
        control: ControlPlane,
        planes: DataPlanes,
        engines: Sequence[Engine],
        problems: Sequence[str] = (),
        chores: Callable[[], float] = lambda: 0.0,
        policy: SchedulingPolicy = DEFAULT_SCHEDULING,
    ) -> None:
        super().__init__(settings.name, control)
        self._watchdog = Watchdog(settings.hang_limit)
        self._planes = planes
        self._link = LinkWatch(planes)
        self._closing = False
        self._devices = Devices(engines)
        self._measuring: asyncio.Task[None] | None = None
        self._problems = list(problems)
        self._chores = chores
        self._assignments = HeldAssignments()
        self._owners: dict[tuple[str, str], StreamConsumer] = {}
        """By stream and broker."""
        self._shelf = ModelRegistry(self._devices, self._watchdog, self.spawn, self.heartbeat_now)
        self._pipeline = Pipeline(self.name, self._devices, self.spawn, self._watchdog, policy)
        self._governor = BackpressureSender(
            self._pipeline, policy.rate_allocator(), lambda: total_capacity(lanes_of(planes))
        )
        self._previewer = Previewer(self._pipeline.routes)
        self._started_at = 0.0
        hooks = (self.heartbeat_now, self.count_malformed, self._tell_target, self._share_tracking)
        self._shops = {
            broker: WorkerContext(plane, self._shelf, self._pipeline, *hooks) for broker, plane in planes.items()
        }

    async def start(self) -> None:
        self._started_at = wall_s()
        await self.listen(inbox(self.role, self.name), self.tell, AssignmentUpdate, QuotaUpdate)
        await self.listen(worker_requests(self.name), self.tell, MeasureRequest, ExplainRequest)
        await self.listen(releases(self.name), self.tell, Release)
        await self.listen(handovers(self.name), self.tell, Released)
        await self.listen(PREVIEW_WATCHES, self._previewer.hear, WatchPreviews)
        self.spawn(self._previewer.run())
        self.spawn(self._pipeline.decoding.run())
        self.spawn(self._watchdog.run())
        self.spawn(self._link.run())
        self.spawn(self._governor.run())
        self.spawn(self._devices.watch_health())
        self.spawn(self._end_after_fault())
        self.every(_TICK_S, Tick())
        await super().start()

    async def handle(self, message: MailboxMessage) -> None:
        match message:
            case Tick():
                users: list[Route | StreamConsumer] = [*self._pipeline.routes.values(), *self._owners.values()]
                self._shelf.unload_idle({model for user in users for model in (user.model, user.second) if model})
            case AssignmentUpdate() if not self._closing:
                self._obey(message)
            case QuotaUpdate():
                self._pipeline.turns.set_quotas(message.terms)
                self._pipeline.hear_readers(message.readers)
                self._pipeline.waiting_limits.max_bytes = message.max_waiting_bytes
            case MeasureRequest() if message.device in self._devices.working and (
                not self._measuring or self._measuring.done()
            ):
                self._measuring = self.spawn(self._measure(message))
            case Release():
                for owner in self._owners_of(message.stream):
                    owner.release(message.epoch)
            case Released():
                for owner in self._owners_of(message.stream):
                    owner.hurry()
            case ExplainRequest():
                await self._answer(message)

    async def wind_down(self) -> None:
        """Waits for as long as streams are being moved away. Any that are left it lets go of by itself."""
        give_up_s = now_s() + _DRAIN_S
        while self._owners and now_s() < give_up_s and await wait_until(self._is_emptying, _NO_TAKERS_S):
            await wait_until(lambda: not self._owners, _NO_TAKERS_S / 10)
        self._closing = True
        for owner in self._owners.values():
            owner.stop()
        await wait_until(lambda: not self._owners, _FINISH_S)

    async def check_ready(self) -> None:
        await super().check_ready()
        await ping_any(self._planes)
        if now_s() - self._pipeline.inference.inferred_s > _RECENT_S:
            await self._devices.probe()

    async def examine(self, *, throughput: bool) -> Findings:
        found = {
            "devices": await self._devices.check(),
            "lanes": await examine_lanes(self._planes, throughput=throughput),
        }
        return (await super().examine(throughput=throughput)).model_copy(update=found)

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield from worker_metrics(self._owners.values(), self._pipeline, self._devices.reports())
        yield from lane_metrics(lanes_of(self._planes))

    def heartbeat(self) -> Heartbeat:
        lanes, rations = lanes_of(self._planes), self._governor.rations
        reports = {
            "problems": [*self._problems, *self._devices.faults.values()],
            "broker_outage": self._link.outage,
            "link_down": self._link.outage is not None,
            "lanes": lanes,
            "chores": self._chores(),
            "devices": self._devices.reports(),
            "models": self._shelf.reports(),
            "streams": one_for_each_stream(owner.report(rations) for owner in self._owners.values()),
            "used": {tenant: spent.report() for tenant, spent in self._pipeline.meter.spent.items()},
            "started_at": self._started_at,
        }
        return super().heartbeat().model_copy(update=reports)

    async def _end_after_fault(self) -> None:
        """While any device works, it carries the streams until they have moved. Else they fail over, as in a crash."""
        await self._devices.faulted.wait()
        if self._devices.working:
            await self.leave()
        raise MustRestart(
            f"{'; '.join(self._devices.faults.values())}, so this worker ends and its streams go elsewhere"
        )

    async def _measure(self, asked: MeasureRequest) -> None:
        engine = self._devices.engines[asked.device]
        answer = MeasureReply(identity=asked.model.identity, device_name=engine.device.name)
        try:
            await engine.fetch(asked.model)
            answer = answer.model_copy(update={"samples": await engine.measure(asked.model)})
        except DualplaneError as error:
            answer = answer.model_copy(update={"failure": str(error)})
        await self.send(inbox(asked.asker_role, asked.asker), answer)

    async def _answer(self, asked: ExplainRequest) -> None:
        recents = [owner.tally.recent for owner in self._owners_of(asked.stream)]
        if recent := max(recents, key=lambda each: len(each.samples), default=None):
            answer = ExplainReply(ticket=asked.ticket, stages=recent.stages(), fault=recent.fault)
            await self.send(inbox("gateway", asked.gateway), answer)

    def _is_emptying(self) -> bool:
        return not self._owners or any(owner.assignment.moving_to for owner in self._owners.values())

    async def _tell_target(self, assignment: StreamAssignment) -> None:
        if assignment.moving_to:
            await self.send(handovers(assignment.moving_to), Released(stream=assignment.stream, epoch=assignment.epoch))

    def _share_tracking(self, stream: str, tracking: Tracking) -> None:
        for owner in self._owners_of(stream):
            owner.catch_up(tracking)

    def _obey(self, orders: AssignmentUpdate) -> None:
        for model in orders.warm:
            self._shelf.get(model)
        for stream in self._assignments.apply(orders):
            assignment = self._assignments.held.get(stream)
            for broker, shop in self._shops.items():
                owner = self._owners.get((stream, broker))
                if owner and assignment:
                    owner.update(assignment)
                elif owner:
                    owner.stop()
                elif assignment:
                    self._owners[stream, broker] = StreamConsumer(assignment, shop)
                    self.spawn(self._own(stream, broker))
        self._shelf.expect(orders.costs)
        self.heartbeat_now()

    def _owners_of(self, stream: str) -> list[StreamConsumer]:
        return [self._owners[stream, broker] for broker in self._shops if (stream, broker) in self._owners]

    async def _own(self, stream: str, broker: str) -> None:
        await self._owners[stream, broker].run()
        del self._owners[stream, broker]
        self.heartbeat_now()
