"""Channels to one broker, spread over its lanes."""

import asyncio
import contextlib
import logging
import ssl
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from aiormq import Channel, spec
from aiormq.abc import AbstractChannel

from dualplane.policy.placement.lanes import LaneCapacity, LaneConnection
from dualplane.runtime.data.rabbit.connection import ConnectOptions, Purpose
from dualplane.runtime.data.rabbit.errors import CALL_TIMEOUT_S, CLOSE_TIMEOUT_S, broker_call
from dualplane.runtime.data.rabbit.lane import Lane
from dualplane.runtime.data.rabbit.loads import LeaseLoad, LeaseLoads
from dualplane.runtime.net.addresses import parse_urls
from dualplane.runtime.service.timing import cancel_all, now_s, until_next_tick_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT

log = logging.getLogger(__name__)

_WATCH_S = 1.0
_SILENCE_LIMIT_S = 3
_QUICK_HEARTBEAT_S = 2


class ConnectionPool:
    """Opens each channel on the least loaded of a broker's lanes and connections, and watches their health."""

    def __init__(
        self,
        urls: str,
        *,
        heartbeat_s: int,
        login: tuple[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
        measured: bool = False,
        has_fallback: bool = False,
    ) -> None:
        """Lanes are watched if there is a choice between them, or they are `measured`.

        With `has_fallback` there is another broker, so a call fails at once while all these lanes are down.
        """
        parsed = parse_urls(urls)
        if login:
            parsed = [url.with_user(login[0]).with_password(login[1]) for url in parsed]
        if measured or has_fallback or len(parsed) > 1:
            # The broker frees a failed link's leases only after two or three heartbeats.
            connect_options = ConnectOptions(min(heartbeat_s, _QUICK_HEARTBEAT_S), tls, _SILENCE_LIMIT_S)
        else:
            connect_options = ConnectOptions(heartbeat_s, tls, None)
        self.loads = LeaseLoads()
        self._lanes = [Lane(url, connect_options, has_fallback=has_fallback or len(parsed) > 1) for url in parsed]
        self._where = ",".join(lane.address for lane in self._lanes)
        self._has_fallback = has_fallback
        self._is_watched = measured or has_fallback or sum(lane.options.connections for lane in self._lanes) > 1
        self._watchers: list[asyncio.Task[None]] = []
        self._tenant = DEFAULT_TENANT
        """The last that was used, since a token may have no other."""
        self._shared: dict[str, AbstractChannel] = {}
        self._sharing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def channel(self, tenant: str, purpose: Purpose, load: LeaseLoad | None = None) -> AbstractChannel:
        """A new channel, on the lane and the connection that best suit the load. Call it inside `call`."""
        self._tenant = tenant
        if self._is_watched and not self._watchers:
            steps = [partial(self._watch, number) for number in range(len(self._lanes))]
            self._watchers = [asyncio.create_task(_repeat(step)) for step in steps]
            self._watchers.append(asyncio.create_task(_repeat(self._rebalance)))
        outages = [lane.outage for lane in self._lanes if lane.outage]
        if self._has_fallback and len(outages) == len(self._lanes):
            raise Unavailable(str(outages[0]))
        untried = set(range(len(self._lanes)))
        while True:
            healthy = {number for number in untried if not self._lanes[number].is_suspect}
            place = (
                self.loads.place(purpose, self._capacities(healthy or untried), load)
                if self._is_watched
                else LaneConnection(0, 0)
            )
            untried.remove(place.lane)
            try:
                return await self._lanes[place.lane].channel(tenant, purpose, place.connection)
            except Unavailable:
                if not untried:
                    raise

    async def shared_channel(self, tenant: str) -> AbstractChannel:
        """For publishing that needs no lease. Call it inside `call`."""
        async with self._sharing[tenant]:
            if tenant not in self._shared or self._shared[tenant].is_closed:
                self._shared[tenant] = await self.channel(tenant, "publish")
            return self._shared[tenant]

    def call(self, timeout_s: float = CALL_TIMEOUT_S) -> AbstractAsyncContextManager[None]:
        """Gives the broker calls inside a deadline, and translates their errors."""
        return broker_call(self._where, timeout_s)

    def lanes(self) -> list[LaneReport]:
        return [lane.report(*self._carried(number)) for number, lane in enumerate(self._lanes)]

    async def examine(self, *, throughput: bool) -> list[LaneCheck]:
        return [
            await lane.examine(DEFAULT_TENANT, self._carried(number), throughput=throughput)
            for number, lane in enumerate(self._lanes)
        ]

    async def close_channel(self, channel: AbstractChannel) -> None:
        assert isinstance(channel, Channel)
        if channel.is_closed:
            return
        try:
            # The reply to a consumer waits behind every frame that is on its way.
            async with broker_call(self._where, CLOSE_TIMEOUT_S if channel.publisher_confirms else CALL_TIMEOUT_S):
                await asyncio.shield(_ask_to_close(channel))
        except DualplaneError:
            # Or the broker might keep a lock that nobody here knows of.
            with contextlib.suppress(DualplaneError):
                async with broker_call(self._where, CLOSE_TIMEOUT_S):
                    await channel.connection.close()

    async def close(self) -> None:
        watchers, self._watchers = self._watchers, []
        await cancel_all(watchers)
        await asyncio.gather(*(lane.close() for lane in self._lanes))

    def _carried(self, lane: int) -> tuple[float, float]:
        return self.loads.bytes_per_s(lane, "consume"), self.loads.bytes_per_s(lane, "publish")

    def _capacities(self, numbers: set[int]) -> dict[int, LaneCapacity]:
        return {number: self._lanes[number].balancing_capacity() for number in sorted(numbers)}

    async def _watch(self, number: int) -> None:
        lane = self._lanes[number]
        await lane.check(self._tenant)
        await lane.measure_delay(*self.loads.busiest(number) or (self._tenant, "consume", 0, 0.0))

    async def _rebalance(self) -> None:
        healthy = {number for number, lane in enumerate(self._lanes) if not lane.is_suspect}
        self.loads.rebalance(self._capacities(healthy), now_s())


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except Exception:  # Nobody awaits this task, and without it a lane that is down would stay so.
            log.exception("watching the lanes failed, and goes on")
        await asyncio.sleep(until_next_tick_s(_WATCH_S))


async def _ask_to_close(channel: Channel) -> None:
    """aiormq asks again if it is cancelled, or after one heartbeat, and for that the broker ends the connection."""
    with contextlib.suppress(Exception):  # The reply itself arrives as an error.
        await channel.rpc(spec.Channel.Close(reply_code=200, class_id=0, method_id=0))
