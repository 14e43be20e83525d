"""Takes old tombstones out of the store, and only then tells the other services to drop theirs."""

import contextlib
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from dualplane.policy.cluster.records import Records
from dualplane.policy.cluster.tombstones import next_sweep, tombstones_until
from dualplane.runtime.control.plane import Conflict, ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import OutputRecord, ScrubRecord, StreamRecord, SweepRecord
from dualplane.schemas.records.jobs import JobRecord

log = logging.getLogger(__name__)


async def sweep_tombstones(store: Store) -> None:
    if sweep := next_sweep(store.records, wall_s()):
        with contextlib.suppress(Conflict, Unavailable):  # The next sweep goes on where this one stopped.
            for kind, name in tombstones_until(store.records, sweep.swept):
                await store.forget(kind, name)
            await store.put(sweep)


_MARK = "secrets"
_KEYS_A_TURN = 50

Turn = Callable[[], AbstractAsyncContextManager[None]]


def is_scrubbed(store: Store) -> bool:
    return _MARK in store.records.of(ScrubRecord) and not store.in_clear


async def scrub(store: Store, control: ControlPlane, turn: Turn) -> None:
    """Inside a `turn`, the store is fresh and the gateway's own edits wait, so that none meets a conflict."""
    if is_scrubbed(store):
        return
    async with turn():
        await store.delete(ScrubRecord, _MARK)  # First: once they are sealed, nothing else tells that work is left.
        for kind, name in list(store.in_clear):
            if record := store.records.of(kind).get(name):
                await store.put(record)
    if _may_have_held_secrets(store.records):
        await _write_all_again(control, await control.start_new_file(), turn)
        log.info("the store's files hold no secret in clear")
    async with turn():
        if not store.in_clear:
            await store.put(ScrubRecord(name=_MARK, at=wall_s()))


def _may_have_held_secrets(records: Records) -> bool:
    """A record that was deleted leaves a mark, and a mark that was swept leaves the record of the sweep."""
    return bool(records.written(StreamRecord, OutputRecord, JobRecord, SweepRecord))


async def _write_all_again(control: ControlPlane, until: int, turn: Turn) -> None:
    """Marks of deletions too, and kinds that this release does not know."""
    entries = [entry for entry in (await control.changes(0)).entries if entry.revision <= until]
    for start in range(0, len(entries), _KEYS_A_TURN):
        async with turn():
            for entry in entries[start : start + _KEYS_A_TURN]:
                with contextlib.suppress(Conflict):  # Its owner has just written it, which does as well.
                    await control.write(entry.key, entry.value, entry.revision)
