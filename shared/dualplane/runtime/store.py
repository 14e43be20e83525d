"""A service's copy of the stored records, and typed writes through it."""

import asyncio
import logging

from dualplane.policy.records import Records
from dualplane.runtime.control import STORE_CHANGES, ControlPlane
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.control import StoreChanged
from dualplane.schemas.records import RECORDS, Record

log = logging.getLogger(__name__)

_BY_KIND = {record.kind: record for record in RECORDS}


class Store:
    """A write succeeds only if this copy has the key's latest revision; otherwise it raises `Conflict`."""

    def __init__(self, control: ControlPlane) -> None:
        self.records = Records()
        self.loaded = False
        self._control = control
        self._revision = 0
        self._refreshing = asyncio.Lock()

    async def refresh(self) -> None:
        async with self._refreshing:
            changes = await self._control.changes(self._revision)
            if changes.from_start:
                if self.loaded:
                    log.error("the store was lost; running streams carry on, but apply the site file again")
                self.records.forget_before(changes.entries[0].revision if changes.entries else changes.revision)
            for entry in changes.entries:
                kind, _, name = entry.key.partition("/")
                if kind not in _BY_KIND:
                    continue  # A later release's.
                try:
                    record = None if entry.value is None else decode(entry.value, _BY_KIND[kind])
                except Malformed as error:
                    log.error("the stored %s is unreadable, and is left alone: %s", entry.key, error)
                else:
                    self.records.note(_BY_KIND[kind], name, record, entry.revision)
            self._revision = changes.revision
            self.loaded = True

    async def put(self, record: Record) -> None:
        await self._write(type(record), record.name, record)

    async def delete(self, kind: type[Record], name: str) -> None:
        if name in self.records.of(kind):
            await self._write(kind, name, None)

    async def forget(self, kind: type[Record], name: str) -> None:
        """Drops the mark of a deletion, for a name that is never used again. Each slows every service's start."""
        if self.records.was_deleted(kind, name):
            await self._control.forget(f"{kind.kind}/{name}", self.records.revision(kind, name) or 0)
            self.records.forget(kind, name)

    async def announce(self) -> None:
        """Call after a series of writes, so that others read them at once."""
        await self._control.publish(STORE_CHANGES, encode(StoreChanged()))

    async def _write(self, kind: type[Record], name: str, record: Record | None) -> None:
        value = None if record is None else encode(record)
        revision = await self._control.write(f"{kind.kind}/{name}", value, self.records.revision(kind, name))
        self.records.note(kind, name, record, revision)
