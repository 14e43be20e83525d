"""Makes and deletes the queues that subscribers read."""

import contextlib
import secrets
from collections.abc import Sequence

from dualplane.gateway.editor import Editor
from dualplane.gateway.fixes import delete_command
from dualplane.gateway.site_plan import Step, tenants, unknown_tenant
from dualplane.gateway.tenant_limits import check_limits
from dualplane.runtime.store import Store
from dualplane.schemas.api import Feed
from dualplane.schemas.errors import NotFound, Refused, Unavailable, suggest
from dualplane.schemas.names import name_of, subscription_name, tenant_of
from dualplane.schemas.queues import durable_queue, passing_queue
from dualplane.schemas.records import CursorRecord, RunPosition, SubscriptionRecord


class Subscriptions:
    def __init__(self, editor: Editor, store: Store) -> None:
        self._editor = editor
        self._store = store
        self._records = store.records

    async def tenants_of(self, pattern: str) -> list[str]:
        with contextlib.suppress(Unavailable):  # What we know will do: results flow without the control plane.
            await self._store.refresh()
        known, tenant = tenants(self._records), tenant_of(pattern)
        if tenant != "*" and tenant not in known:
            raise unknown_tenant(tenant, known)
        return known if tenant == "*" else [tenant]

    async def open(self, tenant: str, pattern: str, durable: str | None, *, create: bool = True) -> Feed:
        own_pattern = f"{tenant}/{name_of(pattern)}"
        if durable is None:
            queue = passing_queue(own_pattern, secrets.token_hex(16))
            await self._editor.declare_passing(queue)
            return Feed(queue=queue)
        name = subscription_name(tenant, durable)
        if create and name not in self._records.of(SubscriptionRecord):
            async with self._editor.editing():
                if name not in self._records.of(SubscriptionRecord):
                    new = SubscriptionRecord(name=name, pattern=own_pattern)
                    check_limits(self._records, [new])
                    await self._editor.perform(Step(None, new))
        record = self.find(name)
        if record.pattern != own_pattern:
            raise Refused(
                f"subscription {name} follows {record.pattern}; "
                f"use that pattern or another name, or run {delete_command('subscription', name)}"
            )
        cursor = self._records.of(CursorRecord).get(name)
        return Feed(queue=durable_queue(name, own_pattern), cursor=cursor.positions if cursor else [])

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
