"""Watches the brokers, the services and the streams, and keeps in the store what a later gateway must know."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Sequence

from dualplane.gateway.health.brokers import broker_problems, takes_no_frames
from dualplane.gateway.health.onsets import Onsets
from dualplane.gateway.health.progress import ProgressTracker, activities, quiet_streams
from dualplane.gateway.health.queue_monitor import QueueMonitor
from dualplane.gateway.health.root_causes import for_tenant, root_causes
from dualplane.gateway.state.expected_services import missing_services, plan_service_records
from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.gateway.status.tenant_view import tenant_view
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.delivery.producer import BLOCKED_AFTER_S
from dualplane.runtime.service.timing import first_to_end, now_s, until_next_tick_s, wall_s
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem, Status
from dualplane.schemas.errors import DualplaneError, NotFound, Refused, Unavailable, suggest
from dualplane.schemas.records.cluster import DrainRecord, StreamRecord
from dualplane.schemas.records.health import Alarm, OnsetRecord, ServiceRecord

log = logging.getLogger(__name__)

_LOOK_S = 1.0
_STREAMS_A_LOOK = 500
"""With more, it looks less often."""
_PROBE_S = 2.0
_DEAF_S = 2.0
_BLOCKED_FOR_S = 2.5 * BLOCKED_AFTER_S
_ONSETS = "problems"
_IDLE = f"{causes.IDLE} "
_NATS_DOWN = (
    "the gateway cannot reach it, so these figures are old. Running streams carry on, but nothing can be changed or "
    "fail over; start NATS, or check the gateway's link to it"
)


class HealthMonitor:
    """The source of the status."""

    def __init__(
        self,
        store: Store,
        membership: Membership,
        planes: DataPlanes,
        topology: Topology,
        observe: Callable[[], Observations],
    ) -> None:
        """`observe` gives what the gateway's other parts know. The store must have been read."""
        self.alarms: list[Alarm] = []
        self._store = store
        self._membership = membership
        self._brokers = len(planes)
        self._topology = topology
        self._observe = observe
        self._queues = QueueMonitor(store.records, planes)
        self._outages: dict[str, Problem] = {}
        record = store.records.of(OnsetRecord).get(_ONSETS)
        self._saved = record.since if record else {}
        idle = {key.removeprefix(_IDLE): since for key, since in self._saved.items() if key.startswith(_IDLE)}
        self._progress = ProgressTracker(idle)
        self._onsets = Onsets({key: at for key, at in self._saved.items() if not key.startswith(_IDLE)}, wall_s())
        self._deaf_since: float | None = None
        self._blocked_s: dict[str, float] = {}

    def status(self) -> Status:
        status = self._every_problem()
        return status.model_copy(update={"problems": root_causes(status.problems)})

    def tenant_status(self, tenant: str) -> Status:
        status = self._every_problem(for_tenants=True)
        return tenant_view(status.model_copy(update={"problems": for_tenant(status.problems, tenant)}), tenant)

    async def run(self) -> None:
        await first_to_end(self._keep_looking(), self._keep_probing(), self._keep_saving(), self._queues.run())

    async def attempt(self, what: str, call: Awaitable[None], cause: str = causes.UPKEEP, subject: str = "") -> None:
        """For periodic work. Its failure is a problem until it next succeeds."""
        try:
            await call
        except DualplaneError as error:
            if what not in self._outages:
                log.warning("%s", error)
            self._outages[what] = Problem.of(subject or what, str(error), cause=cause)
        else:
            self._outages.pop(what, None)

    def note_blocked(self, stream: str) -> None:
        """Its producer says that the broker does not take its frame."""
        self._blocked_s[stream] = now_s()

    async def forget(self, name: str) -> None:
        """Every missing service of this name."""
        await self._store.refresh()
        missing = missing_services(self._store.records, self._membership, wall_s())
        if not (named := [each for each in missing if each.service == name]):
            if any(member.name == name for member in self._membership.members() if self._membership.is_heard(member)):
                raise Refused(f"{name} is running; drain it and stop it, and it is forgotten by itself")
            known = suggest(name, {each.service for each in missing}) if missing else "see `dualplane status`"
            raise NotFound(f"no worker or other service named {name!r} is missing; {known}")
        for each in named:
            if each.name not in self._store.records.of(ServiceRecord):
                await self._store.put(each)  # The mark of its deletion is what tells the other gateways.
            await self._store.delete(ServiceRecord, each.name)
            if each.role == "worker":
                await self._store.delete(DrainRecord, name)
        await self._store.announce()

    async def leave(self, own_name: str) -> None:
        with contextlib.suppress(Conflict, Unavailable):
            await self._save()
            await self._store.delete(ServiceRecord, f"gateway/{own_name}")

    def _every_problem(self, *, for_tenants: bool = False) -> Status:
        now, seen = wall_s(), self._observe()
        self._look(seen.blocked)
        own = [*self._nats_problems(), *broker_problems(self.alarms, self._brokers), *self._distinct_outages()]
        seen = seen._replace(problems=[*own, *seen.problems], standstills=self._progress.standstills)
        status = build_status(self._store.records, self._membership, seen, now, for_tenants=for_tenants)
        still_since = {name: each.since for name, each in seen.standstills.items()}
        problems = self._onsets.stamp(status.problems, now, still_since)
        return status.model_copy(update={"problems": problems, "stale_since": self._deaf_since})

    def _look(self, blocked: Sequence[str]) -> None:
        self._blocked_s = {name: at_s for name, at_s in self._blocked_s.items() if now_s() - at_s < _BLOCKED_FOR_S}
        if (deaf_s := self._membership.cut_off_s(now_s())) >= _DEAF_S:
            self._deaf_since = self._deaf_since or round(wall_s() - deaf_s, 1)
            self._progress.pause()
        elif self._membership.hears_itself(now_s()):
            self._deaf_since = None
            streams = activities(
                self._store.records, self._membership, self._queues.states, {*blocked, *self._blocked_s}
            )
            is_out = takes_no_frames(self.alarms, self._brokers)
            self._progress.look(streams, wall_s(), broker_is_out=is_out)
            self._queues.watch({} if is_out else quiet_streams(streams))

    def _nats_problems(self) -> Sequence[Problem]:
        if self._deaf_since is None:
            return []
        return [Problem.of("NATS", _NATS_DOWN, cause=causes.NATS_DOWN).model_copy(update={"since": self._deaf_since})]

    def _distinct_outages(self) -> Sequence[Problem]:
        first = {
            each.cause if each.cause == causes.STORE_DOWN else each.message: each for each in self._outages.values()
        }
        return list(first.values())

    async def _keep_looking(self) -> None:
        """A problem's time is when it began, and not when somebody first asked."""
        while True:
            streams = len(self._store.records.of(StreamRecord))
            await asyncio.sleep(until_next_tick_s(_LOOK_S * max(math.ceil(streams / _STREAMS_A_LOOK), 1)))
            self._every_problem()

    async def _keep_probing(self) -> None:
        while True:
            before, self.alarms = self.alarms, await self._topology.alarms()
            for alarm in self.alarms:
                if not any((each.kind, each.broker) == (alarm.kind, alarm.broker) for each in before):
                    log.warning("RabbitMQ: %s", alarm.line)
            await asyncio.sleep(until_next_tick_s(_PROBE_S))

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(until_next_tick_s(_LOOK_S))
            if self._membership.hears_itself(now_s()):
                await self.attempt("writing the store", self._save(), causes.STORE_DOWN, "NATS")

    async def _save(self) -> None:
        with contextlib.suppress(Conflict):  # With another gateway, and tried again on fresh records.
            plan = plan_service_records(self._store.records, self._membership, wall_s())
            for name in plan.delete:
                await self._store.delete(ServiceRecord, name)
            for record in plan.write:
                await self._store.put(record)
            idle = {name: each.since for name, each in self._progress.standstills.items() if not each.waits_at}
            since = self._onsets.since | {_IDLE + name: round(at, 1) for name, at in idle.items()}
            # Only our own news, so that gateways that see different things do not write in turns.
            if since != self._saved:
                await self._store.put(OnsetRecord(name=_ONSETS, since=since))
                self._saved = since
