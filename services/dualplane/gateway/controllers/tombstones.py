"""Takes old tombstones out of the store, and only then tells the other services to drop theirs."""

import contextlib

from dualplane.policy.cluster.tombstones import next_sweep, tombstones_until
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.errors import Unavailable


async def sweep_tombstones(store: Store) -> None:
    if sweep := next_sweep(store.records, wall_s()):
        with contextlib.suppress(Conflict, Unavailable):  # The next sweep goes on where this one stopped.
            for kind, name in tombstones_until(store.records, sweep.swept):
                await store.forget(kind, name)
            await store.put(sweep)
