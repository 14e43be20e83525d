"""The scheduler service: it reads the store, writes what `policy` decides, and only then tells the others."""

import asyncio
import logging
from collections.abc import Iterator
from itertools import islice

from prometheus_client import Metric

from dualplane.policy.cluster.leadership import LEADER_KEY, leader, needs_new_leader
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.reconciliation import plan_updates
from dualplane.policy.jobs.active import RUNNER
from dualplane.policy.jobs.planner import WRITES_AT_ONCE, JobPlanner, records_to_delete
from dualplane.policy.jobs.reconciliation import plan_job_updates
from dualplane.policy.placement.assignment import Request, plan_assignments
from dualplane.policy.placement.pool import PlacementPolicy, Pool
from dualplane.policy.tenancy.monitor import LoadMonitor
from dualplane.runtime.control.attempt_checks import answer_attempt_checks
from dualplane.runtime.control.plane import SCHEDULERS, STORE_CHANGES, Conflict, ControlPlane, inbox
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.base import Tick
from dualplane.runtime.service.metrics import counter, gauge
from dualplane.runtime.service.store_service import StoreService
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.scheduler.usage_recorder import UsageRecorder
from dualplane.schemas.codec import encode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import AbortMove, ProposeMove, StoreChanged
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import Assignment, LeaderRecord
from dualplane.schemas.records.jobs import JobRun, PastJob

log = logging.getLogger(__name__)


_TICK_S = 0.25
_REST_PER_STREAM_S = 0.0003
_MAX_REQUESTS = 1024


class JobController:
    """Stores what `policy.jobs` decides, and only then tells the runners."""

    def __init__(self, store: Store, control: ControlPlane) -> None:
        self.starts = 0
        self.preemptions = 0
        self._store = store
        self._control = control
        self._planner = JobPlanner()

    async def reconcile(self, membership: Membership) -> None:
        records = self._store.records
        settled = self._planner.settle(records, membership, now_s(), wall_s())
        for record in settled:
            await self._put(record)
        # Writing takes time, in which we may have lost touch with the runners.
        planned = self._planner.plan(records, membership, now_s(), wall_s()) if membership.is_current(now_s()) else []
        for run in planned:
            await self._put(run)
        for runner, update in list(plan_job_updates(records, membership)):
            await self._control.publish(inbox(RUNNER, runner), encode(update))
        cleared = list(islice(records_to_delete(records), WRITES_AT_ONCE))
        for kind, name in cleared:
            await self._store.delete(kind, name)
        if settled or planned or cleared:
            await self._store.announce()

    async def _put(self, record: JobRun | PastJob) -> None:
        before = self._store.records.of(JobRun).get(record.name) or JobRun(name=record.name)
        await self._store.put(record)
        if isinstance(record, PastJob):
            log.info("job %s has ended: %s", record.name, record.state)
        elif record.attempt and record.attempts > before.attempts:
            self.starts += 1
            log.info("job %s runs on %s", record.name, record.attempt.runner or "the workers")
        elif record.preemptions > before.preemptions:
            self.preemptions += 1
            log.info("job %s: %s", record.name, record.reason)
        elif before.attempt and not record.attempt:
            log.info("job %s has left %s, and waits again", record.name, before.attempt.runner)


MailboxMessage = Tick | ProposeMove | AbortMove


class Scheduler(StoreService[MailboxMessage]):
    """Places streams and jobs. It keeps nothing that the store and the next heartbeats cannot give back.

    So a restart needs no special path. A standby reads and listens as the leader does, and takes over in one write.
    """

    role = "scheduler"

    def __init__(self, name: str, control: ControlPlane, policy: PlacementPolicy = Pool) -> None:
        super().__init__(name, control)
        self._usage = UsageRecorder(name, self._store)
        self._jobs = JobController(self._store, control)
        self._policy = policy
        self._monitor = LoadMonitor(policy)
        self._requests: dict[str, Request] = {}
        self._placements = 0
        self._workers_alive = 0

    async def start(self) -> None:
        self._membership = await self.keep_membership(self._on_heartbeat)
        self.spawn(self._usage.run())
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
                    await self._send_quotas()
                await self._send_updates()
                await self._jobs.reconcile(self._membership)
        except Conflict as error:
            log.debug("will try again at the next tick: %s", error)
        except Unavailable as error:
            self._outage = str(error)
        # A plan covers every stream, so on a large site a burst of changes should share one.
        await asyncio.sleep(min(len(self._store.records.of(Assignment)) * _REST_PER_STREAM_S, _TICK_S / 2))

    async def wind_down(self) -> None:
        await self._usage.record()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield gauge("leader", "Whether this scheduler decides.", leader(self._store.records) == self.name)
        yield counter("placements", "Times that a stream was given to a worker.", self._placements)
        yield counter("job_starts", "Times that a job was started.", self._jobs.starts)
        yield counter("job_preemptions", "Times that a job had to give way.", self._jobs.preemptions)

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        """A death shows when our own heartbeat comes back, and need not wait for the next tick."""
        self._usage.hear(heartbeat)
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
        plan = plan_assignments(self._store.records, self._membership, requests.values(), wall_s(), self._policy)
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

    async def _send_quotas(self) -> None:
        review = self._monitor.review(self._store.records, self._membership, now_s())
        for worker, update in review.quotas.items():
            await self.send(inbox("worker", worker), update)
        self._requests |= {each.stream: each for each in review.reassignments}

    async def _send_updates(self) -> None:
        for member, update in plan_updates(self._store.records, self._membership):
            await self.send(inbox(member.heartbeat.role, member.name), update)
