"""The gateway is the last owner of a frame queue that it deletes: it answers what is left, and ends open visits."""

import asyncio
import contextlib
import logging
from typing import NamedTuple

from dualplane.runtime.data.brokers import DataPlanes, on_each
from dualplane.runtime.data.plane import DataPlane, Delivered, Full, Locked, Missing
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.codec import Malformed, encode
from dualplane.schemas.names import events_key, routing_key, tenant_of
from dualplane.schemas.wire.batches import unpack_frames
from dualplane.schemas.wire.checkpoint import Checkpoint, Tracking, read_checkpoint
from dualplane.schemas.wire.queues import Queue
from dualplane.schemas.wire.results import OFFLINE, Gap, Result, ResultBatch, with_event_ids
from dualplane.vision.events.detect import end_visits
from dualplane.vision.events.reporting import last_frame_size, report_events

log = logging.getLogger(__name__)

DELETED = "the stream was deleted"

_DELIVERY_CHANGED = "the stream's delivery was changed"
_TAKE_OVER_S = 3.0
_DRAIN_S = 10.0
_DRAINED_AT_ONCE = 1024
_POLL_S = 0.02


class QueueLeftovers(NamedTuple):
    """What a frame queue still held when the gateway took it over."""

    saved: Checkpoint
    frames: dict[str, range]
    """By run, the `seq`s of those that were still in the queue."""


def last_outcomes(stream: str, left: QueueLeftovers, reason: str) -> list[Result | Gap]:
    outcomes = [*left.saved.refused, *left.saved.unsent]
    for run, seqs in left.frames.items():
        answered = left.saved.answered.get(run, 0)
        first = answered if left.saved.complete else max(answered, seqs.start)
        if first < seqs.stop:
            outcomes.append(Gap(stream=stream, run=run, first=first, before=seqs.stop, reason=reason))
    return outcomes


def closing_result(stream: str, tracking: Tracking, now: float) -> Result | None:
    """It has a run of its own, since the producer may have given the next `seq` to a frame."""
    (after, ended), size = end_visits(tracking.watching, DELETED), last_frame_size(tracking)
    leaves = report_events(ended, after, [], size)
    events, muted = [*tracking.postponed, *leaves.events], [*tracking.postponed_muted, *leaves.muted]
    if not (events or muted) or tracking.position is None:
        return None
    run, (width, height) = f"{tracking.position.run}-end", size or (None, None)
    result = Result(stream=stream, run=run, seq=0, status=OFFLINE, reason=DELETED, captured_at=now)
    return with_event_ids(
        result.model_copy(update={"width": width, "height": height, "events": events, "muted": muted})
    )


async def copy_checkpoint(planes: DataPlanes, old: Queue, new: Queue) -> None:
    """Tracks and visits go on when a stream's delivery changes, even if its worker does not."""

    async def copy(plane: DataPlane) -> None:
        if saved := await _read_checkpoint(plane, old):
            copied = Checkpoint(answered=saved.answered, tracking=saved.tracking, complete=False)
            await plane.save_checkpoint(new, encode(copied))

    await on_each(planes, copy)


async def would_lose_leave_events(planes: DataPlanes, stream: str, queue: Queue) -> bool:
    """Whether the stream has an open visit, and a subscription that is too full to be told of its end."""

    async def probe(plane: DataPlane) -> bool:
        saved = await _read_checkpoint(plane, queue)
        closing = saved and closing_result(stream, saved.tracking, wall_s())
        if not (closing and closing.events):
            return False
        return not await _publish(plane, stream, [])

    return any((await on_each(planes, probe)).values())


async def finish_queue(planes: DataPlanes, stream: str, queue: Queue, *, is_deleted: bool) -> None:
    """Call once the change is stored. Unless the stream `is_deleted`, its visits go on in another queue."""
    left = await on_each(planes, lambda plane: _take_over(plane, queue))
    latest = max(left, key=lambda broker: left[broker].saved.tracking.recency)
    for broker, each in left.items():
        outcomes = last_outcomes(stream, each, DELETED if is_deleted else _DELIVERY_CHANGED)
        if is_deleted and broker == latest and (closing := closing_result(stream, each.saved.tracking, wall_s())):
            outcomes.append(closing)
        if outcomes and not await _publish(planes[broker], stream, outcomes):
            log.warning("a full subscription has missed the last results of %s", stream, extra={"stream": stream})


async def _take_over(plane: DataPlane, queue: Queue) -> QueueLeftovers:
    """Its owner may not hear of the change in time. Deleting the queue then ends its lease."""
    frames: dict[str, range] = {}
    deadline_s = now_s() + _TAKE_OVER_S
    with contextlib.suppress(Missing):
        while now_s() < deadline_s:
            with contextlib.suppress(Locked):
                frames = await _drain(plane, queue)
                break
            await asyncio.sleep(_POLL_S)
    return QueueLeftovers(await _read_checkpoint(plane, queue) or Checkpoint(complete=False), frames)


async def _drain(plane: DataPlane, queue: Queue) -> dict[str, range]:
    frames: dict[str, range] = {}
    unacknowledged: list[int] = []

    def receive(delivered: Delivered) -> None:
        unacknowledged[:] = [delivered.tag]
        with contextlib.suppress(Malformed):
            if isinstance(unpacked := unpack_frames(delivered.body), list):
                for frame, _ in unpacked:
                    known = frames.get(frame.run, range(frame.seq, frame.seq))
                    frames[frame.run] = range(known.start, max(known.stop, frame.seq + 1))

    deadline_s = now_s() + _DRAIN_S
    consumer = await plane.consume(queue, receive, prefetch=_DRAINED_AT_ONCE)
    try:
        while now_s() < deadline_s and (await plane.backlog(queue)).waiting:
            await asyncio.sleep(_POLL_S)
            if unacknowledged:
                await consumer.ack(unacknowledged.pop())
        await asyncio.sleep(_POLL_S)  # For the last to arrive.
    finally:
        await consumer.close()
    return frames


async def _read_checkpoint(plane: DataPlane, queue: Queue) -> Checkpoint | None:
    with contextlib.suppress(Missing, Malformed):
        if saved := await plane.read_checkpoint(queue):
            return read_checkpoint(saved)
    return None


async def _publish(plane: DataPlane, stream: str, outcomes: list[Result | Gap]) -> bool:
    """False if a subscription was full."""
    key = routing_key(stream)
    has_events = any(isinstance(each, Result) and (each.events or each.muted) for each in outcomes)
    keys = [key, events_key(key)] if has_events else [key]
    try:
        await plane.publish(tenant_of(stream), keys, encode(ResultBatch(outcomes=outcomes)), persistent=True)
    except Full:
        return False
    return True
