"""A stream's checkpoint is kept beside its frame queue. Before that queue is deleted, this settles what it holds."""

import asyncio
import contextlib
import logging

from dualplane.runtime.brokers import DataPlanes, on_each
from dualplane.runtime.data import DataPlane, Full, Locked, Missing
from dualplane.runtime.timing import now_s, wall_s
from dualplane.schemas.checkpoint import Checkpoint, Tracking, read_checkpoint
from dualplane.schemas.codec import Malformed, encode
from dualplane.schemas.names import events_key, routing_key, tenant_of
from dualplane.schemas.queues import Queue, frame_queue
from dualplane.schemas.records import StreamRecord
from dualplane.schemas.results import OFFLINE, Gap, Result, ResultBatch, with_event_ids
from dualplane.vision.events.watching import end_visits

log = logging.getLogger(__name__)

DELETED = "the stream was deleted"

_LET_GO_S = 3.0
_POLL_S = 0.05


def closing_result(stream: str, tracking: Tracking, now: float) -> Result | None:
    """It has a run of its own, since the producer may have given the next `seq` to a frame."""
    events = [*tracking.postponed, *end_visits(tracking.watching, DELETED)[1]]
    if not events or tracking.position is None:
        return None
    run = f"{tracking.position.run}-end"
    return with_event_ids(
        Result(stream=stream, run=run, seq=0, status=OFFLINE, reason=DELETED, captured_at=now, events=events)
    )


async def copy_checkpoint(planes: DataPlanes, old: Queue, new: Queue) -> None:
    """Tracks and visits go on when a stream's delivery changes, even if its worker does not."""

    async def copy(plane: DataPlane) -> None:
        if saved := await _peek(plane, old):
            await plane.leave_note(new, encode(Checkpoint(tracking=saved.tracking, complete=False)))

    await on_each(planes, copy)


async def settle_checkpoint(planes: DataPlanes, record: StreamRecord, *, is_deleted: bool) -> None:
    """Publishes what the last owner could not, and ends the visits of a stream that `is_deleted`."""
    stream, queue = record.name, frame_queue(record.name, record.spec.delivery)

    async def read(plane: DataPlane) -> Checkpoint:
        saved = await _peek(plane, queue) or Checkpoint()
        if record.spec.zones or saved.unsent or saved.refused or saved.tracking.watching.occupants:
            return await _once_released(plane, queue) or saved
        return saved

    checkpoints = await on_each(planes, read)
    latest = max(checkpoints, key=lambda broker: checkpoints[broker].tracking.recency)
    for broker, saved in checkpoints.items():
        outcomes = [*saved.refused, *saved.unsent]
        if is_deleted and broker == latest and (closing := closing_result(stream, saved.tracking, wall_s())):
            outcomes.append(closing)
        if outcomes:
            await _publish(planes[broker], stream, outcomes)


async def _once_released(plane: DataPlane, queue: Queue) -> Checkpoint | None:
    """Its owner may not hear of the change in time. Deleting the queue then ends its lease."""
    give_up_s = now_s() + _LET_GO_S
    with contextlib.suppress(Missing):
        while now_s() < give_up_s:
            with contextlib.suppress(Locked):
                await (await plane.consume(queue, lambda _: None)).close()
                break
            await asyncio.sleep(_POLL_S)
    return await _peek(plane, queue)


async def _peek(plane: DataPlane, queue: Queue) -> Checkpoint | None:
    with contextlib.suppress(Missing, Malformed):
        if note := await plane.read_note(queue):
            return read_checkpoint(note)
    return None


async def _publish(plane: DataPlane, stream: str, outcomes: list[Result | Gap]) -> None:
    key, has_events = routing_key(stream), any(isinstance(each, Result) and each.events for each in outcomes)
    keys = [key, events_key(key)] if has_events else [key]
    try:
        await plane.publish(tenant_of(stream), keys, encode(ResultBatch(outcomes=outcomes)), persistent=True)
    except Full:
        log.warning("a full subscription has missed the last results of %s", stream, extra={"stream": stream})
