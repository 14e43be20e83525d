"""Tells the history what became of each stream's frames. No result ever waits for it."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Iterable, Sequence

from dualplane.runtime.data.plane import DataPlane, Missing
from dualplane.runtime.service.timing import backoff, first_to_end, wall_s
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.limits import MIB
from dualplane.schemas.wire.history import REPORT_PERIOD_S, REPORTS_KEY, OutcomeReport
from dualplane.schemas.wire.results import Gap, Result
from dualplane.worker.streams.active_stream import ActiveStream
from dualplane.worker.telemetry.outcome_spans import TenantOutcomes

log = logging.getLogger(__name__)

MOST_WAITING_BYTES = 4 * MIB
"""For each tenant. Beyond it the oldest reports go, and the history calls their frames `unknown`."""
_TIMER_SLACK_S = 0.05


class _Outbox:
    """One tenant's reports that no broker has confirmed."""

    def __init__(self) -> None:
        self.bodies: deque[bytes] = deque()
        self.size_bytes = 0
        self.has_shed = False

    def put(self, body: bytes) -> None:
        self.bodies.append(body)
        self.size_bytes += len(body)

    def pop(self) -> None:
        self.size_bytes -= len(self.bodies.popleft())


class OutcomeReporter:
    """Publishes each tenant's reports, on any broker that takes them."""

    def __init__(self, planes: Iterable[DataPlane]) -> None:
        self._planes = list(planes)
        self._tenants: dict[str, TenantOutcomes] = {}
        self._outboxes: dict[str, _Outbox] = {}
        self._has_reports = asyncio.Event()

    @property
    def has_sent_all(self) -> bool:
        return not self._outboxes

    def start(self, stream: ActiveStream) -> None:
        if _is_reported(stream):
            self._queue(stream.tenant, self._of(stream.tenant).start(stream, wall_s()))

    def note_published(self, stream: ActiveStream, outcomes: Sequence[Result | Gap]) -> None:
        if stream.is_video_job:  # The marker of its end is no frame.
            outcomes = [each for each in outcomes if isinstance(each, Gap) or not each.meta.get("is_end")]
        if _is_reported(stream) and (tenant := self._of(stream.tenant)).add(stream, outcomes):
            self._queue(stream.tenant, tenant.cut(wall_s()))

    def end(self, stream: ActiveStream) -> None:
        if tenant := self._tenants.get(stream.tenant):
            self._queue(stream.tenant, tenant.end(stream, wall_s()))
            if tenant.is_empty:
                del self._tenants[stream.tenant]

    def cut_all(self) -> None:
        for name, tenant in self._tenants.items():
            self._queue(name, tenant.cut(wall_s()))

    async def run(self) -> None:
        await first_to_end(self._keep_cutting(), self._keep_sending())

    async def _keep_cutting(self) -> None:
        while True:
            await asyncio.sleep(REPORT_PERIOD_S - (wall_s() + _TIMER_SLACK_S) % REPORT_PERIOD_S + _TIMER_SLACK_S)
            now = math.floor((wall_s() + _TIMER_SLACK_S) / REPORT_PERIOD_S) * REPORT_PERIOD_S
            for name, tenant in self._tenants.items():
                self._queue(name, tenant.tick(now))
            self._tenants = {name: tenant for name, tenant in self._tenants.items() if not tenant.is_empty}

    async def _keep_sending(self) -> None:
        while True:
            await self._has_reports.wait()
            pauses = backoff(max_s=REPORT_PERIOD_S)
            while self._outboxes:
                if not all(await asyncio.gather(*map(self._send, list(self._outboxes)))):
                    await asyncio.sleep(next(pauses))
            self._has_reports.clear()

    async def _send(self, tenant: str) -> bool:
        outbox = self._outboxes[tenant]
        while outbox.bodies:
            if not await self._publish(tenant, body := outbox.bodies[0]):
                return False
            if outbox.bodies and outbox.bodies[0] is body:  # Unless it was shed meanwhile.
                outbox.pop()
        del self._outboxes[tenant]
        return True

    async def _publish(self, tenant: str, body: bytes) -> bool:
        """Also true if the tenant has been removed. The results' publisher reports a broker's trouble."""
        errors: list[DualplaneError] = []
        for plane in list(self._planes):
            try:
                await plane.publish(tenant, [REPORTS_KEY], body, persistent=True)
            except DualplaneError as error:
                errors.append(error)
                self._planes.remove(plane)
                self._planes.append(plane)
            else:
                return True
        return all(isinstance(each, Missing) for each in errors)

    def _of(self, tenant: str) -> TenantOutcomes:
        return self._tenants.get(tenant) or self._tenants.setdefault(tenant, TenantOutcomes(wall_s()))

    def _queue(self, tenant: str, report: OutcomeReport | None) -> None:
        if report is None:
            return
        outbox = self._outboxes.setdefault(tenant, _Outbox())
        outbox.put(encode(report))
        while outbox.size_bytes > MOST_WAITING_BYTES and len(outbox.bodies) > 1:
            outbox.pop()
            if not outbox.has_shed:
                log.warning("no broker takes tenant %s's reports, and the oldest go", tenant, extra={"tenant": tenant})
            outbox.has_shed = True
        self._has_reports.set()


def _is_reported(stream: ActiveStream) -> bool:
    return stream.is_video_job or not stream.is_internal
