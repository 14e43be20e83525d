"""Asks the brokers what each durable subscription holds, so that no request for the status has to wait for them."""

import asyncio
import contextlib

from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.plane import QueueContents, Topology
from dualplane.runtime.service.timing import now_s, wait_for_any, wait_until
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import SubscriptionRecord
from dualplane.schemas.wire.queues import durable_queue

_PAUSE_S = 1.0
_PAUSE_FOR_EACH_S = 0.05
_STALE_S = 30.0
_REFRESH_TIMEOUT_S = 3.0


class SubscriptionBacklogs:
    def __init__(self, records: Records, topology: Topology) -> None:
        self._records = records
        self._topology = topology
        self._read: dict[str, tuple[float, list[QueueContents]]] = {}
        self._asked = asyncio.Event()
        self._as_of_s = 0.0

    def latest(self) -> dict[str, list[QueueContents]]:
        """By subscription, for each broker that answered."""
        oldest_s = now_s() - self._pause_s() - _STALE_S
        return {name: contents for name, (read_s, contents) in self._read.items() if read_s > oldest_s}

    async def refresh(self) -> None:
        asked_s = now_s()
        self._asked.set()
        await wait_until(lambda: self._as_of_s >= asked_s, _REFRESH_TIMEOUT_S)

    async def run(self) -> None:
        while True:
            self._asked.clear()
            started_s, read = now_s(), {}
            for name, record in list(self._records.of(SubscriptionRecord).items()):
                if not is_internal(name):
                    with contextlib.suppress(DualplaneError):  # The gateway's repairs report a broker that is down.
                        read[name] = (now_s(), await self._topology.contents(durable_queue(name, record.pattern)))
            self._read, self._as_of_s = read, started_s
            await wait_for_any(self._asked, timeout_s=self._pause_s())

    def _pause_s(self) -> float:
        return _PAUSE_S + _PAUSE_FOR_EACH_S * len(self._read)
