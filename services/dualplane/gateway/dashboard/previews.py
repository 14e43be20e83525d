"""Asks the workers for what this gateway's viewers watch, and hands each picture to those who asked."""

import asyncio
import contextlib
import json
import secrets
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dualplane.gateway.auth.access import Caller
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.plane import PREVIEW_WATCHES, ControlPlane
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import DataPlane, Delivered, Topology
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s, wait_for_any
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.errors import DualplaneError, Forbidden, Refused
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


class Viewer:
    """One open dashboard: the streams on its screen, and the pictures that it has yet to be sent."""

    def __init__(self, caller: Caller, on_change: Callable[[], None]) -> None:
        self.caller = caller
        self.watched: dict[str, PreviewSize] = {}
        self._on_change = on_change
        self._unsent: dict[str, Preview] = {}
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
        self._on_change()

    def offer(self, preview: Preview) -> None:
        if preview.stream in self.watched:
            self._unsent[preview.stream] = preview
            self._arrived.set()

    async def next_preview(self) -> Preview:
        while not self._unsent:
            self._arrived.clear()
            await self._arrived.wait()
        return self._unsent.pop(next(iter(self._unsent)))


@dataclass
class _Feed:
    readers: list[asyncio.Task[None]]
    wanted_s: float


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
        self.changed = asyncio.Event()

    @contextlib.contextmanager
    def viewer(self, caller: Caller) -> Iterator[Viewer]:
        if "subscribe" not in caller.rights:
            raise Forbidden("this token may not see pictures; log in with a subscriber's or an admin's")
        if sum(each.caller.tenant == caller.tenant for each in self._viewers) >= MAX_VIEWERS:
            raise Refused(f"{MAX_VIEWERS} dashboards are showing pictures already; close one")
        viewer = Viewer(caller, self.changed.set)
        self._viewers.add(viewer)
        try:
            yield viewer
        finally:
            self._viewers.remove(viewer)
            self.changed.set()

    def message(self, preview: Preview) -> bytes | None:
        """The length of a JSON header, the header, and the JPEG: one message, so boxes never meet another frame."""
        if (record := self._records.of(StreamRecord).get(preview.stream)) is None:
            return None
        header = preview.model_dump(exclude={"image"}) | record.spec.model_dump(include={"zones", "lines", "masks"})
        text = json.dumps(header).encode()
        return struct.pack("!I", len(text)) + text + preview.image

    async def reconcile(self) -> None:
        """Renews the watches, and reads the previews of just the tenants that have viewers."""
        if not (self._viewers or self._feeds):
            return
        await asyncio.sleep(_DEBOUNCE_S)
        self.changed.clear()
        wanted = self._wanted()
        self._reconcile_feeds(set(wanted))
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
            queue = preview_queue(tenant, self._nonce)
            reading = [_read_previews(queue, self._topology, plane, self._show) for plane in self._data.values()]
            self._feeds[tenant] = _Feed([*map(self._spawn, reading)], now_s())
        for tenant, feed in list(self._feeds.items()):
            if tenant in tenants:
                feed.wanted_s = now_s()
            elif now_s() - feed.wanted_s > _LINGER_S:
                for reader in self._feeds.pop(tenant).readers:
                    reader.cancel()

    def _show(self, preview: Preview) -> None:
        for viewer in self._viewers:
            viewer.offer(preview)


async def _read_previews(queue: Queue, topology: Topology, plane: DataPlane, show: Callable[[Preview], None]) -> None:
    """Of one tenant from one broker, through any outage, until it is cancelled."""
    while True:
        with contextlib.suppress(DualplaneError):  # The status reports a broker that is down.
            await topology.declare(queue)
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
