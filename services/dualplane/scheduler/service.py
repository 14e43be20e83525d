"""The scheduler's shell: read the store, write what `policy` decides, and only then give orders."""

import asyncio
import logging
from collections.abc import Iterator

from prometheus_client import Metric

from dualplane.policy.cluster.leadership import LEADER_KEY, leader, needs_new_leader
from dualplane.policy.cluster.reconciliation import plan_updates
from dualplane.policy.placement.assignment import Request, plan_assignments
from dualplane.policy.tenancy.monitor import LoadMonitor
from dualplane.runtime.control.attempt_checks import answer_attempt_checks
from dualplane.runtime.control.plane import SCHEDULERS, STORE_CHANGES, Conflict, ControlPlane, inbox
from dualplane.runtime.service.base import Tick
from dualplane.runtime.service.metrics import counter, gauge
from dualplane.runtime.service.store_service import StoreService
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.scheduler.jobs import JobController
from dualplane.scheduler.usage_recorder import UsageRecorder
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import AbortMove, ProposeMove, StoreChanged
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import Assignment, LeaderRecord

log = logging.getLogger(__name__)

_TICK_S = 0.25
_REST_PER_STREAM_S = 0.0003
_MAX_REQUESTS = 1024

MailboxMessage = Tick | ProposeMove | AbortMove


class Scheduler(StoreService[MailboxMessage]):
    """Keeps nothing that the store and the next heartbeats cannot give back, so a restart needs no special path.

    A standby does the same reading and listening as the leader, and can take over in one write.
    """

    role = "scheduler"

    def __init__(self, name: str, control: ControlPlane) -> None:
        super().__init__(name, control)
        self._bookkeeper = UsageRecorder(name, self._store)
        self._jobs = JobController(self._store, control)
        self._monitor = LoadMonitor()
        self._requests: dict[str, Request] = {}
        self._placements = 0
        self._workers_alive = 0

    async def start(self) -> None:
        self._membership = await self.keep_membership(self._overhear)
        self.spawn(self._bookkeeper.run())
        self.spawn(answer_attempt_checks(self.control, self._store))
        await self.listen(STORE_CHANGES, lambda _: self.tell_once(Tick()), StoreChanged)
        await self.listen(SCHEDULERS, self.tell, ProposeMove, AbortMove)
        self.every(_TICK_S, Tick())
        await super().start()

    async def handle(self, message: MailboxMessage) -> None:
        if not isinstance(message, Tick):
            if len(self._requests) < _MAX_REQUESTS:  # The migrator repeats them.
                self._requests[message.stream] = message
            self.tell_once(Tick())
            return
        requests, self._requests = self._requests, {}
        try:
            await self._store.refresh()
            self._outage = None
            if self._membership.is_current(now_s()) and await self._lead():
                has_changed = await self._assign(requests)
                if self._monitor.is_due(self._store.records, now_s(), has_changed=has_changed):
                    await self._share()
                await self._give_orders()
                await self._jobs.attend(self._membership)
        except Conflict as error:
            log.debug("will try again at the next tick: %s", error)
        except Unavailable as error:
            self._outage = str(error)
        # A plan covers every stream, so on a large site a burst of changes should share one.
        await asyncio.sleep(min(len(self._store.records.of(Assignment)) * _REST_PER_STREAM_S, _TICK_S / 2))

    async def wind_down(self) -> None:
        await self._bookkeeper.book()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield gauge("leader", "Whether this scheduler decides.", leader(self._store.records) == self.name)
        yield counter("placements", "Times that a stream was given to a worker.", self._placements)
        yield counter("job_starts", "Times that a job was started.", self._jobs.starts)
        yield counter("job_preemptions", "Times that a job had to give way.", self._jobs.preemptions)

    def _overhear(self, heartbeat: Heartbeat) -> None:
        """A death shows when our own heartbeat comes back, and need not wait for the next tick."""
        self._bookkeeper.hear(heartbeat)
        if (heartbeat.role, heartbeat.name) == (self.role, self.name):
            before, self._workers_alive = self._workers_alive, len(self._membership.alive("worker"))
            if self._workers_alive < before:
                self.tell_once(Tick())

    async def _lead(self) -> bool:
        records = self._store.records
        if leader(records) != self.name and needs_new_leader(records, self._membership):
            await self._store.put(LeaderRecord(name=LEADER_KEY, holder=self.name))
            log.info("leading from now on")
        return leader(records) == self.name

    async def _assign(self, requests: dict[str, Request]) -> bool:
        plan = plan_assignments(self._store.records, self._membership, requests.values(), wall_s())
        for assignment in plan.write:
            moved = assignment.worker != self._store.records.assignment(assignment.name).worker
            await self._store.put(assignment)
            about = {"stream": assignment.name, "worker": assignment.worker}
            if assignment.worker is None:
                log.info("%s has no worker: %s", assignment.name, assignment.reason, extra=about)
            elif moved:
                log.info("%s runs on %s", assignment.name, assignment.worker, extra=about)
                self._placements += 1
        for stream in plan.delete:
            await self._store.delete(Assignment, stream)
        if plan.write or plan.delete:
            await self._store.announce()
        return bool(plan.write or plan.delete)

    async def _share(self) -> None:
        review = self._monitor.review(self._store.records, self._membership, now_s())
        for worker, sharing in review.sharing.items():
            await self.send(inbox("worker", worker), sharing)
        self._requests |= {shift.stream: shift for shift in review.shifts}

    async def _give_orders(self) -> None:
        for member, orders in plan_updates(self._store.records, self._membership):
            await self.send(inbox(member.heartbeat.role, member.name), orders)
