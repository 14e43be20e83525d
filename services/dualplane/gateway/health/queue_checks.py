"""Asks the brokers whether frames wait for streams that have gone quiet."""

import asyncio
import contextlib
import math
from collections.abc import Sequence

from dualplane.policy.records import Records
from dualplane.runtime.brokers import DataPlanes, on_each
from dualplane.runtime.timing import now_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.queues import frame_queue
from dualplane.schemas.records import StreamRecord

_PERIOD_S = 1.0
_AGAIN_AFTER_S = 2.0
_MOST_AT_ONCE = 20
_PATIENCE_S = 3.0


class QueueChecks:
    """A site may have hundreds of idle streams, so they take turns."""

    def __init__(self, records: Records, planes: DataPlanes) -> None:
        self.queued: dict[str, bool] = {}
        self._records = records
        self._planes = planes
        self._asked_s: dict[str, float] = {}

    def watch(self, streams: Sequence[str]) -> None:
        self._asked_s = {name: self._asked_s.get(name, -math.inf) for name in streams}
        self.queued = {name: is_queued for name, is_queued in self.queued.items() if name in self._asked_s}

    async def run(self) -> None:
        while True:
            due = [name for name, asked_s in self._asked_s.items() if now_s() - asked_s >= _AGAIN_AFTER_S]
            await asyncio.gather(*map(self._ask, sorted(due, key=self._asked_s.__getitem__)[:_MOST_AT_ONCE]))
            await asyncio.sleep(_PERIOD_S)

    async def _ask(self, name: str) -> None:
        if (stream := self._records.of(StreamRecord).get(name)) is None or name not in self._asked_s:
            return
        self._asked_s[name], queue = now_s(), frame_queue(name, stream.spec.delivery)
        is_queued = True  # A queue that cannot say so takes no frames either.
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                backlogs = await on_each(self._planes, lambda plane: plane.backlog(queue))
            is_queued = any(backlog.waiting for backlog in backlogs.values())
        self.queued[name] = is_queued
