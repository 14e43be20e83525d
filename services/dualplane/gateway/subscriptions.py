"""Makes and deletes the queues that subscribers read."""

import contextlib
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from dualplane.gateway.editor import Editor
from dualplane.gateway.fixes import delete_command
from dualplane.gateway.site_plan import Step, tenants, unknown_tenant
from dualplane.gateway.tenant_limits import check_limits
from dualplane.runtime.store import Store
from dualplane.runtime.timing import now_s
from dualplane.schemas.api import Feed, Subscribe
from dualplane.schemas.errors import NotFound, Refused, Unavailable, suggest
from dualplane.schemas.names import name_of, subscription_name, tenant_of
from dualplane.schemas.queues import durable_queue, passing_queue
from dualplane.schemas.records import CursorRecord, RunPosition, SubscriptionRecord

_READERS_REMEMBERED = 1024
_READER_SILENCE_S = 60.0


class Opened(NamedTuple):
    feeds: list[Feed]
    reader: str | None = None
    """Names a reader of every tenant."""


class _PassingReader(NamedTuple):
    pattern: str
    asked_s: float


class Subscriptions:
    def __init__(self, editor: Editor, store: Store) -> None:
        self._editor = editor
        self._store = store
        self._records = store.records
        self._readers: dict[str, _PassingReader] = {}
        """Those that follow every tenant, in the order in which they last asked."""
        editor.on_new_tenant.append(self._declare_for_readers)

    async def open(self, wanted: Subscribe) -> Opened:
        with contextlib.suppress(Unavailable):  # What we know will do: results flow without the control plane.
            await self._store.refresh()
        tenant, nonce = tenant_of(wanted.pattern), secrets.token_hex(16)
        if tenant != "*":
            if tenant not in (known := tenants(self._records)):
                raise unknown_tenant(tenant, known)
            return Opened([await self._feed(tenant, wanted, nonce)])
        reader = wanted.reader or nonce
        if wanted.durable is None:
            self._remember(reader, wanted.pattern)
        if wanted.reader:
            return Opened(await self._new_feeds(wanted, reader), reader)
        feeds: dict[str, Feed] = {}
        while missing := [each for each in tenants(self._records) if each not in feeds]:  # One may be made meanwhile.
            feeds[missing[0]] = await self._feed(missing[0], wanted, reader)
        return Opened(list(feeds.values()), reader)

    def find(self, name: str) -> SubscriptionRecord:
        known = self._records.of(SubscriptionRecord)
        if name not in known:
            siblings = [other for other in known if tenant_of(other) == tenant_of(name)]
            raise NotFound(f"there is no subscription {name!r}; {suggest(name, siblings)}")
        return known[name]

    async def save_cursor(self, name: str, positions: Sequence[RunPosition]) -> None:
        async with self._editor.editing():
            await self._store.put(CursorRecord(name=self.find(name).name, positions=list(positions)))

    async def delete(self, name: str, *, force: bool) -> None:
        async with self._editor.editing():
            step = Step(self.find(name), None)
            if not force:
                await self._editor.check_nothing_is_lost([step])
            await self._editor.perform(step)

    async def _feed(self, tenant: str, wanted: Subscribe, nonce: str) -> Feed:
        pattern = f"{tenant}/{name_of(wanted.pattern)}"
        if wanted.durable is None:
            queue = passing_queue(pattern, nonce)
            await self._editor.declare_passing(queue)
            return Feed(queue=queue)
        name = subscription_name(tenant, wanted.durable)
        if wanted.create:
            await self._create(
                SubscriptionRecord(name=name, pattern=pattern, every_tenant=tenant_of(wanted.pattern) == "*")
            )
        record = self.find(name)
        if record.pattern != pattern:
            raise Refused(
                f"subscription {name} follows {record.pattern}; "
                f"use that pattern or another name, or run {delete_command('subscription', name)}"
            )
        cursor = self._records.of(CursorRecord).get(name)
        return Feed(queue=durable_queue(name, pattern), cursor=cursor.positions if cursor else [])

    async def _create(self, new: SubscriptionRecord) -> None:
        if (step := self._step_to(new)) is None:
            return
        try:
            async with self._editor.editing():
                if step := self._step_to(new):
                    check_limits(self._records, [new])
                    await self._editor.perform(step)
        except Unavailable:
            if new.name not in self._records.of(SubscriptionRecord):  # One that exists is read without the store.
                raise

    def _step_to(self, new: SubscriptionRecord) -> Step | None:
        old = self._records.of(SubscriptionRecord).get(new.name)
        if old is None:
            return Step(None, new)
        if old.pattern == new.pattern and new.every_tenant and not old.every_tenant:
            return Step(old, old.model_copy(update={"every_tenant": True}))
        return None

    async def _new_feeds(self, wanted: Subscribe, reader: str) -> list[Feed]:
        """A durable subscription's part is made with its tenant. One that is missing was deleted, and stays so."""
        feeds, existing = [], wanted.model_copy(update={"create": False})
        for tenant in sorted(set(tenants(self._records)).difference(wanted.known_tenants)):
            with contextlib.suppress(NotFound, Refused):
                feeds.append(await self._feed(tenant, existing, reader))
        return feeds

    def _remember(self, reader: str, pattern: str) -> None:
        self._readers.pop(reader, None)
        self._readers[reader] = _PassingReader(pattern, now_s())
        if len(self._readers) > _READERS_REMEMBERED:
            del self._readers[next(iter(self._readers))]

    async def _declare_for_readers(self, tenant: str) -> None:
        """Before the tenant has a stream, so that its first results wait until each reader next asks."""
        for reader, (pattern, asked_s) in list(self._readers.items()):
            if now_s() - asked_s < _READER_SILENCE_S:
                with contextlib.suppress(Refused, Unavailable):  # It is tried again when the reader asks.
                    await self._feed(tenant, Subscribe(pattern=pattern), reader)
