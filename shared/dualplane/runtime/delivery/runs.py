"""Opens and closes runs for a service, which may publish the notices itself."""

import contextlib
import secrets
from collections.abc import Callable

from dualplane.runtime.data.brokers import DataPlanes, brokers_for, on_first
from dualplane.runtime.data.plane import Full
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.bodies import OpenedRun
from dualplane.schemas.codec import encode
from dualplane.schemas.names import routing_key, tenant_of
from dualplane.schemas.wire.queues import Queue
from dualplane.schemas.wire.results import RunNotice


def new_run_id() -> str:
    return secrets.token_hex(8)


class DirectRunManager:
    def __init__(self, stream: str, queue: Queue, planes: DataPlanes, new_id: Callable[[], str] = new_run_id) -> None:
        self._new_id = new_id
        self._stream = stream
        self._queue = queue
        self._planes = planes

    async def locate(self) -> Queue:
        return self._queue

    async def open_run(self) -> OpenedRun:
        run = self._new_id()
        await self._announce(RunNotice(stream=self._stream, run=run))
        return OpenedRun(run=run, now=wall_s())

    async def close_run(self, run: str, count: int) -> None:
        await self._announce(RunNotice(stream=self._stream, run=run, count=count))

    async def _announce(self, notice: RunNotice) -> None:
        """Through one broker only: a copy that a later reader found would reopen a run that has been answered."""
        await on_first(brokers_for(self._stream, self._planes), lambda broker: self._publish(broker, notice))

    async def _publish(self, broker: str, notice: RunNotice) -> None:
        # A full subscription must not keep a producer out, and a lossless run needs no notice.
        with contextlib.suppress(Full):
            keys = [routing_key(self._stream)]
            await self._planes[broker].publish(tenant_of(self._stream), keys, encode(notice), persistent=True)
