"""Calls the blocking store from threads: one that writes, and a few that answer questions."""

import asyncio
import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

from dualplane.runtime.service.timing import backoff, now_s
from dualplane.schemas.errors import DualplaneError, Unavailable

if TYPE_CHECKING:
    from dualplane.history.store.history_store import HistoryStore

log = logging.getLogger(__name__)

T = TypeVar("T")
Lookup = Literal["query", "picture"]

_MOST_PAUSE_S = 2.0
_STUCK_S = 30.0
_STUCK = f"its database has not finished a write in {_STUCK_S:g} s; check the database and its disk"
_THREADS: dict[Lookup, int] = {"query": 4, "picture": 2}
"""Apart, so that slow queries delay no alarm's picture. One tenant gets half of them at most."""
_MOST_WAITING = 128
"""Of one tenant's lookups of one kind."""
_BUSY = "the history is busy with this tenant's other requests; try again in a moment"


class StoreThreads:
    """Writes are made in the order in which they were asked for, so every tenant's queues get their turn."""

    def __init__(self, url: str | None, folder: Path) -> None:
        self._url = url
        self._folder = folder
        self._store: HistoryStore | None = None
        self._failures: dict[object, str] = {}
        """Why each write that is being retried has last failed."""
        self._writes = 0
        self._progress_s = 0.0
        """When a write last ended, or the thread was given one after a rest."""
        self._writer = ThreadPoolExecutor(1, "history-write")
        self._pools = {kind: ThreadPoolExecutor(count, f"history-{kind}") for kind, count in _THREADS.items()}
        self._waiting = Counter[tuple[str, Lookup]]()
        self._turns = defaultdict[str, dict[Lookup, asyncio.Semaphore]](
            lambda: {kind: asyncio.Semaphore(count // 2) for kind, count in _THREADS.items()}
        )

    @property
    def problem(self) -> str | None:
        is_stuck = self._writes > 0 and now_s() - self._progress_s > _STUCK_S
        return next(iter(self._failures.values()), _STUCK if is_stuck else None)

    @property
    def is_open(self) -> bool:
        return self._store is not None

    async def open(self) -> None:
        """Tries until the database is there, and up to date."""
        self._store = await self._until_done(self._open)

    async def write(self, work: Callable[["HistoryStore"], T]) -> T:
        """Tries for as long as the database is down or full."""
        store = self._store
        assert store is not None
        return await self._until_done(lambda: work(store))

    async def read(self, tenant: str, kind: Lookup, work: Callable[["HistoryStore"], T]) -> T:
        if self._store is None:
            raise Unavailable(self.problem or "the history service is opening its database; try again in a moment")
        async with self._turn(tenant, kind):
            return await asyncio.get_running_loop().run_in_executor(self._pools[kind], work, self._store)

    def close(self) -> None:
        """A write that is under way ends first. Nobody acknowledges it, so it will be repeated."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        if self._store:
            self._writer.submit(self._store.close)
        self._writer.shutdown(wait=False)

    def _open(self) -> "HistoryStore":
        # Here, so that only this service pays for SQLAlchemy's import, and its first heartbeat does not wait for it.
        from dualplane.history.store.history_store import HistoryStore

        store = HistoryStore(self._url, self._folder)
        try:
            store.migrate()
        except DualplaneError:
            store.close()
            raise
        return store

    async def _until_done(self, work: Callable[[], T]) -> T:
        key, pauses = object(), backoff(max_s=_MOST_PAUSE_S)
        try:
            while True:
                try:
                    return await self._try_once(work)
                except DualplaneError as error:
                    if str(error) not in self._failures.values():
                        log.warning("%s", error)
                    self._failures[key] = str(error)
                await asyncio.sleep(next(pauses))
        finally:
            self._failures.pop(key, None)

    async def _try_once(self, work: Callable[[], T]) -> T:
        if not self._writes:
            self._progress_s = now_s()
        self._writes += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._writer, work)
        finally:
            self._writes, self._progress_s = self._writes - 1, now_s()

    @contextlib.asynccontextmanager
    async def _turn(self, tenant: str, kind: Lookup) -> AsyncIterator[None]:
        if self._waiting[tenant, kind] >= _MOST_WAITING:
            raise Unavailable(_BUSY)
        self._waiting[tenant, kind] += 1
        try:
            async with self._turns[tenant][kind]:
                yield
        finally:
            self._waiting -= {(tenant, kind): 1}
            if not any(self._waiting[tenant, each] for each in _THREADS):
                del self._turns[tenant]
