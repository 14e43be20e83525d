"""Stores what `policy.jobs.runs` decides, and only then tells the runners."""

import logging
from itertools import islice

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.jobs.active import RUNNER
from dualplane.policy.jobs.completion import records_to_delete
from dualplane.policy.jobs.planner import WRITES_AT_ONCE, JobPlanner
from dualplane.policy.jobs.reconciliation import plan_job_updates
from dualplane.runtime.control.plane import ControlPlane, inbox
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.codec import encode
from dualplane.schemas.records.jobs import JobRun, PastJob

log = logging.getLogger(__name__)


class JobController:
    def __init__(self, store: Store, control: ControlPlane) -> None:
        self.starts = 0
        self.preemptions = 0
        self._store = store
        self._control = control
        self._planner = JobPlanner()

    async def attend(self, membership: Membership) -> None:
        records = self._store.records
        settled = self._planner.settle(records, membership, now_s(), wall_s())
        for record in settled:
            await self._put(record)
        # Writing takes time, in which we may have lost touch with the runners.
        planned = self._planner.plan(records, membership, now_s(), wall_s()) if membership.is_current(now_s()) else []
        for run in planned:
            await self._put(run)
        for runner, orders in list(plan_job_updates(records, membership)):
            await self._control.publish(inbox(RUNNER, runner), encode(orders))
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
