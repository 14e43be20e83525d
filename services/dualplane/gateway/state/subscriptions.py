"""Makes and deletes the queues that subscribers read."""

import contextlib
import secrets
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from dualplane.gateway.auth import ownership
from dualplane.gateway.auth.access import Caller
from dualplane.gateway.auth.broker_users import BrokerUsers
from dualplane.gateway.fixes import delete_command
from dualplane.gateway.queues.manager import QueueManager
from dualplane.gateway.state.site_plan import Step, check_tenant, tenants
from dualplane.gateway.state.tokens import TokenService
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.tenancy.limits import check_limits
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.delivery.subscriber import Subscriber, subscriber_for
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import Feed, Subscribe, TokenInfo
from dualplane.schemas.errors import InvalidInput, NotFound, Refused, Unavailable, suggest
from dualplane.schemas.names import name_of, subscription_name, tenant_of
from dualplane.schemas.records.cluster import CursorRecord, RunPosition, SubscriptionRecord, TokenRecord
from dualplane.schemas.wire.queues import durable_queue, temporary_queue

_READERS_REMEMBERED = 1024
_READER_SILENCE_S = 60.0


class OpenedFeeds(NamedTuple):
    """The queues that a subscriber is to read, one for each tenant."""

    feeds: list[Feed]
    reader: str | None = None
    """For a pattern that covers every tenant: the id with which its reader asks for new tenants' queues."""


class SubscriptionService:
    """Opens temporary and durable subscriptions, and keeps each durable one's owner and cursor."""

    def __init__(
        self, writer: StateWriter, queues: QueueManager, users: BrokerUsers, tokens: TokenService, data: DataPlanes
    ) -> None:
        self._queues = queues
        self._tokens = tokens
        self._data = data
        self._users = users
        self._writer = writer
        self._records = writer.records
        self._readers: dict[tuple[str, Caller | None], tuple[str, float]] = {}
        """Each temporary reader of every tenant, with its pattern and when it last asked. The oldest is first."""
        writer.on_new_tenant.append(self._declare_for_readers)

    async def open(self, wanted: Subscribe, caller: Caller | None = None) -> OpenedFeeds:
        """Without a caller, the gateway itself is the reader."""
        with contextlib.suppress(Unavailable):  # What we know will do: results flow without the control plane.
            await self._writer.refresh()
        tenant, nonce = tenant_of(wanted.pattern), secrets.token_hex(16)
        if tenant != "*":
            check_tenant(tenant, tenants(self._records))
            return OpenedFeeds([await self._feed(tenant, wanted, nonce, caller)])
        reader = wanted.reader or nonce
        if wanted.durable is None:
            self._remember((reader, caller), wanted.pattern)
        if wanted.reader:
            return OpenedFeeds(await self._new_feeds(wanted, reader, caller), reader)
        feeds: dict[str, Feed] = {}
        while missing := [each for each in tenants(self._records) if each not in feeds]:  # One may be made meanwhile.
            feeds[missing[0]] = await self._feed(missing[0], wanted, reader, caller)
        return OpenedFeeds(list(feeds.values()), reader)

    async def open_subscriber(self, wanted: Subscribe) -> Subscriber:
        """With the gateway itself as the reader, for a caller that does not talk to the broker."""

        async def ask_again(again: Subscribe) -> list[Feed]:
            return (await self.open(again)).feeds

        feeds, reader = await self.open(wanted)
        subscriber = subscriber_for(wanted, feeds, reader, self._data, ask_again)
        await subscriber.open()
        return subscriber

    def find(self, name: str) -> SubscriptionRecord:
        known = self._records.of(SubscriptionRecord)
        if name not in known:
            siblings = [other for other in known if tenant_of(other) == tenant_of(name)]
            raise NotFound(f"there is no subscription {name!r}; {suggest(name, siblings)}")
        return known[name]

    async def save_cursor(self, name: str, positions: Sequence[RunPosition], caller: Caller) -> None:
        async with self._writer.editing() as store:
            ownership.check_may_use(caller, self.find(name), self._records)
            await store.put(CursorRecord(name=name, positions=list(positions)))

    async def delete(self, name: str, caller: Caller, *, force: bool) -> None:
        async with self._writer.editing():
            record = self.find(name)
            ownership.check_may_use(caller, record, self._records)
            if record.from_site:
                caller.require_admin()
            await self._writer.delete(record, force=force)

    async def transfer(self, name: str, token: str, caller: Caller) -> TokenInfo:
        """`token` is the new owner's id or name."""
        await self._writer.refresh()
        to = self._tokens.find(token, caller, tenant_of(name))
        if to.role == "producer":
            raise InvalidInput(f"token {to.name or to.id} is a producer's, and cannot read; give a subscriber's")
        async with self._writer.editing():
            old = self.find(name)
            if old.owner_name:
                raise Refused(f"the site file gives subscription {name} to {old.owner_name}; change its owner there")
            await self._write(Step(old, old.model_copy(update={"owner": to.id})))
        try:
            await self._users.set_permissions()
        except Unavailable as error:
            raise Unavailable(f"it is transferred here, and will be on RabbitMQ once it answers: {error}") from None
        return to

    async def _feed(self, tenant: str, wanted: Subscribe, nonce: str, caller: Caller | None) -> Feed:
        pattern = f"{tenant}/{name_of(wanted.pattern)}"
        if wanted.durable is None:
            queue = temporary_queue(pattern, nonce, caller.username if caller else None)
            await self._queues.declare_temporary(queue)
            return Feed(queue=queue)
        name = subscription_name(tenant, wanted.durable)
        owner = (caller and caller.token_id) or ownership.FIRST_ADMIN
        asked = SubscriptionRecord(
            name=name, pattern=pattern, every_tenant=tenant_of(wanted.pattern) == "*", owner=owner
        )
        # An admin takes none: a look at a subscription must not lock its reader out.
        await self._create_or_take(asked, may_create=wanted.create, may_take=bool(caller and caller.role != "admin"))
        record = self.find(name)
        if caller:
            ownership.check_may_use(caller, record, self._records)
        if record.pattern != pattern:
            raise Refused(
                f"subscription {name} follows {record.pattern}; "
                f"use that pattern or another name, or run {delete_command('subscription', name)}"
            )
        cursor = self._records.of(CursorRecord).get(name)
        return Feed(queue=durable_queue(name, pattern), cursor=cursor.positions if cursor else [])

    async def _create_or_take(self, asked: SubscriptionRecord, *, may_create: bool, may_take: bool) -> None:
        next_step = partial(self._step_to, asked, may_create=may_create, may_take=may_take)
        if next_step() is None:
            return
        try:
            async with self._writer.editing():
                if step := next_step():
                    check_limits(self._records, [asked])
                    await self._write(step)
            await self._users.set_permissions()  # An earlier owner of the name loses it before anyone reads.
        except Conflict:  # Another gateway was first, and what it stored counts.
            await self._writer.refresh()
        except Unavailable:
            # One that exists is read without the store, unless it has yet to be taken.
            stored = self._records.of(SubscriptionRecord).get(asked.name)
            if stored is None or (may_take and ownership.owner_of(stored, self._records) is None):
                raise

    def _step_to(self, asked: SubscriptionRecord, *, may_create: bool, may_take: bool) -> Step | None:
        old = self._records.of(SubscriptionRecord).get(asked.name)
        if old is None:
            return Step(None, asked) if may_create else None
        if old.pattern != asked.pattern:
            return None
        if may_take and ownership.owner_of(old, self._records) is None:
            return Step(old, old.model_copy(update={"owner": asked.owner}))
        if may_create and asked.every_tenant and not old.every_tenant:
            return Step(old, old.model_copy(update={"every_tenant": True, "owner": old.owner or ownership.NOBODY}))
        return None

    async def _write(self, step: Step) -> None:
        new = step.new
        assert isinstance(new, SubscriptionRecord)
        if (token := self._records.of(TokenRecord).get(new.owner or "")) and token.role == "subscriber":
            owned = ownership.names_by_owner(self._records, tenant_of(new.name))[token.name]
            ownership.check_room_to_own({new.name, *owned})
        await self._writer.perform(step)

    async def _new_feeds(self, wanted: Subscribe, reader: str, caller: Caller | None) -> list[Feed]:
        """A durable subscription's part is made with its tenant. One that is missing was deleted, and stays so."""
        feeds, existing = [], wanted.model_copy(update={"create": False})
        for tenant in sorted(set(tenants(self._records)).difference(wanted.known_tenants)):
            with contextlib.suppress(NotFound, Refused):
                feeds.append(await self._feed(tenant, existing, reader, caller))
        return feeds

    def _remember(self, reader: tuple[str, Caller | None], pattern: str) -> None:
        self._readers.pop(reader, None)
        self._readers[reader] = (pattern, now_s())
        if len(self._readers) > _READERS_REMEMBERED:
            del self._readers[next(iter(self._readers))]

    async def _declare_for_readers(self, tenant: str) -> None:
        """Before the tenant has a stream, so that its first results wait until each reader next asks."""
        for (reader, caller), (pattern, asked_s) in list(self._readers.items()):
            if now_s() - asked_s < _READER_SILENCE_S:
                with contextlib.suppress(Refused, Unavailable):  # It is tried again when the reader asks.
                    await self._feed(tenant, Subscribe(pattern=pattern), reader, caller)
