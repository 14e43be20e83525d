"""Asks the workers for what this gateway's viewers watch, and hands each picture to those who asked."""

import asyncio
import contextlib
import json
import secrets
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dualplane.gateway.auth.access import Caller
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.plane import PREVIEW_WATCHES, ControlPlane
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import DataPlane, Delivered, Topology
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s, wait_for_any
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.errors import DualplaneError, Forbidden, Refused
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.wire.previews import WATCH_LEASE_S, Preview, PreviewSize, WatchPreviews
from dualplane.schemas.wire.queues import Queue, preview_queue

MAX_WATCHED = 32
MAX_LARGE = 4
MAX_VIEWERS = 32
"""For each tenant's tokens, and for the cluster's, so that no tenant can lock the operator out."""

_DEBOUNCE_S = 0.1  # A page that scrolls changes many streams at once.
_LINGER_S = 2 * WATCH_LEASE_S  # Until the last picture is in, so that the next viewer gets no old one.
_RETRY_S = 1.0
_KEPT_BYTES = 32 * MIB


class ReceivedPreview(NamedTuple):
    """A preview, and when it reached this gateway."""

    preview: Preview
    received_s: float


class LastPreviews:
    """Each stream's last preview, so that a new viewer need not wait for a slow camera's next frame."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._kept: dict[str, tuple[ReceivedPreview, str | None]] = {}
        """The oldest first, each with the source that it shows."""
        self._size_bytes = 0

    def keep(self, received: ReceivedPreview) -> None:
        stream = received.preview.stream
        self._forget(stream)
        if record := self._records.of(StreamRecord).get(stream):
            self._kept[stream] = received, record.spec.source
            self._size_bytes += len(received.preview.image)
        while self._size_bytes > _KEPT_BYTES:
            self._forget(next(iter(self._kept)))

    def find(self, stream: str) -> ReceivedPreview | None:
        return self._kept[stream][0] if stream in self._kept and self._is_current(stream) else None

    def sweep(self) -> None:
        """Or a later stream of the same name would show a picture of the one that was deleted."""
        for stream in [stream for stream in self._kept if not self._is_current(stream)]:
            self._forget(stream)

    def _is_current(self, stream: str) -> bool:
        record = self._records.of(StreamRecord).get(stream)
        return record is not None and record.spec.source == self._kept[stream][1]

    def _forget(self, stream: str) -> None:
        if kept := self._kept.pop(stream, None):
            self._size_bytes -= len(kept[0].preview.image)


class Viewer:
    """One open dashboard: the streams on its screen, and the pictures that it has yet to be sent."""

    def __init__(self, caller: Caller, last: LastPreviews, on_change: Callable[[], None]) -> None:
        self.caller = caller
        self.watched: dict[str, PreviewSize] = {}
        self._last = last
        self._on_change = on_change
        self._unsent: dict[str, ReceivedPreview] = {}
        """Only the newest of each stream, so a slow browser sees fewer and holds back nobody."""
        self._arrived = asyncio.Event()

    def watch(self, stream: str, size: PreviewSize | None) -> None:
        """None stops watching it."""
        self.caller.require("subscribe", tenant_of(stream))
        watched = {name: each for name, each in (self.watched | {stream: size}).items() if each}
        if len(watched) > MAX_WATCHED or [*watched.values()].count("large") > MAX_LARGE:
            raise Refused(f"a page may watch {MAX_WATCHED} streams, {MAX_LARGE} of them large; watch fewer")
        self.watched = watched
        if size is None:
            self._unsent.pop(stream, None)
        elif last := self._last.find(stream):
            self.offer(last)
        self._on_change()

    def offer(self, received: ReceivedPreview) -> None:
        if received.preview.stream in self.watched:
            self._unsent[received.preview.stream] = received
            self._arrived.set()

    async def next_preview(self) -> ReceivedPreview:
        while not self._unsent:
            self._arrived.clear()
            await self._arrived.wait()
        return self._unsent.pop(next(iter(self._unsent)))


@dataclass
class _Feed:
    readers: list[asyncio.Task[None]]
    wanted_s: float
    declared: asyncio.Event


class PreviewService:
    """Keeps track of the viewers, and reads previews from the brokers for as long as one watches."""

    def __init__(
        self, records: Records, control: ControlPlane, data: DataPlanes, topology: Topology, spawn: Spawn
    ) -> None:
        self._records = records
        self._control = control
        self._data = data
        self._topology = topology
        self._spawn = spawn
        self._nonce = secrets.token_hex(16)
        self._viewers: set[Viewer] = set()
        self._feeds: dict[str, _Feed] = {}
        self._last = LastPreviews(records)
        self.changed = asyncio.Event()

    @contextlib.contextmanager
    def viewer(self, caller: Caller) -> Iterator[Viewer]:
        if "subscribe" not in caller.rights:
            raise Forbidden("this token may not see pictures; log in with a subscriber's or an admin's")
        if sum(each.caller.tenant == caller.tenant for each in self._viewers) >= MAX_VIEWERS:
            raise Refused(f"{MAX_VIEWERS} dashboards are showing pictures already; close one")
        viewer = Viewer(caller, self._last, self.changed.set)
        self._viewers.add(viewer)
        try:
            yield viewer
        finally:
            self._viewers.remove(viewer)
            self.changed.set()

    def message(self, received: ReceivedPreview) -> bytes | None:
        """The length of a JSON header, the header, and the JPEG: one message, so boxes never meet another frame."""
        preview = received.preview
        if (record := self._records.of(StreamRecord).get(preview.stream)) is None:
            return None
        header = preview.model_dump(exclude={"image"}) | record.spec.model_dump(include={"zones", "lines", "masks"})
        text = json.dumps(header | {"age_s": round(preview.age_s + now_s() - received.received_s, 1)}).encode()
        return struct.pack("!I", len(text)) + text + preview.image

    async def reconcile(self) -> None:
        """Renews the watches, and reads the previews of just the tenants that have viewers."""
        self._last.sweep()
        if not (self._viewers or self._feeds):
            return
        await asyncio.sleep(_DEBOUNCE_S)
        self.changed.clear()
        wanted = self._wanted()
        new_tenants = wanted.keys() - self._feeds.keys()
        self._reconcile_feeds(set(wanted))
        # A worker answers at once with its last frame, and that is lost if there is no queue yet.
        await asyncio.gather(*(wait_for_any(self._feeds[each].declared, timeout_s=_RETRY_S) for each in new_tenants))
        for tenant in self._feeds:  # An empty watch ends the last one at once.
            key = preview_queue(tenant, self._nonce).binding
            watch = WatchPreviews(key=key, tenant=tenant, streams=wanted.get(tenant, {}))
            await self._control.publish(PREVIEW_WATCHES, encode(watch))

    def _wanted(self) -> dict[str, dict[str, PreviewSize]]:
        """By tenant."""
        wanted: defaultdict[str, dict[str, PreviewSize]] = defaultdict(dict)
        for viewer in self._viewers:
            for stream, size in viewer.watched.items():
                if stream in self._records.of(StreamRecord) and wanted[tenant_of(stream)].get(stream) != "large":
                    wanted[tenant_of(stream)][stream] = size
        return wanted

    def _reconcile_feeds(self, tenants: set[str]) -> None:
        for tenant in tenants - self._feeds.keys():
            queue, declared = preview_queue(tenant, self._nonce), asyncio.Event()
            reading = [
                _read_previews(queue, self._topology, plane, self._show, declared) for plane in self._data.values()
            ]
            self._feeds[tenant] = _Feed([*map(self._spawn, reading)], now_s(), declared)
        for tenant, feed in list(self._feeds.items()):
            if tenant in tenants:
                feed.wanted_s = now_s()
            elif now_s() - feed.wanted_s > _LINGER_S:
                for reader in self._feeds.pop(tenant).readers:
                    reader.cancel()

    def _show(self, preview: Preview) -> None:
        self._last.keep(received := ReceivedPreview(preview, now_s()))
        for viewer in self._viewers:
            viewer.offer(received)


async def _read_previews(
    queue: Queue, topology: Topology, plane: DataPlane, show: Callable[[Preview], None], declared: asyncio.Event
) -> None:
    """Of one tenant from one broker, through any outage, until it is cancelled."""
    while True:
        with contextlib.suppress(DualplaneError):  # The status reports a broker that is down.
            await topology.declare(queue)
            declared.set()
            await _read_until_lost(queue, plane, show)
        await asyncio.sleep(_RETRY_S)


async def _read_until_lost(queue: Queue, plane: DataPlane, show: Callable[[Preview], None]) -> None:
    arrived, last_tag = asyncio.Event(), 0

    def receive(delivered: Delivered) -> None:
        nonlocal last_tag
        last_tag = delivered.tag
        arrived.set()
        with contextlib.suppress(Malformed):
            preview = decode(delivered.body, Preview)
            if tenant_of(preview.stream) == queue.tenant:
                show(preview)

    consumer = await plane.consume(queue, receive)
    try:
        while not consumer.lost.is_set():
            await wait_for_any(arrived, consumer.lost)
            if arrived.is_set():
                arrived.clear()
                await consumer.ack(last_tag)
    finally:
        await consumer.close()
