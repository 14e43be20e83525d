"""Independent brokers. Each has every queue, and a frame's result goes out through the broker that brought it."""

import asyncio
import contextlib
import zlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from dualplane.runtime.data.plane import (
    Binding,
    BrokerNode,
    Caps,
    DataPlane,
    Locked,
    Permission,
    Permissions,
    QueueContents,
    Topology,
)
from dualplane.runtime.service.timing import backoff, now_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import Alarm, LaneReport
from dualplane.schemas.errors import DualplaneError, NotFound, Unauthorized, Unavailable
from dualplane.schemas.wire.queues import Queue, QueueGroup, QueueLimit

Broker = TypeVar("Broker")
T = TypeVar("T")

DataPlanes = Mapping[str, DataPlane]
"""By the broker's name."""

BROKER_FAILURES = (Unavailable, NotFound, Unauthorized)
"""How a broker fails that is down, or that is back and lacks what was made meanwhile."""
_PREDECESSOR_WAIT_S = 1.0


async def on_each(
    brokers: Mapping[str, Broker],
    call: Callable[[Broker], Awaitable[T]],
    tolerated: tuple[type[DualplaneError], ...] = BROKER_FAILURES,
) -> dict[str, T]:
    """The answers of the brokers that work. Raises an error that is not tolerated, or any if none works."""
    if len(brokers) == 1:
        return {name: await call(broker) for name, broker in brokers.items()}
    answers = await asyncio.gather(*map(call, brokers.values()), return_exceptions=True)
    errors = [answer for answer in answers if isinstance(answer, BaseException)]
    for error in errors:
        if not isinstance(error, tolerated):
            raise error
    if len(errors) == len(answers):
        raise errors[0]
    return {name: each for name, each in zip(brokers, answers, strict=True) if not isinstance(each, BaseException)}


async def on_first(brokers: Iterable[Broker], call: Callable[[Broker], Awaitable[T]]) -> T:
    """The answer of the first broker that works, or else the last one's error."""
    *preferred, last = brokers
    for broker in preferred:
        with contextlib.suppress(*BROKER_FAILURES):
            return await call(broker)
    return await call(last)


async def take_when_free(take_lease: Callable[[], Awaitable[None]]) -> bool:
    """Whether it got the lease. It waits a moment, since a holder that has just died may still have it."""
    give_up_s, pauses = now_s() + _PREDECESSOR_WAIT_S, backoff()
    while True:
        with contextlib.suppress(Locked):
            await take_lease()
            return True
        if now_s() > give_up_s:
            return False
        await asyncio.sleep(next(pauses))


async def ping_any(planes: DataPlanes) -> None:
    await on_each(planes, lambda plane: plane.ping())


def brokers_for(stream: str, planes: DataPlanes) -> list[str]:
    """The brokers, in the order to try them. The stream's name decides, so its runs go through one queue."""
    names = sorted(planes)
    first = zlib.crc32(stream.encode()) % len(names)
    return names[first:] + names[:first]


def lanes_of(planes: DataPlanes) -> list[LaneReport]:
    return [lane for plane in planes.values() for lane in plane.lanes()]


async def examine_lanes(planes: DataPlanes, *, throughput: bool) -> list[LaneCheck]:
    return [lane for plane in planes.values() for lane in await plane.examine(throughput=throughput)]


async def close_all(planes: DataPlanes) -> None:
    await asyncio.gather(*(plane.close() for plane in planes.values()))


class MultiBrokerTopology:
    """One `Topology` over all brokers.

    It adds things on the brokers that are up, and the gateway repairs the others later. Removing needs all of them.
    """

    def __init__(self, topologies: Mapping[str, Topology], planes: DataPlanes) -> None:
        self._all = topologies
        self._planes = planes

    async def add_tenant(self, tenant: str) -> None:
        await on_each(self._up, lambda each: each.add_tenant(tenant))

    async def remove_tenant(self, tenant: str) -> None:
        await on_each(self._all, lambda each: each.remove_tenant(tenant), ())

    async def declare(self, queue: Queue, bindings: Sequence[Binding] | None = None) -> None:
        # A broker that came back without a durable subscription would lose its results until the repair.
        needs_all = queue.lossless and queue.carries == "results"
        topologies, tolerated = (self._all, ()) if needs_all else (self._up, (Unavailable,))
        await on_each(topologies, lambda each: each.declare(queue, bindings), tolerated)

    async def rebind(self, tenant: str, *, add: Sequence[Binding], remove: Sequence[Binding]) -> None:
        await on_each(self._up, lambda each: each.rebind(tenant, add=add, remove=remove))

    async def bindings(self, tenant: str) -> list[set[Binding]]:
        return await self._collect(lambda each: each.bindings(tenant))

    async def contents(self, queue: Queue) -> list[QueueContents]:
        return await self._collect(lambda each: each.contents(queue))

    async def has_shed(self, queue: Queue) -> bool:
        return any((await on_each(self._up, lambda each: each.has_shed(queue))).values())

    async def delete(self, queue: Queue) -> None:
        await on_each(self._all, lambda each: each.delete(queue), ())

    async def missing_queues(self, tenant: str, queues: Sequence[Queue]) -> list[Queue]:
        lacking = await on_each(self._up, lambda each: each.missing_queues(tenant, queues), (Unavailable,))
        return list(dict.fromkeys(queue for queues in lacking.values() for queue in queues))

    async def cap(self, tenant: str, group: QueueGroup, cap: QueueLimit | None) -> None:
        await on_each(self._up, lambda each: each.cap(tenant, group, cap))

    async def lift_ack_timeout(self, tenants: Sequence[str]) -> None:
        await on_each(self._up, lambda each: each.lift_ack_timeout(tenants))

    async def caps(self) -> list[Caps]:
        return await self._collect(lambda each: each.caps())

    async def nodes(self) -> list[BrokerNode]:
        return await self._collect(lambda each: each.nodes())

    async def count_temporary_queues(self, tenant: str) -> int:
        return max((await on_each(self._up, lambda each: each.count_temporary_queues(tenant))).values())

    async def add_user(self, username: str, password: str) -> None:
        await on_each(self._up, lambda each: each.add_user(username, password))

    async def permit(self, username: str, tenant: str, permission: Permission, *, disconnect: bool) -> None:
        await on_each(self._up, lambda each: each.permit(username, tenant, permission, disconnect=disconnect))

    async def permissions(self, username: str | None = None) -> list[Permissions]:
        return await self._collect(lambda each: each.permissions(username))

    async def alarms(self) -> list[Alarm]:
        found = await on_each(self._all, lambda each: each.alarms())
        return [alarm for alarms in found.values() for alarm in alarms]

    async def users(self) -> list[str]:
        return sorted(set(await self._collect(lambda each: each.users())))

    async def revoke(self, username: str) -> None:
        await on_each(self._all, lambda each: each.revoke(username), ())

    async def close(self) -> None:
        await on_each(self._all, lambda each: each.close())

    async def _collect(self, call: Callable[[Topology], Awaitable[list[T]]]) -> list[T]:
        return [item for items in (await on_each(self._up, call)).values() for item in items]

    @property
    def _up(self) -> Mapping[str, Topology]:
        """The brokers with a working lane, so that no request waits for one that is known to be down."""
        up = {name: each for name, each in self._all.items() if any(lane.up for lane in self._planes[name].lanes())}
        return up or self._all
