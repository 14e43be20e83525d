"""Tenants, queues, users and alarms on RabbitMQ, through its management API and AMQP."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, get_args

from aiormq import exceptions as amqp
from aiormq.abc import AbstractChannel

from dualplane.runtime.data import plane
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.connection import Purpose
from dualplane.runtime.data.rabbit.management import ManagementApi, contents_of
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.net.addresses import options_of, parse_urls
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.heartbeat import RABBITMQ, Alarm, DiskReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.records.cluster import BrokerCapacityRecord
from dualplane.schemas.wire.queues import Queue, QueueGroup, QueueLimit

_PROBE_TIMEOUT_S = 5.0
_UNWRITABLE = (
    "it answers, but does not confirm that it has stored a message, so lossless streams stand still; "
    "check its disk, and restart it"
)
_ALARM_TEXTS = {
    "disk": "is short of disk space, and takes no frames; free some on its disk",
    "memory": "is short of memory, and takes no frames; delete unread subscriptions, or give it more memory",
}

_EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
_CAP_KEYS = ("max-length-bytes", "max-length")
_ALONE_FOR_S = 10.0
"""How long we believe that the broker is a single node, so that a large site file asks once, and the alarms never."""
_BINDINGS_PER_CALL = 200
"""They share a deadline."""


def _node(statistics: dict[str, Any]) -> plane.BrokerNode:
    name, disk = statistics["name"], None
    memory, free, reserve = (statistics.get(key) for key in ("mem_limit", "disk_free", "disk_free_limit"))
    if isinstance(free, int) and isinstance(reserve, int):
        disk = DiskReport(id=name, user=RABBITMQ, path=name, free_bytes=free, reserve_bytes=reserve)
    if not (isinstance(memory, int) and memory > 0):
        return plane.BrokerNode(None, disk)
    disk_bytes = max(disk.free_bytes - disk.reserve_bytes, 0) if disk else None
    return plane.BrokerNode(BrokerCapacityRecord(memory_bytes=memory, disk_bytes=disk_bytes), disk)


class RabbitTopology:
    """The `Topology` of one RabbitMQ node or cluster."""

    def __init__(self, amqp_urls: str, admin_urls: str, *, tls: ssl.SSLContext | None = None) -> None:
        login = parse_urls(amqp_urls)[0]
        self._username = login.user or ""
        self._api = ManagementApi(admin_urls, (self._username, login.password or ""), tls)
        self._pool = ConnectionPool(amqp_urls, heartbeat_s=10, tls=tls)
        self._probe = _AlarmProbe(amqp_urls, self._api, self._cluster, tls)
        self._alone_until_s = 0.0

    async def add_tenant(self, tenant: str) -> None:
        await self._api.call("PUT", "vhosts", layout.vhost(tenant), body={})
        await self._api.call("PUT", "permissions", layout.vhost(tenant), self._username, body=_EVERYTHING)
        async with self._pool.temporary_channel(tenant) as channel:
            await channel.exchange_declare(layout.FRAMES_EXCHANGE, exchange_type="direct", durable=True)
            await channel.exchange_declare(layout.RESULTS_EXCHANGE, exchange_type="topic", durable=True)
        await self.lift_ack_timeout([tenant])

    async def remove_tenant(self, tenant: str) -> None:
        with contextlib.suppress(plane.Missing):
            await self._api.call("DELETE", "vhosts", layout.vhost(tenant))

    async def declare(self, queue: Queue, bindings: Sequence[plane.Binding] | None = None) -> None:
        nodes = await self._cluster()
        parts = layout.missing_parts(queue, await self._queue_nodes(queue, nodes) if nodes else {}, nodes)
        if queue.carries == "frames":
            await self.rebind(queue.tenant, add=bindings or (), remove=())
        async with self._pool.temporary_channel(queue.tenant) as channel:
            if parts and parts[0].name == queue.name:
                await channel.queue_declare(queue.name, durable=True, arguments=parts.pop(0).arguments)
            if queue.carries == "frames" or bindings is None:
                await channel.queue_bind(queue.name, layout.exchange(queue), queue.binding)
            # Last, so that `missing_queues` notices a declaration that was cut short.
            for name, arguments, node in parts:
                if node is None:
                    await channel.queue_declare(name, durable=True, arguments=arguments)
                else:  # AMQP cannot name a node.
                    body = {"durable": True, "arguments": arguments, "node": node}
                    await self._api.call("PUT", "queues", layout.vhost(queue.tenant), name, body=body)
        if queue.carries == "results":
            await self.rebind(queue.tenant, add=bindings or (), remove=())

    async def rebind(self, tenant: str, *, add: Sequence[plane.Binding], remove: Sequence[plane.Binding]) -> None:
        changes = [*((each, True) for each in add), *((each, False) for each in remove)]
        for start in range(0, len(changes), _BINDINGS_PER_CALL):
            async with self._pool.temporary_channel(tenant) as channel:
                for (name, key), is_wanted in changes[start : start + _BINDINGS_PER_CALL]:
                    change = channel.queue_bind if is_wanted else channel.queue_unbind
                    await change(name, layout.RESULTS_EXCHANGE, key)

    async def bindings(self, tenant: str) -> list[set[plane.Binding]]:
        return [await self._listed("exchanges", layout.vhost(tenant), layout.RESULTS_EXCHANGE, "bindings", "source")]

    async def contents(self, queue: Queue) -> list[plane.QueueContents]:
        async with self._pool.query_channel(queue.tenant) as channel:
            declared = await channel.queue_declare(queue.name, passive=True)
        depth, statistics = plane.QueueDepth(declared.message_count or 0, bool(declared.consumer_count)), {}
        if depth.waiting or depth.has_consumer:
            with contextlib.suppress(plane.Missing, Unavailable):  # The count is worth having by itself.
                path = ("queues", layout.vhost(queue.tenant), queue.name)
                statistics = await self._api.call("GET", *path, statistics=True)
        return [contents_of(queue, depth, statistics)]

    async def has_shed(self, queue: Queue) -> bool:
        async with self._pool.query_channel(queue.tenant) as channel:
            return bool((await channel.queue_declare(layout.last_shed(queue), passive=True)).message_count)

    async def delete(self, queue: Queue) -> None:
        # RabbitMQ 3.10 ends the whole connection of whoever publishes to a quorum queue that is being deleted.
        with contextlib.suppress(plane.Missing):
            if queue.carries == "results":
                path = ("bindings", layout.vhost(queue.tenant), "e", layout.RESULTS_EXCHANGE, "q", queue.name)
                await self.rebind(queue.tenant, add=(), remove=sorted(await self._listed(*path)))
            async with self._pool.temporary_channel(queue.tenant) as channel:
                await channel.queue_unbind(queue.name, layout.exchange(queue), queue.binding)
        # On a cluster one by one: with a node down each may take seconds, or close the channel.
        alone = not await self._cluster()
        batches = [[queue.name, *layout.auxiliary_queues(queue)]] if alone else [[n] for n in layout.all_names(queue)]
        for names in batches:
            with contextlib.suppress(plane.Missing):
                async with self._pool.temporary_channel(queue.tenant) as channel:
                    for name in names:
                        await channel.queue_delete(name)

    async def missing_queues(self, tenant: str, queues: Sequence[Queue]) -> list[Queue]:
        listed = await self._api.call("GET", "queues", layout.vhost(tenant))
        queue_nodes, nodes = {queue["name"]: queue.get("node", "") for queue in listed}, await self._cluster()
        if not all(nodes.values()):
            return []  # The listing then leaves out queues that exist.
        return [queue for queue in queues if layout.missing_parts(queue, queue_nodes, nodes)]

    async def cap(self, tenant: str, group: QueueGroup, cap: QueueLimit | None) -> None:
        """An operator policy, since that adds to whatever ordinary policy a queue has."""
        policies, name = ("operator-policies", layout.vhost(tenant)), layout.cap_policy(group)
        listed = await self._api.call("GET", *policies)
        if cap == next((_cap_in(each, group) for each in listed if each["name"] == name), None):
            return  # A write makes the broker revisit every queue of the tenant.
        if cap:
            body = {
                "pattern": layout.GROUP_PATTERNS.get(group) or layout.pattern_of(cap.queues),
                "apply-to": "queues",
                "priority": 0 if group in layout.GROUP_PATTERNS else 1,  # A queue follows only one.
                "definition": {key: limit for key, limit in zip(_CAP_KEYS, cap, strict=False) if limit},
            }
            await self._api.call("PUT", *policies, name, body=body)
        else:
            with contextlib.suppress(plane.Missing):
                await self._api.call("DELETE", *policies, name)

    async def lift_ack_timeout(self, tenants: Sequence[str]) -> None:
        async with self._pool.temporary_channel(tenants[0]) as channel:
            version = re.findall(r"\d+", str(channel.connection.server_properties.get("version")))
        if tuple(map(int, version)) < layout.TIMEOUT_POLICY_SINCE:
            return
        name = layout.TIMEOUT_POLICY_NAME
        lifted = {policy["vhost"] for policy in await self._api.call("GET", "policies") if policy["name"] == name}
        for vhost in sorted(set(map(layout.vhost, tenants)) - lifted):
            await self._api.call("PUT", "policies", vhost, name, body=layout.TIMEOUT_POLICY)

    async def caps(self) -> list[plane.Caps]:
        groups, caps = {layout.cap_policy(group): group for group in get_args(QueueGroup)}, plane.Caps()
        for policy in await self._api.call("GET", "operator-policies"):
            if group := groups.get(policy["name"]):
                caps[layout.tenant_in(policy["vhost"]), group] = _cap_in(policy, group)
        return [caps]

    async def nodes(self) -> list[plane.BrokerNode]:
        listed = await self._api.call("GET", "nodes", statistics=True)
        self._alone_until_s = now_s() + _ALONE_FOR_S if len(listed) == 1 else 0.0
        return [_node(each) for each in listed]

    async def count_temporary_queues(self, tenant: str) -> int:
        listed = await self._api.call("GET", "queues", layout.vhost(tenant))
        return sum(bool(re.match(layout.GROUP_PATTERNS["passing"], queue["name"])) for queue in listed)

    async def add_user(self, username: str, password: str) -> None:
        await self._api.call("PUT", "users", username, body={"password": password, "tags": ""})

    async def permit(self, username: str, tenant: str, permission: plane.Permission, *, disconnect: bool) -> None:
        path, body = ("permissions", layout.vhost(tenant), username), layout.permission_patterns(username, permission)
        if disconnect:  # Marked meanwhile, so that any gateway finishes this if we cannot.
            await self._api.call("PUT", *path, body=body | {"configure": layout.MATCH_NOTHING_WHILE_DISCONNECTING})
            await self._disconnect(username)
        await self._api.call("PUT", *path, body=body)

    async def permissions(self, username: str | None = None) -> list[plane.Permissions]:
        try:
            listed = await self._api.call("GET", *(("users", username) if username else ()), "permissions")
        except plane.Missing:
            return [{}]
        ours = (each for each in listed if layout.is_tenant(each["vhost"]))
        return [{(each["user"], layout.tenant_in(each["vhost"])): layout.parse_permission(each) for each in ours}]

    async def alarms(self) -> list[Alarm]:
        return await self._probe.alarms()

    async def users(self) -> list[str]:
        users, granted = await self._api.call("GET", "users"), await self._api.call("GET", "permissions")
        elsewhere = {each["user"] for each in granted if not layout.is_tenant(each["vhost"])}
        return [user["name"] for user in users if not user["tags"] and user["name"] not in elsewhere]

    async def revoke(self, username: str) -> None:
        with contextlib.suppress(plane.Missing):
            await self._api.call("DELETE", "users", username)

    async def close(self) -> None:
        await self._api.close()
        await self._probe.close()
        await self._pool.close()

    async def _disconnect(self, username: str) -> None:
        path = ("connections", "username", username)
        try:
            await self._api.call("GET", *path, statistics=True)
        except plane.Missing:  # The first releases of 3.10 lack that route. The listing is a few seconds behind.
            for connection in await self._api.call("GET", "connections", statistics=True):
                if connection.get("user") == username:
                    with contextlib.suppress(plane.Missing):
                        await self._api.call("DELETE", "connections", connection["name"])
        else:
            await self._api.call("DELETE", *path)

    async def _listed(self, *path: str) -> set[plane.Binding]:
        return {plane.Binding(each["destination"], each["routing_key"]) for each in await self._api.call("GET", *path)}

    async def _cluster(self) -> dict[str, bool]:
        """Whether each node is running. Empty for a single node."""
        if now_s() < self._alone_until_s:
            return {}
        nodes = {node["name"]: bool(node.get("running")) for node in await self._api.call("GET", "nodes")}
        if len(nodes) > 1:
            return nodes
        self._alone_until_s = now_s() + _ALONE_FOR_S
        return {}

    async def _queue_nodes(self, queue: Queue, nodes: Mapping[str, bool]) -> dict[str, str]:
        """Each part that exists, with its node if the broker tells. By name, since a listing grows with the tenant."""
        queue_nodes = {}
        for name in layout.all_names(queue):
            try:
                found = await self._api.call("GET", "queues", layout.vhost(queue.tenant), name)
                queue_nodes[name] = found.get("node", "")
            except plane.Missing:  # RabbitMQ 3.10 says so also of a queue whose node is down.
                if not all(nodes.values()) and await self._exists(queue.tenant, name):
                    queue_nodes[name] = ""
            except Unavailable:  # RabbitMQ 4.2 answers 500 for such a queue.
                if all(nodes.values()):
                    raise
                queue_nodes[name] = ""
        return queue_nodes

    async def _exists(self, tenant: str, name: str) -> bool:
        async with self._pool.temporary_channel(tenant) as channel:
            try:
                await channel.queue_declare(name, passive=True)
            except amqp.ChannelNotFoundEntity as error:
                return "no queue" not in str(error)
        return True


def _cap_in(policy: dict[str, Any], group: QueueGroup) -> QueueLimit:
    max_bytes, max_messages = map(policy["definition"].get, _CAP_KEYS)
    named = frozenset[str]() if group in layout.GROUP_PATTERNS else layout.queues_in(policy["pattern"])
    return QueueLimit(max_bytes or 0, max_messages, named)


class _AlarmProbe:
    """Finds out whether a broker takes frames, by asking it and then by giving it a message to store.

    It has connections of its own, since a broker in trouble stops reading from those that publish.
    """

    def __init__(
        self,
        urls: str,
        api: ManagementApi,
        cluster: Callable[[], Awaitable[dict[str, bool]]],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._broker = options_of(parse_urls(urls)[0]).broker
        self._pool = ConnectionPool(urls, heartbeat_s=10, tls=tls)
        self._api = api
        self._cluster = cluster
        self._channels: dict[Purpose, AbstractChannel] = {}
        self._lock = asyncio.Lock()

    async def alarms(self) -> list[Alarm]:
        async with self._lock:
            try:
                async with self._pool.call(_PROBE_TIMEOUT_S):
                    await (await self._channel("consume")).basic_qos(prefetch_count=1)  # A ping.
            except plane.Missing:  # No gateway has made the tenant yet.
                return await self._reported_alarms()
            except DualplaneError as error:
                return [Alarm(kind="unreachable", broker=self._broker, line=str(error))]
            alarms = await self._reported_alarms()
            if not any(alarm.stops_frames for alarm in alarms) and not await self._can_write():
                return [*alarms, Alarm(kind="unwritable", broker=self._broker, line=_UNWRITABLE)]
            return alarms

    async def close(self) -> None:
        await self._pool.close()

    async def _reported_alarms(self) -> list[Alarm]:
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                nodes = await self._cluster()
                raised = (await self._api.call("GET", "health", "checks", "alarms")).get("alarms", [])
        except (DualplaneError, TimeoutError) as error:
            line = str(error) or "its management API does not answer; see its log"
            return [Alarm(kind="api", broker=self._broker, line=line)]
        alarms = [
            Alarm(kind="node", broker=self._broker, line=f"the node {node} is down; start it")
            for node, is_running in nodes.items()
            if not is_running
        ]
        for each in raised:
            line = f"{each.get('node')} {_ALARM_TEXTS.get(each.get('resource'), _ALARM_TEXTS['disk'])}"
            kind = "memory" if each.get("resource") == "memory" else "disk"
            alarms.append(Alarm(kind=kind, broker=self._broker, line=line))
        return alarms

    async def _can_write(self) -> bool:
        try:
            async with self._pool.call(_PROBE_TIMEOUT_S):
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
