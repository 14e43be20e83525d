"""Asks the brokers whether frames wait for streams that have gone quiet."""

import asyncio
import contextlib
import math
from collections.abc import Mapping

from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.brokers import DataPlanes, on_each
from dualplane.runtime.data.plane import QueueDepth
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.wire.queues import frame_queue

_PERIOD_S = 1.0
_AGAIN_AFTER_S = 2.0
_MOST_AT_ONCE = 20
_PATIENCE_S = 3.0
_SOUND = QueueDepth(waiting=0, has_consumer=True)


class QueueMonitor:
    """A site may have hundreds of idle streams, so they take turns."""

    def __init__(self, records: Records, planes: DataPlanes) -> None:
        self.states: dict[str, QueueDepth] = {}
        self._records = records
        self._planes = planes
        self._is_running: Mapping[str, bool] = {}
        self._asked_s: dict[str, float] = {}

    def watch(self, streams: Mapping[str, bool]) -> None:
        """Says of each whether a worker runs it. What the broker said before that changed is void."""
        same = {name for name, is_running in streams.items() if self._is_running.get(name) == is_running}
        self._is_running = streams
        self._asked_s = {name: self._asked_s[name] if name in same else -math.inf for name in streams}
        self.states = {name: state for name, state in self.states.items() if name in same}

    async def run(self) -> None:
        while True:
            due = [name for name, asked_s in self._asked_s.items() if now_s() - asked_s >= _AGAIN_AFTER_S]
            await asyncio.gather(*map(self._ask, sorted(due, key=self._turn)[:_MOST_AT_ONCE]))
            await asyncio.sleep(_PERIOD_S)

    def _turn(self, name: str) -> tuple[bool, float]:
        """Bad news is checked again first, or a passing state would stand for long enough to count as a stall."""
        is_in_doubt = self._is_running[name] and self.states.get(name, _SOUND) != _SOUND
        return not is_in_doubt, self._asked_s[name]

    async def _ask(self, name: str) -> None:
        if (stream := self._records.of(StreamRecord).get(name)) is None or name not in self._asked_s:
            return
        self._asked_s[name], queue = now_s(), frame_queue(name, stream.spec.delivery)
        state = QueueDepth(waiting=0, has_consumer=False)  # Which is also what RabbitMQ says of a queue that hangs.
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_S):
                backlogs = (await on_each(self._planes, lambda plane: plane.backlog(queue))).values()
            state = QueueDepth(sum(each.waiting for each in backlogs), all(each.has_consumer for each in backlogs))
        if self._asked_s.get(name, -math.inf) > -math.inf:  # Else it has changed meanwhile.
            self.states[name] = state
