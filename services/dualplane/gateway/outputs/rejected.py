"""Lists the messages that an endpoint rejected, sends them again, or discards them."""

import asyncio
import json
from collections.abc import Callable
from functools import partial

from dualplane.gateway.outputs.accounts import Accounts
from dualplane.gateway.outputs.database import Database, Kept
from dualplane.gateway.outputs.parcels import OutputMessage
from dualplane.gateway.outputs.sink import Sink, Undelivered
from dualplane.policy.cluster.records import Records
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.outputs import Discarded, RejectedMessage, RejectedPage, Resent
from dualplane.schemas.errors import NotFound, Unavailable, suggest
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import OutputRecord

_PAGE = 200
_RESEND_S = 10.0
"""After so long a request returns, and says where to go on."""


class RejectedMessages:
    def __init__(self, records: Records, accounts: Accounts, make_sink: Callable[[OutputRecord], Sink]) -> None:
        self._records = records
        self._accounts = accounts
        self._make_sink = make_sink

    async def page(self, output: str, after: int) -> RejectedPage:
        kept = await self._kept(self._find(output).name, after, None)
        return RejectedPage(messages=list(map(_shown, kept)), next=kept[-1].number if len(kept) == _PAGE else None)

    async def resend(self, output: str, after: int, only_id: str | None) -> Resent:
        """Tries each once, oldest first, with the output's present settings."""
        record, kept = self._find(output), await self._kept(output, after, only_id)
        if not kept:
            return Resent(sent=0, rejected=0)
        sink, deadline_s = self._make_sink(record), now_s() + _RESEND_S
        connection = asyncio.create_task(sink.run())
        reasons: list[str | None] = []
        try:
            while len(reasons) < len(kept) and not (reasons and now_s() >= deadline_s):
                reasons.append(await self._send(output, kept[len(reasons)].parcel, sink))
        finally:
            connection.cancel()
            await asyncio.wait([connection])
            await self._accounts.save()
        refusals = [reason for reason in reasons if reason]
        has_more = len(reasons) < len(kept) or len(kept) == _PAGE
        return Resent(
            sent=len(reasons) - len(refusals),
            rejected=len(refusals),
            reason=refusals[-1] if refusals else None,
            next=kept[len(reasons) - 1].number if has_more else None,
        )

    async def discard(self, output: str, only_id: str | None) -> Discarded:
        await self._kept(self._find(output).name, 0, only_id)
        count = await self._accounts.call(lambda database: database.release(output, only_id, "discarded"))
        await self._accounts.save()
        return Discarded(discarded=count)

    async def _send(self, output: str, parcel: OutputMessage, sink: Sink) -> str | None:
        """Returns why it was rejected again."""
        account = self._accounts.of(output)
        try:
            async with account.sending:
                await sink.send(parcel)
        except Undelivered as failure:
            account.count_failure()
            if failure.tries is None:
                raise Unavailable(f"output {output} keeps what it has not sent, since {failure}") from None
            await self._accounts.call(
                partial(Database.note_reason, output=output, message_id=parcel.id, reason=str(failure))
            )
            return str(failure)
        await self._accounts.call(lambda database: database.release(output, parcel.id, "sent"))
        return None

    async def _kept(self, output: str, after: int, only_id: str | None) -> list[Kept]:
        kept = await self._accounts.call(lambda database: database.kept(output, after, _PAGE, only_id))
        if only_id is not None and not kept:
            raise NotFound(f"output {output} keeps no message {only_id!r}; `dualplane output rejected` lists them")
        return kept

    def _find(self, output: str) -> OutputRecord:
        known = self._records.of(OutputRecord)
        if output not in known:
            siblings = [other for other in known if tenant_of(other) == tenant_of(output)]
            raise NotFound(f"there is no output {output!r}; {suggest(output, siblings)}")
        return known[output]


def _shown(kept: Kept) -> RejectedMessage:
    parcel = kept.parcel
    return RejectedMessage(
        id=parcel.id,
        stream=parcel.stream,
        type=parcel.type,
        rejected_at=kept.at,
        reason=kept.reason,
        body=json.loads(parcel.body),
    )
