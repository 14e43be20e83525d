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
from dualplane.policy.tenancy.entitlements import is_shared
from dualplane.policy.tenancy.metering import next_entry, process_of, progress, unrecorded
from dualplane.policy.tenancy.monitor import PERIOD_S as REVIEW_PERIOD_S
from dualplane.policy.tenancy.monitor import LoadMonitor
from dualplane.runtime.control.attempt_checks import answer_attempt_checks
from dualplane.runtime.control.plane import SCHEDULERS, STORE_CHANGES, Conflict, ControlPlane, inbox
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.base import Tick
from dualplane.runtime.service.metrics import counter, gauge
from dualplane.runtime.service.store_service import StoreService
from dualplane.runtime.service.timing import now_s, until_next_tick_s, wait_for_any, wall_s
from dualplane.schemas.codec import encode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import AbortMove, ProposeMove, QuotaUpdate, StoreChanged
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import Assignment, LeaderRecord, MeterReading
from dualplane.schemas.records.jobs import JobRecord, JobRun, PastJob

log = logging.getLogger(__name__)

_TICK_S = 0.25
_STEADY_TICK_S = 1.0
_REST_PER_STREAM_S = 0.0003
_MAX_REQUESTS = 1024
_USAGE_PERIOD_S = 2.0
_USAGE_OVERDUE_S = 2 * _USAGE_PERIOD_S
_MOST_PROCESSES = 4096
_WRITES_AT_MIDNIGHT = 2


class UsageRecorder:
    """Records usage. A standby listens too, and records a worker's last counters if the leader has missed them."""

    def __init__(self, scheduler: str, store: Store) -> None:
        self._scheduler = scheduler
        self._store = store
        self._heard: dict[str, MeterReading] = {}
        self._worker_left = asyncio.Event()

    def hear(self, heartbeat: Heartbeat) -> None:
        if not heartbeat.used:
            return
        process = process_of(heartbeat)
        last = self._heard.get(process)
        if last is None and len(self._heard) >= _MOST_PROCESSES:
            del self._heard[min(self._heard, key=lambda other: self._heard[other].heard_at)]
        if last is None or progress(heartbeat.used) >= progress(last.used):
            self._heard[process] = MeterReading(started_at=heartbeat.started_at, heard_at=wall_s(), used=heartbeat.used)
        if heartbeat.gone:
            self._worker_left.set()  # Nobody will repeat these counters.

    async def run(self) -> None:
        while True:
            await wait_for_any(self._worker_left, timeout_s=until_next_tick_s(_USAGE_PERIOD_S))
            self._worker_left.clear()
            await self.record()

    async def record(self) -> None:
        leads, overdue_at = leader(self._store.records) == self._scheduler, wall_s() - _USAGE_OVERDUE_S
        heard = {process: each for process, each in self._heard.items() if leads or each.heard_at <= overdue_at}
        try:
            for _ in range(_WRITES_AT_MIDNIGHT):
                # Nothing is awaited between deciding and writing, so the write expects the revision decided on.
                if entry := next_entry(self._store.records, heard, wall_s()):
                    await self._store.put(entry)
        except (Conflict, Unavailable) as error:
            log.debug("usage will be recorded at the next try: %s", error)
        self._heard = unrecorded(self._store.records, self._heard)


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


class Scheduler(StoreService[Tick | ProposeMove | AbortMove]):
    """Places streams and jobs. It keeps nothing that the store and the next heartbeats cannot give back.

    So a restart needs no special path. A standby reads and listens as the leader does, and takes over in one write.
    """

    role = "scheduler"
    steady_refresh_s = 3.0  # A standby takes over once we report that the store is out of our reach.

    def __init__(self, name: str, control: ControlPlane, policy: PlacementPolicy = Pool) -> None:
        super().__init__(name, control)
        self._usage = UsageRecorder(name, self._store)
        self._jobs = JobController(self._store, control)
        self._policy = policy
        self._monitor = LoadMonitor(policy)
        self._requests: dict[str, Request] = {}
        self._quotas_sent: dict[str, QuotaUpdate] = {}
        self._placements = 0
        self._workers_alive = 0

    async def start(self) -> None:
        self._membership = await self.keep_membership(self._on_heartbeat)
        self.spawn(self._usage.run())
        self.spawn(answer_attempt_checks(self.control, self._store))
        await self.listen(STORE_CHANGES, self._on_store_change, StoreChanged)
        await self.listen(SCHEDULERS, self.tell, ProposeMove, AbortMove)
        self.spawn(self._keep_ticking())
        await super().start()

    async def handle(self, message: Tick | ProposeMove | AbortMove) -> None:
        if not isinstance(message, Tick):
            if len(self._requests) < _MAX_REQUESTS:  # The migrator repeats them.
                self._requests[message.stream] = message
            self._note_change()
            self.tell_once(Tick())
            return
        requests, self._requests = self._requests, {}
        try:
            if await self._refresh_if_due():
                self._quotas_sent.clear()  # So that one which was lost is sent again.
            if self._membership.is_current(now_s()) and await self._lead():
                has_changed = await self._assign(requests)
                if self._monitor.is_due(self._store.records, now_s(), has_changed=has_changed):
                    await self._send_quotas()
                for member, update in plan_updates(self._store.records, self._membership):
                    self.pace.quicken()
                    await self.send(inbox(member.heartbeat.role, member.name), update)
                await self._jobs.reconcile(self._membership)
                if self._store.records.of(JobRecord):
                    self.pace.quicken()
        except Conflict as error:
            log.debug("will try again at the next tick: %s", error)
            self._note_change()
        except Unavailable as error:
            self._note_outage(error)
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

    async def _keep_ticking(self) -> None:
        """Tenants' quotas follow their loads, which change without notice."""
        while True:
            self.tell_once(Tick())
            has_quotas = is_shared(self._store.records)
            await self.pace.wait(_TICK_S, REVIEW_PERIOD_S if has_quotas else _STEADY_TICK_S)

    def _on_store_change(self, _: StoreChanged) -> None:
        self._note_change()
        self.tell_once(Tick())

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
            await self._store.announce()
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
            if update != self._quotas_sent.get(worker):
                await self.send(inbox("worker", worker), update)
        self._quotas_sent = review.quotas
        self._requests |= {each.stream: each for each in review.reassignments}
