"""Sends small pictures of the streams that someone watches. Nothing else in the worker ever waits for it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping

from dualplane.media.errors import BadFrame
from dualplane.media.images.codec import thumbnail
from dualplane.policy.streams.previews import PreviewRequest, Watches
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.wire.previews import MAX_BOXES, Preview, WatchPreviews
from dualplane.worker.pipeline import Route
from dualplane.worker.streams.active_stream import Snapshot
from dualplane.worker.streams.reorder_buffer import ReorderBuffer

_CORE_SHARE = 0.1
"""The most that previews take of one core. With many watched streams each comes less often."""
_LOOK_S = 0.1


class Previewer:
    """A watched flow keeps only its newest picture, so there is no queue, and a slow broker just means fewer."""

    def __init__(self, routes: Mapping[ReorderBuffer, Route]) -> None:
        self._routes = routes
        self._watches = Watches()
        self._asked = asyncio.Event()
        self._sent_s: dict[ReorderBuffer, float] = {}

    def hear(self, watch: WatchPreviews) -> None:
        self._watches.renew(watch, now_s())
        self._asked.set()

    async def run(self) -> None:
        while True:
            await self._asked.wait()
            audiences = self._watches.audiences(now_s())
            self._mark_flows(audiences)
            if not self._sent_s:
                self._asked.clear()  # A stream that moves here is found at the next renewal.
            elif flow := self._most_overdue(audiences):
                await self._send(flow, audiences[flow.stream])
            else:
                await asyncio.sleep(_LOOK_S)

    def _mark_flows(self, audiences: Mapping[str, PreviewRequest]) -> None:
        before = self._sent_s
        self._sent_s = {flow: before.get(flow, -math.inf) for flow in self._routes if flow.stream in audiences}
        for flow in self._sent_s:
            flow.watched = True
        for flow in before.keys() - self._sent_s.keys():
            flow.watched, flow.snapshot = False, None

    def _most_overdue(self, audiences: Mapping[str, PreviewRequest]) -> ReorderBuffer | None:
        due_s = {
            flow: sent_s + audiences[flow.stream].format.period_s
            for flow, sent_s in self._sent_s.items()
            if flow.snapshot
        }
        first = min(due_s, key=due_s.__getitem__, default=None)
        return first if first and due_s[first] <= now_s() else None

    async def _send(self, flow: ReorderBuffer, audience: PreviewRequest) -> None:
        snapshot, plane = flow.snapshot, self._routes[flow].outbox.plane
        assert snapshot is not None
        flow.snapshot, self._sent_s[flow] = None, now_s()
        body, taken_s = await asyncio.to_thread(_develop, snapshot, audience.format.side_px)
        if body:
            with contextlib.suppress(DualplaneError):  # The outbox reports a broker's trouble.
                await plane.publish(flow.tenant, audience.keys, body, persistent=False)
        await asyncio.sleep(taken_s * (1 / _CORE_SHARE - 1))


def _develop(snapshot: Snapshot, side_px: int) -> tuple[bytes | None, float]:
    """The message, and the processor time that it took."""
    started_s, result, body = time.thread_time(), snapshot.result, None
    with contextlib.suppress(BadFrame):
        preview = Preview(
            stream=result.stream,
            seq=result.seq,
            worker=result.worker,
            width=result.width or 1,
            height=result.height or 1,
            detections=sorted(result.detections, key=lambda each: -each.score)[:MAX_BOXES],
            classes=result.classes[:1],
            image=thumbnail(snapshot.image, side_px),
        )
        body = encode(preview)
    return body, time.thread_time() - started_s
