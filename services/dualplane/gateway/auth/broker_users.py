"""The brokers' users: one for each token, allowed to read just what that token may."""

import asyncio
import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from dualplane.gateway.auth.access import ADMIN_PREFIX, USER_PREFIX, Authenticator, Caller
from dualplane.gateway.auth.admin_token import AdminToken
from dualplane.gateway.auth.ownership import change_to, names_by_owner, permission_of
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.plane import Permission, Topology
from dualplane.runtime.net.addresses import by_broker, shareable_urls
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.api.bodies import Broker
from dualplane.schemas.errors import InvalidInput, Unauthorized, Unavailable
from dualplane.schemas.records.cluster import TokenRecord
from dualplane.schemas.wire.queues import durable_queue_id

log = logging.getLogger(__name__)

_OUR_USER = re.compile(f"({USER_PREFIX}|{ADMIN_PREFIX})[0-9a-f]{{12}}")
_MAX_ROUNDS = 3

_Held = dict[str, list[Permission | None]]
"""By user, in one tenant: what each broker allows."""


class BrokerUsers:
    """Adds, narrows and removes the users of tokens.

    Gateways share no lock. Each stores a record before it changes the broker, and looks again afterwards.
    """

    def __init__(self, store: Store, topology: Topology, authenticator: Authenticator, admin: AdminToken) -> None:
        self._store = store
        self._topology = topology
        self._authenticator = authenticator
        self._admin = admin
        self._lock = asyncio.Lock()

    async def grant(self, caller: Caller, tenants: Sequence[str]) -> None:
        """Takes no subscription away, since our records may be behind."""
        if not tenants:
            return
        await self._topology.add_user(caller.username, caller.token)
        for _ in range(_MAX_ROUNDS):
            if not await self._widen(caller, tenants) or caller.role != "subscriber":
                break
            try:  # Another gateway may have given it a subscription meanwhile, and we have written over that.
                await self._store.refresh()
            except Unavailable:
                break
        try:
            self._authenticator.identify(caller.token)
        except Unauthorized:  # Revoked meanwhile, and we have just brought its user back.
            await self._topology.revoke(caller.username)
            raise

    async def reconcile(self) -> None:
        try:
            await self.remove_orphans()
        finally:
            await self.set_permissions()

    async def set_permissions(self) -> None:
        """Needs no token, so it also narrows what an earlier release granted."""
        for _ in range(_MAX_ROUNDS):
            by_tenant = defaultdict[str, _Held](dict)
            for broker in await self._topology.permissions():
                for (user, tenant), permission in broker.items():
                    by_tenant[tenant].setdefault(user, []).append(permission)
            await self._store.refresh()  # After the listing, so that we know the reason for all that is in it.
            async with self._lock:
                changed = [await self._permit(tenant, held, may_narrow=True) for tenant, held in by_tenant.items()]
            if not any(changed):
                return

    async def remove_orphans(self) -> None:
        users = [user for user in await self._topology.users() if _OUR_USER.fullmatch(user)]
        await self._store.refresh()
        failure: Unavailable | None = None
        for user in users:
            if self._authenticator.caller_named(user) is None and await self._is_gone(user):
                try:
                    await self._topology.revoke(user)
                    log.info("removed the broker's user %s, whose token is gone", user)
                except Unavailable as error:  # One broker of several is down. The others still lose every such user.
                    failure = error
        if failure:
            raise failure

    async def _is_gone(self, user: str) -> bool:
        """A read can be stale, and a record unreadable. Only a conditional write proves what the store has."""
        with contextlib.suppress(Conflict):
            if user.startswith(ADMIN_PREFIX):
                await self._admin.confirm()
            else:
                await self._store.mark_absent(TokenRecord, user.removeprefix(USER_PREFIX))
            return self._authenticator.caller_named(user) is None
        return False

    async def _widen(self, caller: Caller, tenants: Sequence[str]) -> bool:
        """Whether it had to write."""
        user = caller.username
        # Only a subscriber's permission varies, so the others need no lock.
        async with self._lock if caller.role == "subscriber" else contextlib.nullcontext():
            brokers = await self._topology.permissions(user)
            held = {tenant: [each.get((user, tenant), Permission()) for each in brokers] for tenant in tenants}
            return any([await self._permit(tenant, {user: held[tenant]}, may_narrow=False) for tenant in tenants])

    async def _permit(self, tenant: str, held: _Held, *, may_narrow: bool) -> bool:
        """Whether it had to write."""
        owned, changed = names_by_owner(self._store.records, tenant), False
        existing = frozenset(durable_queue_id(name) for names in owned.values() for name in names)
        for user, permissions in held.items():
            if caller := self._authenticator.caller_named(user):
                wanted = permission_of(caller, tenant, owned[caller.token_id])
                if change := change_to(wanted, permissions, existing if may_narrow else None):
                    await self._topology.permit(user, tenant, change.permission, disconnect=change.takes_away)
                    changed = True
        return changed


def broker_url(settings: Settings, host: str) -> str:
    """For a client that reached the gateway by the name `host`."""
    inner_hosts = [name.strip().lower() for name in settings.inner_hosts.split(",")]
    if settings.client_amqp_url is None or host.lower() in inner_hosts:
        return shareable_urls(settings.required("amqp_url"))
    return shareable_urls(settings.client_amqp_url).replace("{host}", f"[{host}]" if ":" in host else host)


class BrokerCredentials:
    """Lets a caller into the broker, and tells it where that is."""

    def __init__(self, users: BrokerUsers, settings: Settings) -> None:
        if settings.client_amqp_url:  # A client that knew of too few brokers would miss the others' streams.
            listed = by_broker(settings.client_amqp_url.replace("{host}", "host"), "DUALPLANE_CLIENT_AMQP_URL")
            if list(listed) != (brokers := list(by_broker(settings.required("amqp_url")))):
                names = ", ".join(f"broker={name}" for name in brokers)
                raise InvalidInput(f"DUALPLANE_CLIENT_AMQP_URL must name each broker, and no other: {names}")
        self._users = users
        self._settings = settings

    async def issue(self, caller: Caller, tenants: Sequence[str], host: str) -> Broker:
        """Granted anew each time, which also repairs a broker that has lost its users."""
        await self._users.grant(caller, tenants)
        return Broker(url=broker_url(self._settings, host), username=caller.username)
