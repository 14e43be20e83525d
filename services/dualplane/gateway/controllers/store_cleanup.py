"""Cleans the store: sweeps old tombstones, and seals the secrets that an earlier release stored in clear.

NATS keeps an overwritten value until every other value in its file is overwritten too. So to get the clear bytes out
of its files, we have it start a new file, and write each key again as it is. Every step is a compare-and-set of one
key, and the store is whole between any two: after a crash the next gateway starts over, and the other services see no
more than edits that change nothing.
"""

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
_RECORD_NAME = "secrets"
_KEYS_AT_ONCE = 50

Editing = Callable[[], AbstractAsyncContextManager[object]]


async def sweep_tombstones(store: Store) -> None:
    """Only afterwards does it tell the other services to drop theirs."""
    if sweep := next_sweep(store.records, wall_s()):
        with contextlib.suppress(Conflict, Unavailable):  # The next sweep goes on where this one stopped.
            for kind, name in tombstones_until(store.records, sweep.swept):
                await store.forget(kind, name)
            await store.put(sweep)


def is_scrubbed(store: Store) -> bool:
    return _RECORD_NAME in store.records.of(ScrubRecord) and not store.in_clear


async def scrub(store: Store, control: ControlPlane, editing: Editing) -> None:
    """Inside `editing`, the store is fresh and the gateway's own edits wait, so that none meets a conflict."""
    if is_scrubbed(store):
        return
    async with editing():
        # First: once they are sealed, nothing else tells that work is left.
        await store.delete(ScrubRecord, _RECORD_NAME)
        for kind, name in list(store.in_clear):
            if record := store.records.of(kind).get(name):
                await store.put(record)
    if _may_have_held_secrets(store.records):
        await _write_all_again(control, await control.start_new_file(), editing)
        log.info("the store's files hold no secret in clear")
    async with editing():
        if not store.in_clear:
            await store.put(ScrubRecord(name=_RECORD_NAME, at=wall_s()))


def _may_have_held_secrets(records: Records) -> bool:
    """A record that was deleted leaves a tombstone, and a tombstone that was swept leaves the record of the sweep."""
    return bool(records.written(StreamRecord, OutputRecord, JobRecord, SweepRecord))


async def _write_all_again(control: ControlPlane, until: int, editing: Editing) -> None:
    """Tombstones too, and kinds that this release does not know."""
    entries = [entry for entry in (await control.changes(0)).entries if entry.revision <= until]
    for start in range(0, len(entries), _KEYS_AT_ONCE):
        async with editing():
            for entry in entries[start : start + _KEYS_AT_ONCE]:
                with contextlib.suppress(Conflict):  # Its owner has just written it, which does as well.
                    await control.write(entry.key, entry.value, entry.revision)
