"""Lists the messages that an endpoint rejected, sends them again, or discards them."""

import asyncio
import itertools
import json

from dualplane.outputs.sink import OutputMessage, SendFailed, Sink
from dualplane.outputs.stats import RejectedRow, StatsStore
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.outputs import Discarded, RejectedMessage, RejectedPage, Resent
from dualplane.schemas.control.outputs import PART_BYTES
from dualplane.schemas.errors import NotFound, Unavailable

_PAGE = 200
_RESEND_S = 10.0
"""After so long a request returns, and says where to go on."""


class RejectedMessages:
    """The messages that endpoints rejected, which the database keeps."""

    def __init__(self, store: StatsStore) -> None:
        self._store = store

    async def page(self, output: str, after: int) -> RejectedPage:
        kept = await self._kept(output, after, None)
        sizes = itertools.accumulate(len(row.message.body) for row in kept)
        page = kept[: 1 + sum(size < PART_BYTES for size in sizes)]  # Heartbeats wait behind a long reply.
        has_more = len(page) < len(kept) or len(kept) == _PAGE
        return RejectedPage(messages=list(map(_for_api, page)), next=page[-1].number if has_more else None)

    async def resend(self, output: str, sink: Sink, after: int, only_id: str | None) -> Resent:
        """Tries each once, oldest first."""
        kept = await self._kept(output, after, only_id)
        if not kept:
            return Resent(sent=0, rejected=0)
        deadline_s = now_s() + _RESEND_S
        connection = asyncio.create_task(sink.run())
        reasons: list[str | None] = []
        try:
            while len(reasons) < len(kept) and not (reasons and now_s() >= deadline_s):
                reasons.append(await self._send(output, kept[len(reasons)].message, sink))
        finally:
            connection.cancel()
            await asyncio.wait([connection])
            await self._store.save()
        refusals = [reason for reason in reasons if reason]
        has_more = len(reasons) < len(kept) or len(kept) == _PAGE
        return Resent(
            sent=len(reasons) - len(refusals),
            rejected=len(refusals),
            reason=refusals[-1] if refusals else None,
            next=kept[len(reasons) - 1].number if has_more else None,
        )

    async def discard(self, output: str, only_id: str | None) -> Discarded:
        await self._kept(output, 0, only_id)
        count = await self._store.call(lambda database: database.remove_rejected(output, "discarded", only_id))
        await self._store.save()
        return Discarded(discarded=count)

    async def _send(self, output: str, message: OutputMessage, sink: Sink) -> str | None:
        """Returns why it was rejected again."""
        stats = self._store.of(output)
        try:
            async with stats.sending:
                await sink.send(message)
        except SendFailed as failure:
            stats.count_failure()
            if failure.tries is None:
                raise Unavailable(f"output {output} keeps what it has not sent, since {failure}") from None
            reason = str(failure)
            await self._store.call(lambda database: database.set_reason(output, message.id, reason))
            return reason
        await self._store.call(lambda database: database.remove_rejected(output, "sent", message.id))
        return None

    async def _kept(self, output: str, after: int, only_id: str | None) -> list[RejectedRow]:
        kept = await self._store.call(lambda database: database.rejected(output, after, _PAGE, only_id))
        if only_id is not None and not kept:
            raise NotFound(f"output {output} keeps no message {only_id!r}; `dualplane output rejected` lists them")
        return kept


def _for_api(row: RejectedRow) -> RejectedMessage:
    fields = vars(row.message) | {"body": json.loads(row.message.body)}
    return RejectedMessage(**fields, rejected_at=row.at, reason=row.reason)
