"""Takes old marks of deletions out of the store, and only then tells the other services to drop theirs."""

from dualplane.policy.cluster.tombstones import next_sweep, tombstones_until
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import now_s, wall_s

_PERIOD_S = 60.0
_AT_ONCE = 20  # It shares a task with the video jobs.


class Sweeper:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._due_s = 0.0

    async def attend(self) -> None:
        if now_s() < self._due_s:
            return
        if sweep := next_sweep(self._store.records, wall_s()):
            stale = tombstones_until(self._store.records, sweep.swept)
            for kind, name in stale[:_AT_ONCE]:
                await self._store.forget(kind, name)
            if len(stale) > _AT_ONCE:
                return
            await self._store.put(sweep)
        self._due_s = now_s() + _PERIOD_S
