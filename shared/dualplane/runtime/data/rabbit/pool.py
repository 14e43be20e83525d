"""Channels to one broker, balanced over its lanes and connections by the bytes that each lease carries."""

import asyncio
import contextlib
import itertools
import logging
import random
import ssl
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import get_args

from aiormq import Channel, spec
from aiormq.abc import AbstractChannel

from dualplane.policy.placement.lane_balancing import LaneBalancer, LaneConnection
from dualplane.policy.placement.lanes import LaneCapacity
from dualplane.policy.streams.rates import RateMeter
from dualplane.runtime.data.rabbit.connection import Connection, ConnectOptions, Purpose
from dualplane.runtime.data.rabbit.errors import CALL_TIMEOUT_S, CLOSE_TIMEOUT_S, broker_call
from dualplane.runtime.data.rabbit.lane import Connect, Lane
from dualplane.runtime.net.addresses import parse_urls
from dualplane.runtime.service.timing import cancel_all, now_s, until_next_tick_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import LaneReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import DEFAULT_TENANT
from dualplane.schemas.wire.queues import Queue

log = logging.getLogger(__name__)

_UNMEASURED_S = 2.0
_MIN_AGE_TO_MOVE_S = 5.0
_MAX_MOVES_AT_ONCE = 4
_RATES_REMEMBERED = 4096
_SPARE_CHANNELS = 4

_WATCH_S = 1.0
_SOLE_LANE_CHECK_S = 6.0
"""With nowhere else to go, a ping only renews figures. A connection that breaks has the lane checked at once."""
_SILENCE_LIMIT_S = 3
_QUICK_HEARTBEAT_S = 2


class LeaseLoad:
    """One lease's traffic, and the connection that it is on."""

    def __init__(self, queue: Queue, purpose: Purpose, bytes_per_s: float) -> None:
        self.queue = queue
        self.purpose = purpose
        self.place: LaneConnection | None = None
        self.bytes = 0
        self.misplaced = asyncio.Event()
        self.since_s = now_s()
        self.meter = RateMeter(0, self.since_s, bytes_per_s)


class LeaseLoads:
    """Places each new lease on a connection, and sets `misplaced` on those that would do better on another."""

    def __init__(self) -> None:
        self._loads: dict[LeaseLoad, None] = {}
        self._last_rates: dict[tuple[Queue, Purpose], float] = {}
        """Of leases that have ended, for when they are taken again."""

    def add(self, queue: Queue, purpose: Purpose) -> LeaseLoad:
        load = LeaseLoad(queue, purpose, self._last_rates.pop((queue, purpose), 0.0))
        self._loads[load] = None
        return load

    def remove(self, load: LeaseLoad) -> None:
        self._loads.pop(load, None)
        if load.meter.rate:
            self._last_rates[load.queue, load.purpose] = load.meter.rate
            if len(self._last_rates) > _RATES_REMEMBERED:
                del self._last_rates[next(iter(self._last_rates))]

    def place(self, purpose: Purpose, capacities: Mapping[int, LaneCapacity], load: LeaseLoad | None) -> LaneConnection:
        """A stream that has carried nothing yet counts as an average one."""
        placed = {each: each.place for each in self._loads if each.purpose == purpose and each.place and each != load}
        average = statistics.fmean([each.meter.rate for each in placed if each.meter.rate] or [1.0])
        fresh_since_s = now_s() - _UNMEASURED_S

        def expected(each: LeaseLoad) -> float:
            return each.meter.rate or (average if each.since_s > fresh_since_s else 0.0)

        spread = LaneBalancer(capacities, {each: (place, expected(each)) for each, place in placed.items()})
        best = spread.best(expected(load) if load else 0.0)
        if load:
            load.place = best
        return best

    def rebalance(self, capacities: Mapping[int, LaneCapacity], now_s: float) -> None:
        for load in self._loads:
            load.meter.update(load.bytes, now_s)
        if sum(each.connections for each in capacities.values()) < 2:
            return
        for purpose in get_args(Purpose):
            placed = {load: load.place for load in self._loads if load.purpose == purpose and load.place}
            for load in placed:
                load.misplaced.clear()  # One that has not acted on it is judged afresh.
            movable = [
                load for load in placed if load.queue.carries == "frames" and now_s - load.since_s > _MIN_AGE_TO_MOVE_S
            ]
            spread = LaneBalancer(capacities, {load: (place, load.meter.rate) for load, place in placed.items()})
            for load in itertools.islice(spread.misplaced(movable), _MAX_MOVES_AT_ONCE):
                load.misplaced.set()

    def bytes_per_s(self, lane: int, purpose: Purpose) -> float:
        return sum(rate for (_, its, _), rate in self._by_connection(lane).items() if its == purpose)

    def busiest(self, lane: int) -> tuple[str, Purpose, int] | None:
        """The tenant, purpose and number of the lane's busiest connection, if it carries anything."""
        rates = self._by_connection(lane)
        return max(rates, key=rates.__getitem__) if any(rate >= 1 for rate in rates.values()) else None

    def _by_connection(self, lane: int) -> dict[tuple[str, Purpose, int], float]:
        rates = defaultdict[tuple[str, Purpose, int], float](float)
        for load in self._loads:
            if load.place and load.place.lane == lane:
                rates[load.queue.tenant, load.purpose, load.place.connection] += load.meter.rate
        return rates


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
        connect: Connect = Connection,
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
        has_other = has_fallback or len(parsed) > 1
        self._lanes = [Lane(url, connect_options, has_fallback=has_other, connect=connect) for url in parsed]
        self._where = ",".join(lane.address for lane in self._lanes)
        self._has_fallback = has_fallback
        self._is_watched = measured or has_fallback or sum(lane.options.connections for lane in self._lanes) > 1
        self._is_tested = measured or len(self._lanes) > 1
        """Otherwise nothing would use the result."""
        self._frames_purpose: Purpose | None = "consume" if measured else None
        """Which way frames go, and so which way the lanes are tested. A subscriber has no right to test them."""
        self._chance = random.Random(now_s())  # Which a simulation can repeat.
        self._watchers: list[asyncio.Task[None]] = []
        self._check_due_s = 0.0
        self._tenant = DEFAULT_TENANT
        """The last that was used, since a token may have no other."""
        self._shared: dict[str, AbstractChannel] = {}
        self._spare: defaultdict[str, list[AbstractChannel]] = defaultdict(list)
        self._sharing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def channel(self, tenant: str, purpose: Purpose, load: LeaseLoad | None = None) -> AbstractChannel:
        """A new channel, on the lane and the connection that best suit the load. Call it inside `call`."""
        self._tenant = tenant
        if load and load.queue.carries == "frames":
            self._frames_purpose = purpose
        if self._is_watched and not self._watchers:
            steps: list[Callable[[], Awaitable[None]]] = [self._rebalance, self._test]
            steps += [partial(self._watch, number) for number in range(len(self._lanes))]
            self._watchers = [asyncio.create_task(_repeat(step)) for step in steps]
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

    @contextlib.asynccontextmanager
    async def temporary_channel(self, tenant: str) -> AsyncIterator[AbstractChannel]:
        """For a block of calls that publish nothing, and share a deadline."""
        async with self.call():
            channel = await self.channel(tenant, "consume")
        try:
            async with self.call():
                yield channel
        finally:
            await self.close_channel(channel)

    @contextlib.asynccontextmanager
    async def query_channel(self, tenant: str) -> AsyncIterator[AbstractChannel]:
        """Like `temporary_channel`, for frequent calls that change nothing: opening a channel costs more than they do.

        With several lanes none is kept, since it might be on one that has failed.
        """
        spare = self._spare[tenant]
        spare[:] = [each for each in spare if not each.is_closed]
        async with self.call():
            channel = spare.pop() if spare else await self.channel(tenant, "consume")
        is_kept = False
        try:
            async with self.call():
                yield channel
            is_kept = len(self._lanes) == 1 and len(spare) < _SPARE_CHANNELS
        finally:
            if is_kept:
                spare.append(channel)
            else:
                await self.close_channel(channel)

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
        if self._has_fallback or len(self._lanes) > 1 or lane.is_suspect or now_s() >= self._check_due_s:
            self._check_due_s = now_s() + _SOLE_LANE_CHECK_S - _WATCH_S / 2
            await lane.check(self._tenant)
        busiest = self.loads.busiest(number)
        await lane.measure_delay(*busiest or (self._tenant, "consume", 0), is_used=busiest is not None)

    async def _test(self) -> None:
        """One lane at a time, and off the tick that every box shares, since tests that meet would slow each other."""
        for lane in self._lanes:
            if self._is_tested and self._frames_purpose and lane.is_test_due:
                await asyncio.sleep(self._chance.uniform(0, _WATCH_S / 2))
                await lane.test_speed(self._tenant, self._frames_purpose)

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
