"""Asks the workers for what this gateway's viewers watch, and hands each picture to those who asked."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.dashboard.feed import read_previews
from dualplane.gateway.dashboard.viewer import Viewer
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.plane import PREVIEW_WATCHES, ControlPlane
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s, wait_for_any
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import Forbidden, Refused
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.wire.previews import WATCH_LEASE_S, Preview, PreviewSize, WatchPreviews
from dualplane.schemas.wire.queues import preview_queue

MAX_VIEWERS = 32
"""For each tenant's tokens, and for the cluster's, so that no tenant can lock the operator out."""

_RENEW_S = WATCH_LEASE_S / 3
_GATHER_S = 0.1  # A page that scrolls changes many streams at once.
_LINGER_S = 2 * WATCH_LEASE_S  # Until the last picture is in, so that the next viewer gets no old one.


@dataclass
class _Feed:
    readers: list[asyncio.Task[None]]
    wanted_s: float


class Previews:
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
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def viewer(self, caller: Caller) -> Iterator[Viewer]:
        if "subscribe" not in caller.rights:
            raise Forbidden("this token may not see pictures; log in with a subscriber's or an admin's")
        if sum(each.caller.tenant == caller.tenant for each in self._viewers) >= MAX_VIEWERS:
            raise Refused(f"{MAX_VIEWERS} dashboards are showing pictures already; close one")
        viewer = Viewer(caller, self._changed.set)
        self._viewers.add(viewer)
        try:
            yield viewer
        finally:
            self._viewers.remove(viewer)
            self._changed.set()

    async def run(self) -> None:
        while True:
            await wait_for_any(self._changed, timeout_s=_RENEW_S if self._viewers or self._feeds else None)
            await asyncio.sleep(_GATHER_S)
            self._changed.clear()
            wanted = self._wanted()
            self._keep_feeds(set(wanted))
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

    def _keep_feeds(self, tenants: set[str]) -> None:
        for tenant in tenants - self._feeds.keys():
            queue = preview_queue(tenant, self._nonce)
            reading = [read_previews(queue, self._topology, plane, self._show) for plane in self._data.values()]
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
