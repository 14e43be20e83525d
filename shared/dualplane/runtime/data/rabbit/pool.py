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
from dualplane.runtime.data.rabbit.connection import Dialling, Purpose
from dualplane.runtime.data.rabbit.errors import CALL_TIMEOUT_S, CLOSE_TIMEOUT_S, broker_call
from dualplane.runtime.data.rabbit.lane import Lane
from dualplane.runtime.data.rabbit.loads import LeaseLoad, LeaseLoads
from dualplane.runtime.net.addresses import parse_urls
from dualplane.runtime.service.timing import now_s, until_next_tick_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT

log = logging.getLogger(__name__)

_WATCH_S = 1.0
_PATIENCE_S = 3
_QUICK_HEARTBEAT_S = 2


class Connections:
    def __init__(
        self,
        urls: str,
        *,
        heartbeat_s: int,
        login: tuple[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
        measured: bool = False,
        has_stand_in: bool = False,
    ) -> None:
        """Lanes are watched if there is a choice between them, or they are `measured`.

        With `has_stand_in` there is another broker, so a call fails at once while all these lanes are down.
        """
        parsed = parse_urls(urls)
        if login:
            parsed = [url.with_user(login[0]).with_password(login[1]) for url in parsed]
        if measured or has_stand_in or len(parsed) > 1:
            # The broker frees a failed link's leases only after two or three heartbeats.
            dialling = Dialling(min(heartbeat_s, _QUICK_HEARTBEAT_S), tls, _PATIENCE_S)
        else:
            dialling = Dialling(heartbeat_s, tls, None)
        self.loads = LeaseLoads()
        self._lanes = [Lane(url, dialling, has_stand_in=has_stand_in or len(parsed) > 1) for url in parsed]
        self._where = ",".join(lane.address for lane in self._lanes)
        self._has_stand_in = has_stand_in
        self._is_watched = measured or has_stand_in or sum(lane.options.connections for lane in self._lanes) > 1
        self._watchers: list[asyncio.Task[None]] = []
        self._tenant = DEFAULT_TENANT
        """The last that was used, since a token may have no other."""
        self._shared: dict[str, AbstractChannel] = {}
        self._sharing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def channel(self, tenant: str, purpose: Purpose, load: LeaseLoad | None = None) -> AbstractChannel:
        """A new channel, on the lane and the connection that best suit the load. Call it inside `call`."""
        self._tenant = tenant
        if self._is_watched and not self._watchers:
            turns = [partial(self._watch, number) for number in range(len(self._lanes))]
            self._watchers = [asyncio.create_task(_repeat(turn)) for turn in turns]
            self._watchers.append(asyncio.create_task(_repeat(self._even_out)))
        outages = [lane.outage for lane in self._lanes if lane.outage]
        if self._has_stand_in and len(outages) == len(self._lanes):
            raise Unavailable(str(outages[0]))
        untried = set(range(len(self._lanes)))
        while True:
            sound = {number for number in untried if not self._lanes[number].in_doubt}
            place = (
                self.loads.place(purpose, self._rooms(sound or untried), load)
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
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
        await asyncio.gather(*(lane.close() for lane in self._lanes))

    def _carried(self, lane: int) -> tuple[float, float]:
        return self.loads.bytes_per_s(lane, "consume"), self.loads.bytes_per_s(lane, "publish")

    def _rooms(self, numbers: set[int]) -> dict[int, LaneCapacity]:
        return {number: self._lanes[number].room() for number in sorted(numbers)}

    async def _watch(self, number: int) -> None:
        lane = self._lanes[number]
        await lane.check(self._tenant)
        await lane.gauge(*self.loads.busiest(number) or (self._tenant, "consume", 0, 0.0))

    async def _even_out(self) -> None:
        sound = {number for number, lane in enumerate(self._lanes) if not lane.in_doubt}
        self.loads.even_out(self._rooms(sound), now_s())


async def _repeat(turn: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await turn()
        except Exception:  # Nobody awaits this task, and without it a lane that is down would stay so.
            log.exception("watching the lanes failed, and goes on")
        await asyncio.sleep(until_next_tick_s(_WATCH_S))


async def _ask_to_close(channel: Channel) -> None:
    """aiormq asks again if it is cancelled, or after one heartbeat, and for that the broker ends the connection."""
    with contextlib.suppress(Exception):  # The reply itself arrives as an error.
        await channel.rpc(spec.Channel.Close(reply_code=200, class_id=0, method_id=0))
