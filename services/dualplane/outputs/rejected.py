"""Lists the messages that an endpoint rejected, sends them again, or discards them."""

import asyncio
import itertools
import json

from dualplane.outputs.sink import OutputMessage, SendFailed, Sink
from dualplane.outputs.stats import OutputsDatabase, RejectedRow, StatsStore
from dualplane.runtime.service.timing import cancel_all, now_s
from dualplane.schemas.api.outputs import Discarded, RejectedMessage, RejectedPage, Resent
from dualplane.schemas.control.outputs import PART_BYTES, OutputRequest
from dualplane.schemas.errors import NotFound, Unavailable

_PAGE = 200
_RESEND_S = 10.0
"""After so long a request returns, and says where to go on."""


async def page(store: StatsStore, request: OutputRequest) -> RejectedPage:
    kept = await _kept(store, request)
    sizes = itertools.accumulate(len(row.message.body) for row in kept)
    shown = kept[: 1 + sum(size < PART_BYTES for size in sizes)]  # Heartbeats wait behind a long reply.
    return RejectedPage(messages=list(map(_for_api, shown)), next=_next(kept, len(shown)))


async def resend(store: StatsStore, request: OutputRequest, sink: Sink) -> Resent:
    """Tries each once, oldest first."""
    if not (kept := await _kept(store, request)):
        return Resent(sent=0, rejected=0)
    deadline_s = now_s() + _RESEND_S
    connection = asyncio.create_task(sink.run())
    reasons: list[str | None] = []
    try:
        while len(reasons) < len(kept) and now_s() < deadline_s:
            reasons.append(await _send(store, request.output, kept[len(reasons)].message, sink))
    finally:
        await cancel_all([connection])
        await store.save()
    refusals = [reason for reason in reasons if reason]
    last = refusals[-1] if refusals else None
    return Resent(sent=reasons.count(None), rejected=len(refusals), reason=last, next=_next(kept, len(reasons)))


async def discard(store: StatsStore, request: OutputRequest) -> Discarded:
    await _kept(store, request)
    count = await store.call(OutputsDatabase.remove_rejected, request.output, "discarded", request.only_id)
    await store.save()
    return Discarded(discarded=count)


async def _send(store: StatsStore, output: str, message: OutputMessage, sink: Sink) -> str | None:
    """Returns why it was rejected again."""
    stats = store.of(output)
    try:
        async with stats.sending:
            await sink.send(message)
    except SendFailed as failure:
        stats.unsaved.counts["failures"] += 1
        if failure.tries is None:
            raise Unavailable(f"output {output} keeps what it has not sent, since {failure}") from None
        await store.call(OutputsDatabase.set_reason, output, message.id, str(failure))
        return str(failure)
    await store.call(OutputsDatabase.remove_rejected, output, "sent", message.id)
    return None


async def _kept(store: StatsStore, request: OutputRequest) -> list[RejectedRow]:
    output, only_id = request.output, request.only_id
    kept = await store.call(OutputsDatabase.rejected, output, request.after, _PAGE, only_id)
    if only_id is not None and not kept:
        raise NotFound(f"output {output} keeps no message {only_id!r}; `dualplane output rejected` lists them")
    return kept


def _next(kept: list[RejectedRow], done: int) -> int | None:
    """Where the next request goes on, if there may be more."""
    return kept[done - 1].number if done < len(kept) or len(kept) == _PAGE else None


def _for_api(row: RejectedRow) -> RejectedMessage:
    message = row.message
    return RejectedMessage(
        id=message.id,
        stream=message.stream,
        type=message.type,
        rejected_at=row.at,
        reason=row.reason,
        body=json.loads(message.body),
    )
