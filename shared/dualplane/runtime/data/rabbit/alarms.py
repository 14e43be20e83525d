"""Finds out whether a broker takes frames, by asking it and then by giving it a message to store."""

import asyncio
import ssl

from aiormq.abc import AbstractChannel

from dualplane.runtime.data.plane import Missing
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.connection import Purpose
from dualplane.runtime.data.rabbit.management import ManagementApi
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.net.addresses import options_of, parse_urls
from dualplane.schemas.control.heartbeat import Alarm
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import DEFAULT_TENANT

_TIMEOUT_S = 5.0
_UNWRITABLE = (
    "it answers, but does not confirm that it has stored a message, so lossless streams stand still; "
    "check its disk, and restart it"
)
_ALARM_TEXTS = {
    "disk": "is short of disk space, and takes no frames; free some on its disk",
    "memory": "is short of memory, and takes no frames; delete unread subscriptions, or give it more memory",
}


class AlarmProbe:
    """Finds a broker's alarms. Its connections are its own, as a broker in trouble stalls those that publish."""

    def __init__(self, urls: str, api: ManagementApi, tls: ssl.SSLContext | None) -> None:
        self._broker = options_of(parse_urls(urls)[0]).broker
        self._pool = ConnectionPool(urls, heartbeat_s=10, tls=tls)
        self._api = api
        self._channels: dict[Purpose, AbstractChannel] = {}
        self._lock = asyncio.Lock()

    async def alarms(self) -> list[Alarm]:
        async with self._lock:
            try:
                await self._ping()
            except Missing:  # No gateway has made the tenant yet.
                return await self._reported_alarms()
            except DualplaneError as error:
                return [Alarm(kind="unreachable", broker=self._broker, line=str(error))]
            alarms = await self._reported_alarms()
            if not any(alarm.stops_frames for alarm in alarms) and not await self._can_write():
                return [*alarms, Alarm(kind="unwritable", broker=self._broker, line=_UNWRITABLE)]
            return alarms

    async def close(self) -> None:
        await self._pool.close()

    async def _ping(self) -> None:
        async with self._pool.call(_TIMEOUT_S):
            await (await self._channel("consume")).basic_qos(prefetch_count=1)

    async def _reported_alarms(self) -> list[Alarm]:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                nodes = await self._api.call("GET", "nodes")
                raised = (await self._api.call("GET", "health", "checks", "alarms")).get("alarms", [])
        except (DualplaneError, TimeoutError) as error:
            line = str(error) or "its management API does not answer; see its log"
            return [Alarm(kind="api", broker=self._broker, line=line)]
        alarms = [
            Alarm(kind="node", broker=self._broker, line=f"the node {node['name']} is down; start it")
            for node in nodes
            if len(nodes) > 1 and not node.get("running")
        ]
        for each in raised:
            line = f"{each.get('node')} {_ALARM_TEXTS.get(each.get('resource'), _ALARM_TEXTS['disk'])}"
            kind = "memory" if each.get("resource") == "memory" else "disk"
            alarms.append(Alarm(kind=kind, broker=self._broker, line=line))
        return alarms

    async def _can_write(self) -> bool:
        try:
            async with self._pool.call(_TIMEOUT_S):
                channel = await self._channel("publish")
                await channel.basic_publish(b"", routing_key=layout.PROBE_QUEUE, mandatory=True)
        except DualplaneError:
            if "publish" in self._channels:
                await self._pool.close_channel(self._channels.pop("publish"))
            return False
        return True

    async def _channel(self, purpose: Purpose) -> AbstractChannel:
        if purpose not in self._channels or self._channels[purpose].is_closed:
            channel = self._channels[purpose] = await self._pool.channel(DEFAULT_TENANT, purpose)
            if purpose == "publish":
                await channel.queue_declare(layout.PROBE_QUEUE, durable=True, arguments=layout.PROBE_ARGUMENTS)
        return self._channels[purpose]
