"""Watches the brokers, the services and the streams, and keeps in the store what a later gateway must know."""

import contextlib
from collections.abc import Callable, Set

from dualplane.gateway.health.probes import QueueProbe, RabbitProbe
from dualplane.gateway.health.progress import ProgressTracker, activities, quiet_streams
from dualplane.gateway.health.root_causes import ProblemStartTimes, for_tenant, root_causes
from dualplane.gateway.health.services import broker_problems, takes_no_frames
from dualplane.gateway.state.expected_services import plan_service_records
from dualplane.gateway.status.cluster import Observations, build_status
from dualplane.gateway.status.tenant_view import tenant_view
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem, Status
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import OnsetRecord, OutputRecord, ServiceRecord, StreamRecord

_STREAMS_PER_CHECK = 500
"""With more streams than this, checks are skipped in proportion."""
_CUT_OFF_S = 2.0
_RECORD_NAME = "problems"
_IDLE = f"{causes.IDLE} "
_NATS_DOWN = (
    "the gateway cannot reach it, so these figures are old. Running streams carry on, but nothing can be changed or "
    "fail over; start NATS, or check the gateway's link to it"
)


class HealthMonitor:
    """Builds the status, and remembers since when each problem has lasted."""

    def __init__(
        self,
        store: Store,
        membership: Membership,
        brokers: RabbitProbe,
        queues: QueueProbe,
        observe: Callable[[], Observations],
    ) -> None:
        """`observe` gives what the gateway's other parts know. The store must have been read."""
        self._store = store
        self._membership = membership
        self._brokers = brokers
        self._queues = queues
        self._observe = observe
        self._checks = 0
        record = store.records.of(OnsetRecord).get(_RECORD_NAME)
        self._saved = record.since if record else {}
        idle = {key.removeprefix(_IDLE): since for key, since in self._saved.items() if key.startswith(_IDLE)}
        self._progress = ProgressTracker(idle)
        self._start_times = ProblemStartTimes(
            {key: at for key, at in self._saved.items() if not key.startswith(_IDLE)}, wall_s()
        )
        self._cut_off_since: float | None = None

    def status(self, tenant: str | None = None) -> Status:
        """As that tenant may see it, or else the whole cluster's."""
        status = self._with_every_problem(for_tenants=tenant is not None)
        if tenant is None:
            return status.model_copy(update={"problems": root_causes(status.problems)})
        has_outputs = tenant in map(tenant_of, self._store.records.of(OutputRecord))
        problems = for_tenant(status.problems, tenant, has_outputs=has_outputs)
        return tenant_view(status.model_copy(update={"problems": problems}), tenant)

    def is_site_large(self) -> bool:
        return len(self._store.records.of(StreamRecord)) >= _STREAMS_PER_CHECK

    async def track(self, blocked: Set[str]) -> None:
        """Notes which streams have gone quiet. On a large site that is left to `check`, which must not slow down."""
        if not self.is_site_large():
            self._track_progress(blocked)

    async def check(self) -> None:
        """So that a problem's time is when it began, and not when somebody first asked."""
        self._checks += 1
        if self._checks >= len(self._store.records.of(StreamRecord)) / _STREAMS_PER_CHECK:
            self._checks = 0
            self._with_every_problem()

    async def save(self) -> None:
        """Stores what a later gateway must know."""
        if self._membership.hears_itself(now_s()):
            await self._save()

    async def leave(self, own_name: str) -> None:
        with contextlib.suppress(Conflict, Unavailable):
            await self._save()
            await self._store.delete(ServiceRecord, f"gateway/{own_name}")

    def _with_every_problem(self, *, for_tenants: bool = False) -> Status:
        now, seen = wall_s(), self._observe()
        self._track_progress(seen.blocked)
        own = list(broker_problems(self._brokers.alarms, len(self._brokers.names)))
        if (since := self._cut_off_since) is not None:
            own.insert(0, Problem.of("NATS", _NATS_DOWN, cause=causes.NATS_DOWN).model_copy(update={"since": since}))
        seen = seen._replace(problems=[*own, *seen.problems], inactive=self._progress.inactive)
        status = build_status(self._store.records, self._membership, seen, now, for_tenants=for_tenants)
        inactive_since = {name: each.since for name, each in seen.inactive.items()}
        problems = self._start_times.stamp(status.problems, now, inactive_since)
        return status.model_copy(update={"problems": problems, "stale_since": self._cut_off_since})

    def _track_progress(self, blocked: Set[str]) -> None:
        if (cut_off_s := self._membership.cut_off_s) >= _CUT_OFF_S:
            self._cut_off_since = self._cut_off_since or round(wall_s() - cut_off_s, 1)
            self._progress.pause()
        elif self._membership.hears_itself(now_s()):
            self._cut_off_since = None
            streams = activities(self._store.records, self._membership, self._queues.states, blocked)
            is_out = takes_no_frames(self._brokers.alarms, len(self._brokers.names))
            self._progress.update(streams, wall_s(), broker_is_out=is_out)
            self._queues.watch({} if is_out else quiet_streams(streams))

    async def _save(self) -> None:
        with contextlib.suppress(Conflict):  # With another gateway, and tried again on fresh records.
            plan = plan_service_records(self._store.records, self._membership, wall_s())
            for name in plan.delete:
                await self._store.delete(ServiceRecord, name)
            for record in plan.write:
                await self._store.put(record)
            idle = {name: each.since for name, each in self._progress.inactive.items() if not each.waits_at}
            since = self._start_times.since | {_IDLE + name: round(at, 1) for name, at in idle.items()}
            # Only when our own view changes, so that gateways that see different things do not write in turns.
            if since != self._saved:
                await self._store.put(OnsetRecord(name=_RECORD_NAME, since=since))
                self._saved = since
