"""Puts a caller's question to the history service, and keeps it to the caller's tenant."""

import contextlib
import hmac
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.auth.tenant_wording import request_error
from dualplane.gateway.history.cursors import PageCursor, read_cursor, write_cursor
from dualplane.gateway.history.periods import read_period
from dualplane.gateway.history.questions import (
    CountQuestion,
    EventQuestion,
    OutcomeQuestion,
    Question,
)
from dualplane.gateway.state.erasures import Erasure
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.http.budget import Budget
from dualplane.runtime.http.history import HistoryClient
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.history import (
    END_OF_TIME,
    CountQuery,
    EventPage,
    EventQuery,
    HistoryQuery,
    OutcomeQuery,
    Uptime,
)
from dualplane.schemas.api.picture_links import signature
from dualplane.schemas.errors import DualplaneError, Forbidden, InvalidInput, NotFound, Refused, Unavailable, suggest
from dualplane.schemas.local_times import time_zone
from dualplane.schemas.names import DEFAULT_TENANT, checked, is_internal, matches, name_of, stream_pattern, tenant_of
from dualplane.schemas.records.cluster import SiteRecord, StreamRecord, TenantRecord

PICTURE_WAIT_S = 5.0
"""An alarm can overtake its picture on the way to the history."""
_CALLS_A_PARTY = 16
"""So that no tenant takes all the connections to the history service."""


class HistoryReader:
    """Answers are JSON as the history service wrote it, since reading one of many rows would hold up the loop."""

    def __init__(self, client: HistoryClient, keys: Keys, records: Records) -> None:
        self._client = client
        self._keys = keys
        self._records = records
        self._calls = Budget(_CALLS_A_PARTY, f"{_CALLS_A_PARTY} questions to the history")

    async def events(self, question: EventQuestion, caller: Caller) -> EventPage:
        streams = _pattern(question, caller)
        caller.require("subscribe", tenant_of(streams))
        key = self._keys.history_token() or ""  # Without it, the history answers nothing.
        first = PageCursor(int(wall_s() * 1000), "")
        asked_at_ms, position = read_cursor(question.cursor, key, streams) if question.cursor else first
        query = EventQuery(
            **self._scope(streams, question, asked_at_ms / 1000, default="all"),
            types=tuple(question.type),
            zones=tuple(question.zone),
            lines=tuple(question.line),
            labels=tuple(question.label),
            id=question.id or None,
            muted=question.muted,
            order=question.order,
            limit=question.limit,
            cursor=position or None,
        )
        page = EventPage.model_validate_json(await self._ask("events", query, caller))
        cursor = page.next and write_cursor(PageCursor(asked_at_ms, page.next), key, streams)
        return page.model_copy(update={"next": cursor})

    async def counts(self, question: CountQuestion, caller: Caller) -> bytes:
        streams = _pattern(question, caller)
        caller.require("subscribe", tenant_of(streams))
        query = CountQuery(
            **self._scope(streams, question, wall_s()),
            by=question.by,
            zones=tuple(question.zone),
            lines=tuple(question.line),
            labels=tuple(question.label),
            total=question.total,
            offset=question.offset,
            limit=question.limit,
        )
        return await self._ask("counts", query, caller)

    async def uptime(self, question: Question, caller: Caller) -> bytes:
        streams = _pattern(question, caller)
        caller.require_access(tenant_of(streams))
        return await self._ask("uptime", HistoryQuery(**self._scope(streams, question, wall_s())), caller)

    async def outcomes(self, question: OutcomeQuestion, caller: Caller) -> bytes:
        streams = _pattern(question, caller)
        caller.require_access(tenant_of(streams))
        query = OutcomeQuery(**self._scope(streams, question, wall_s()), by=question.by)
        return await self._ask("outcomes", query, caller)

    async def picture(self, tenant: str, picture: str, caller: Caller, wait_s: float) -> bytes:
        caller.require("subscribe", tenant)
        async with self._turn(caller.party):
            return await self._client.picture(tenant, picture, wait_s=wait_s)

    async def linked_picture(self, tenant: str, picture: str, expires: int, signed: str) -> bytes:
        """Whoever holds a link is told no more of the cluster than a tenant is."""
        key = self._keys.link_key()
        if not key or not hmac.compare_digest(signed.encode(), signature(key, tenant, picture, expires).encode()):
            raise Forbidden("this link is incomplete, or no longer valid; look for the event in the dashboard")
        if expires <= wall_s():
            raise Forbidden("this link has expired; look for the event in the dashboard")
        record = self._records.of(TenantRecord).get(tenant)
        if not (record.spec.pictures if record else tenant == DEFAULT_TENANT):
            raise Forbidden("this link's pictures have been turned off; ask whoever runs the cameras")
        try:
            async with self._turn(f"the links of tenant {tenant}"):
                return await self._client.picture(tenant, picture, wait_s=PICTURE_WAIT_S)
        except DualplaneError as error:
            raise request_error(error) from None

    async def check_nothing_is_erased(self, erasures: Iterable[Erasure]) -> None:
        """Also refuses if the history cannot tell, since it would erase once it is back."""
        for tenant, until, loss, remedy in erasures:
            try:
                if until <= 0 or not await self._has_history(f"{tenant}/*", until):
                    continue
            except Unavailable:
                loss += ", if it has any, which the history service cannot tell now"
            raise Refused(f"{loss}; {remedy}, or run `dualplane apply` with --erase-history")

    async def close(self) -> None:
        await self._client.close()

    def _scope(
        self, streams: str, question: Question, now: float, default: Literal["all", "day"] = "day"
    ) -> dict[str, Any]:
        timezone = self._records.of(SiteRecord).get("site", SiteRecord()).timezone
        since, until = read_period(question.since, question.until, now, time_zone(timezone), default=default)
        if default == "day" and math.isclose(until, now, rel_tol=0, abs_tol=0.01):
            until = END_OF_TIME  # The history stops at its own now, and can then tell that a spell goes on.
        return {"streams": streams, "since": since, "until": until, "timezone": timezone}

    async def _ask(self, topic: str, query: HistoryQuery, caller: Caller) -> bytes:
        async with self._turn(caller.party):
            if self._names_nothing(query.streams) and not await self._has_history(query.streams):
                raise self._no_such_stream(query.streams, caller)
            return await self._client.ask_for_json(topic, query)

    @contextlib.asynccontextmanager
    async def _turn(self, party: str) -> AsyncIterator[None]:
        with self._calls.claim(party) as reservation:
            await self._calls.wait_to_take(reservation, 1)
            yield

    def _names_nothing(self, pattern: str) -> bool:
        """A pattern may match nothing yet, but its tenant must exist."""
        streams = self._records.of(StreamRecord)
        if "*" in name_of(pattern):
            return tenant_of(pattern) not in ("*", DEFAULT_TENANT, *self._records.of(TenantRecord))
        return pattern not in streams and not any(matches(pattern, stream) for stream in streams)

    async def _has_history(self, pattern: str, until: float = END_OF_TIME) -> bool:
        ever = EventQuery(streams=pattern, since=0, until=until, muted=True, limit=1)
        if (await self._client.ask("events", ever, EventPage)).events:
            return True
        try:
            return bool((await self._client.ask("uptime", ever, Uptime)).streams)
        except InvalidInput:  # It has too much to list.
            return True

    def _no_such_stream(self, pattern: str, caller: Caller) -> NotFound:
        known = [name for name in self._records.of(StreamRecord) if caller.sees(tenant_of(name))]
        fix = suggest(pattern, [name for name in known if not is_internal(name)])
        return NotFound(f"there is no stream {pattern!r}, now or in the history; {fix}")


def _pattern(question: Question, caller: Caller) -> str:
    """To a tenant's token, `*` is that tenant, and so is no tenant."""
    typed = (question.stream or "").strip() or "*"
    pattern = checked(stream_pattern, typed)
    if caller.tenant is not None and ("/" not in typed or tenant_of(pattern) == "*"):
        return f"{caller.tenant}/{name_of(pattern)}"
    return pattern
