"""Listens to workers' counters, and stores what `policy.tenancy.metering` makes of them."""

import asyncio
import logging

from dualplane.policy.cluster.leadership import leader
from dualplane.policy.tenancy.metering import next_entry, process_of, progress, unrecorded
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import wait_for_any, wall_s
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import MeterReading

log = logging.getLogger(__name__)

_PERIOD_S = 2.0
_OVERDUE_S = 2 * _PERIOD_S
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
            await wait_for_any(self._worker_left, timeout_s=_PERIOD_S)
            self._worker_left.clear()
            await self.record()

    async def record(self) -> None:
        leads, overdue_at = leader(self._store.records) == self._scheduler, wall_s() - _OVERDUE_S
        heard = {process: each for process, each in self._heard.items() if leads or each.heard_at <= overdue_at}
        try:
            for _ in range(_WRITES_AT_MIDNIGHT):
                # Nothing is awaited between deciding and writing, so the write expects the revision decided on.
                if entry := next_entry(self._store.records, heard, wall_s()):
                    await self._store.put(entry)
        except (Conflict, Unavailable) as error:
            log.debug("usage will be recorded at the next try: %s", error)
        self._heard = unrecorded(self._store.records, self._heard)
