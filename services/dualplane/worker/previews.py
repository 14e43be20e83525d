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
from dualplane.schemas.wire.results import without_embeddings
from dualplane.worker.pipeline import Route
from dualplane.worker.streams.active_stream import ActiveStream, Snapshot

_CORE_SHARE = 0.1
"""The most that previews take of one core. With many watched streams each comes less often."""
_POLL_S = 0.1


class Previewer:
    """Publishes each watched stream's newest picture. There is no queue, so a slow broker just means fewer."""

    def __init__(self, routes: Mapping[ActiveStream, Route]) -> None:
        self._routes = routes
        self._watches = Watches()
        self._asked = asyncio.Event()
        self._sent_s: dict[ActiveStream, float] = {}

    def renew(self, watch: WatchPreviews) -> None:
        self._watches.renew(watch, now_s())
        self._asked.set()

    async def run(self) -> None:
        while True:
            await self._asked.wait()
            requests = self._watches.requests(now_s())
            self._mark_streams(requests)
            if not self._sent_s:
                self._asked.clear()  # A stream that moves here is found at the next renewal.
            elif stream := self._most_overdue(requests):
                await self._send(stream, requests[stream.name])
            else:
                await asyncio.sleep(_POLL_S)

    def _mark_streams(self, requests: Mapping[str, PreviewRequest]) -> None:
        before = self._sent_s
        self._sent_s = {stream: before.get(stream, -math.inf) for stream in self._routes if stream.name in requests}
        for stream in self._sent_s:
            stream.watched = True
        for stream in before.keys() - self._sent_s.keys():
            stream.watched = False

    def _most_overdue(self, requests: Mapping[str, PreviewRequest]) -> ActiveStream | None:
        due_s = {each: s + requests[each.name].format.period_s for each, s in self._sent_s.items() if each.snapshot}
        first = min(due_s, key=due_s.__getitem__, default=None)
        return first if first and due_s[first] <= now_s() else None

    async def _send(self, stream: ActiveStream, request: PreviewRequest) -> None:
        snapshot, plane = stream.snapshot, self._routes[stream].publisher.plane
        assert snapshot is not None
        stream.snapshot, self._sent_s[stream] = None, now_s()
        body, taken_s = await asyncio.to_thread(_render, snapshot, request.format.side_px, now_s() - snapshot.arrived_s)
        if body:
            with contextlib.suppress(DualplaneError):  # The publisher reports a broker's trouble.
                await plane.publish(stream.tenant, request.keys, body, persistent=False)
        await asyncio.sleep(taken_s * (1 / _CORE_SHARE - 1))


def _render(snapshot: Snapshot, side_px: int, age_s: float) -> tuple[bytes | None, float]:
    """The message, and the processor time that it took."""
    started_s, result, body = time.thread_time(), snapshot.result, None
    with contextlib.suppress(BadFrame):
        preview = Preview(
            stream=result.stream,
            seq=result.seq,
            worker=result.worker,
            width=result.width or 1,
            height=result.height or 1,
            detections=without_embeddings(sorted(result.detections, key=lambda each: -each.score)[:MAX_BOXES]),
            classes=result.classes[:1],
            age_s=age_s,
            image=thumbnail(snapshot.image, side_px),
        )
        body = encode(preview)
    return body, time.thread_time() - started_s
