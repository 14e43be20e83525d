"""A service's copy of the stored records, and typed writes through it."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable

from dualplane.policy.cluster.records import Records
from dualplane.policy.cluster.tombstones import SWEPT, last_sweep, tombstones_until
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import STORE_CHANGES, Conflict, ControlPlane, Entry
from dualplane.runtime.control.sealing import CannotOpen, has_clear_secrets, seal, unseal
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.control.messages import StoreChanged
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.cluster import RECORDS

log = logging.getLogger(__name__)

_BY_KIND = {record.kind: record for record in RECORDS}


class Store:
    """Keeps `records` in step with the store, and writes through to it.

    A write succeeds only if this copy has the key's latest revision; otherwise it raises `Conflict`.
    """

    def __init__(self, control: ControlPlane, keys: Keys | None = None) -> None:
        """With `keys`, secrets are sealed as they are written, and `records` has them open if the keys fit."""
        self.records = Records()
        self.loaded = False
        self._keys = keys
        self._unsealed: dict[tuple[type[Record], str], int] = {}
        self._control = control
        self._revision = 0
        self._conflicted: tuple[type[Record], str, int | None] | None = None
        """The last write that met a conflict, with the revision that it expected."""
        self._refreshing = asyncio.Lock()

    @property
    def in_clear(self) -> list[tuple[type[Record], str]]:
        """The records whose secrets an earlier release has stored as they are. Known only with keys."""
        return [key for key, revision in self._unsealed.items() if self.records.revision(*key) == revision]

    async def refresh(self) -> None:
        async with self._refreshing:
            changes = await self._control.changes(self._revision)
            if changes.from_start:
                if self.loaded:
                    log.error("the store was lost; running streams carry on, but apply the site file again")
                self.records.forget_before(changes.entries[0].revision if changes.entries else changes.revision)
            before = last_sweep(self.records)
            self._apply(changes.entries)
            if (sweep := last_sweep(self.records)) != before:
                for kind, name in tombstones_until(self.records, sweep.swept):
                    self.records.forget(kind, name)
            if not changes.from_start and (self._revision < sweep.swept or self._conflict_is_unexplained()):
                await self._read_all_again()
            self._conflicted = None
            self._revision = changes.revision
            self.loaded = True

    async def put(self, record: Record) -> None:
        await self._write(type(record), record.name, record)

    async def delete(self, kind: type[Record], name: str) -> None:
        if name in self.records.of(kind):
            await self._write(kind, name, None)

    async def mark_absent(self, kind: type[Record], name: str) -> None:
        """Proves that the store has no such record, not even an unreadable one, or raises `Conflict`."""
        if name in self.records.of(kind):
            raise Conflict(f"{_key(kind, name)} exists")
        await self._write(kind, name, None)

    async def forget(self, kind: type[Record], name: str) -> None:
        """Drops a deletion's tombstone. Other copies keep theirs until the sweep is stored."""
        if self.records.was_deleted(kind, name):
            await self._control.forget(_key(kind, name), self.records.revision(kind, name) or 0)
            if self.records.was_deleted(kind, name):  # Another task may have used the name again.
                self.records.forget(kind, name)

    async def announce(self) -> None:
        """Call after a series of writes, so that others read them at once."""
        await self._control.publish(STORE_CHANGES, encode(StoreChanged()))

    async def _write(self, kind: type[Record], name: str, record: Record | None) -> None:
        value = None if record is None else encode(seal(record, self._keys) if self._keys else record)
        expected = self.records.revision(kind, name)
        try:
            revision = await self._control.write(_key(kind, name), value, expected)
        except Conflict:
            self._conflicted = (kind, name, expected) if kind in SWEPT else self._conflicted
            raise
        self.records.note(kind, name, record, revision)

    def _apply(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            kind, _, name = entry.key.partition("/")
            if kind not in _BY_KIND:
                continue  # A later release's.
            try:
                record = None if entry.value is None else decode(entry.value, _BY_KIND[kind])
            except Malformed as error:
                log.error("the stored %s is unreadable, and is left alone: %s", entry.key, error)
            else:
                if record and self._keys:
                    if has_clear_secrets(record):
                        self._unsealed[type(record), name] = entry.revision
                    with contextlib.suppress(CannotOpen):  # It stays sealed, and the status says so.
                        record = unseal(record, self._keys)
                self.records.note(_BY_KIND[kind], name, record, entry.revision)

    def _conflict_is_unexplained(self) -> bool:
        """Then a sweep is under way, or a crash of NATS has undone part of one."""
        if self._conflicted is None or not last_sweep(self.records).due:
            return False
        kind, name, expected = self._conflicted
        return self.records.revision(kind, name) == expected

    async def _read_all_again(self) -> None:
        """A swept tombstone leaves no entry to read, so only a full listing shows that it is gone."""
        whole = await self._control.changes(0)
        keys = {entry.key for entry in whole.entries}
        for (kind, name), revision in self.records.written(*SWEPT).items():
            if revision <= whole.revision and _key(kind, name) not in keys:
                self.records.forget(kind, name)
        self._apply(whole.entries)


def _key(kind: type[Record], name: str) -> str:
    return f"{kind.kind}/{name}"
