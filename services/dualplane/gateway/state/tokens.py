"""Tokens. Each has a record in the store and a user on the broker."""

import asyncio
import secrets
import time
from dataclasses import dataclass

from dualplane.gateway.auth.access import TOKEN_PREFIX, USER_PREFIX, Authenticator, Caller, digest
from dualplane.gateway.auth.admin_token import AdminToken
from dualplane.gateway.auth.broker_users import BrokerUsers
from dualplane.gateway.state.site_plan import check_tenant, tenants
from dualplane.gateway.state.writer import StateWriter
from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.plane import Topology
from dualplane.schemas.api.bodies import CreatedToken, RotatedToken, TokenInfo, TokenRequest
from dualplane.schemas.errors import DualplaneError, NotFound, Refused, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.records.cluster import TokenRecord

MAX_TOKENS_PER_TENANT = 2000

_REVOKE_S = 10.0
"""Well within what a client waits for the reply."""


@dataclass
class TokenService:
    """Creates, lists and revokes tokens, and replaces the first admin token."""

    _writer: StateWriter
    _topology: Topology
    _authenticator: Authenticator
    _users: BrokerUsers
    _admin: AdminToken

    async def create(self, request: TokenRequest, caller: Caller) -> CreatedToken:
        tenant = request.tenant or caller.tenant or (None if request.role == "admin" else DEFAULT_TENANT)
        caller.require_admin(tenant)
        identifier = secrets.token_hex(6)
        token = f"{TOKEN_PREFIX}{identifier}_{secrets.token_hex(24)}"
        record = TokenRecord(
            name=identifier,
            label=request.name,
            role=request.role,
            tenant=tenant,
            sha256=digest(token),
            created_at=time.time(),
        )
        async with self._writer.editing() as store:
            _check(record, store.records)
            await store.put(record)
            try:
                # Now, so that a plain AMQP client can use it without ever calling the gateway.
                scope = [tenant] if tenant else tenants(store.records)
                await self._users.grant(self._authenticator.identify(token), scope)
            except Unavailable:
                await store.delete(TokenRecord, identifier)
                raise
        return CreatedToken(**_info(record).model_dump(), token=token)

    def visible(self, caller: Caller) -> list[TokenInfo]:
        caller.require_admin(caller.tenant)
        records = [record for record in self._writer.records.of(TokenRecord).values() if caller.sees(record.tenant)]
        return [_info(record) for record in sorted(records, key=lambda record: record.created_at)]

    def find(self, id_or_name: str, caller: Caller, tenant: str | None = None) -> TokenInfo:
        """With `tenant`, only among the tokens that may enter it."""
        found = [info for info in self.visible(caller) if id_or_name in (info.id, info.name)]
        found = [info for info in found if tenant is None or info.tenant in (None, tenant)]
        if not found:  # Without echoing it: people paste the token itself here.
            which = f"token for tenant {tenant}" if tenant else "token"
            raise NotFound(f"no {which} has that id or name; see `dualplane token list`")
        if len(found) > 1:
            raise Refused(f"{len(found)} tokens have that name; give the id from `dualplane token list`")
        return found[0]

    async def revoke(self, id_or_name: str, caller: Caller) -> TokenInfo:
        async with self._writer.editing() as store:
            found = self.find(id_or_name, caller)
            await store.delete(TokenRecord, found.id)
        try:
            await self._topology.revoke(found.username)
        except Unavailable as error:
            raise Unavailable(f"the token is revoked here, and will be on RabbitMQ once it answers: {error}") from None
        return found

    async def rotate_admin(self, caller: Caller) -> RotatedToken:
        caller.require_admin()
        async with self._writer.editing():
            self._authenticator.identify(caller.token)  # Another request may have replaced it while this one waited.
            former = self._authenticator.first_admin.username
            token = await self._admin.rotate()
        try:
            async with asyncio.timeout(_REVOKE_S):
                await self._topology.revoke(former)
        except (DualplaneError, TimeoutError) as error:  # The caller must get the new token all the same.
            return RotatedToken(token=token, pending=str(error) or "RabbitMQ did not answer")
        return RotatedToken(token=token)


def _check(new: TokenRecord, records: Records) -> None:
    if new.tenant is not None:
        check_tenant(new.tenant, tenants(records))
    siblings = [record for record in records.of(TokenRecord).values() if record.tenant == new.tenant]
    if len(siblings) >= MAX_TOKENS_PER_TENANT:
        raise Refused(f"a tenant may have {MAX_TOKENS_PER_TENANT} tokens; revoke some")
    if new.label and any(record.label == new.label for record in siblings):
        raise Refused(f"there is a token named {new.label} already; revoke it, or choose another name")


def _info(record: TokenRecord) -> TokenInfo:
    return TokenInfo(
        id=record.name,
        name=record.label,
        role=record.role,
        tenant=record.tenant,
        username=USER_PREFIX + record.name,
        created_at=record.created_at,
    )
