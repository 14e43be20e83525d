"""A lane is one network path to a broker. This has its connections, whether it works, and how much it carries."""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import Callable, Sequence

from aiormq.abc import AbstractChannel, DeliveredMessage
from yarl import URL

from dualplane.policy.placement.lane_learning import (
    TEST_SIZES_BYTES,
    ByteCounts,
    CapacityLearner,
    SpeedTest,
    read_speed_test,
)
from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT, LaneCapacity, nic_capacity
from dualplane.runtime.data.rabbit.connection import Connection, ConnectOptions, Purpose
from dualplane.runtime.data.rabbit.errors import broker_call
from dualplane.runtime.data.rabbit.layout import properties
from dualplane.runtime.net.addresses import host_and_port, options_of
from dualplane.runtime.service.timing import cancel_all, now_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.heartbeat import CapacitySource, LaneReport, Nic
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.limits import KIB, MIB

log = logging.getLogger(__name__)

_BURST_MESSAGE_BYTES = 256 * KIB
_BURST_MAX_BYTES = 32 * MIB
_BURST_S = 0.7
_BURST_UNCONFIRMED = 2

_NIC_READ_S = 30.0
_PING_NOTED_S = 1.0
_TEST_POLL_S = 0.002

Connect = Callable[[URL, str, str | None, ConnectOptions, Callable[[], None]], Connection]
"""Makes a lane's connections. The simulator has its own, so that the rest of a lane is the real one there too."""


class Lane:
    """The connections to one broker address, with its health and its measured capacity."""

    def __init__(
        self, url: URL, connect_options: ConnectOptions, *, has_fallback: bool, connect: Connect = Connection
    ) -> None:
        self.options = options_of(url)
        host, port = host_and_port(url)
        self.address = f"{url.scheme}://{f'[{host}]' if ':' in host else host}:{port}"
        self.outage: Unavailable | None = None
        self.is_suspect = False
        """A connection has ended, and nothing has answered since."""
        self._url = url
        self._connect = connect
        self._connect_options = connect_options
        self._has_fallback = has_fallback
        """There is another lane or broker. Callers then see no error when this one fails, so it logs that."""
        self._connections: dict[tuple[str, Purpose, int], Connection] = {}
        self._nic: Nic | None = None
        self._nic_read_s = -math.inf
        self._learner = CapacityLearner(self.options.mbps and self.options.mbps * BYTES_PER_MEGABIT)
        self._round_trip_s: float | None = None
        self._idle_round_trip_s = math.inf
        self._counted: dict[Purpose, tuple[int, float]] = {}

    async def channel(self, tenant: str, purpose: Purpose, number: int) -> AbstractChannel:
        try:
            async with broker_call(self.address):
                channel = await self._connection(tenant, purpose, number).channel(confirms=purpose == "publish")
        except DualplaneError as error:
            self._record(error)
            raise
        self._record(None)
        return channel

    async def check(self, tenant: str) -> DualplaneError | None:
        """Pings over a connection that consumes, because a broker alarm stalls the others. Returns any failure."""
        connection = self._connection(tenant, "consume", 0)
        try:
            self._round_trip_s = await self._ping(connection)
        except DualplaneError as error:
            self._record(error)
            return error
        self._record(None)
        self._idle_round_trip_s = min(self._idle_round_trip_s, self._round_trip_s)
        if now_s() - self._nic_read_s > _NIC_READ_S:  # Routes change, and a bond's speed follows its members.
            self._nic, self._nic_read_s = connection.nic(), now_s()
            if not self.options.mbps:
                self._learner.stated = nic_capacity(self._nic, self.options.connections) if self._nic else None
        return None

    async def measure_delay(self, tenant: str, purpose: Purpose, number: int, *, is_used: bool) -> None:
        """Pings over a busy connection and an idle one. A slow processor at either end delays both alike."""
        if not is_used or not self._is_measurable:
            self._learner.note(delay_s=0.0, meanwhile_bytes_per_s=0.0, carried_bytes_per_s=0.0, now_s=now_s())
            return
        before, started_s = self._bytes_carried(purpose), now_s()
        # Not the leases' rates, which lag, and which a stream brings along from its last lane.
        earlier, earlier_s = self._counted.get(purpose, (0, -math.inf))
        carried_bytes_per_s = max(before - earlier, 0) / max(started_s - earlier_s, _PING_NOTED_S)
        self._counted[purpose] = before, started_s

        async def answered(connection: Connection) -> tuple[float, int]:
            await self._ping(connection)
            return now_s() - started_s, self._bytes_carried(purpose) - before

        quiet = self._connection(tenant, "publish" if purpose == "consume" else "consume", 0)
        idle, busy = pings = [
            asyncio.create_task(answered(each)) for each in (quiet, self._connection(tenant, purpose, number))
        ]
        try:
            with contextlib.suppress(DualplaneError):
                while not all(ping.done() for ping in pings):  # A long wait is reported while it lasts.
                    await asyncio.wait(pings, timeout=_PING_NOTED_S)
                    so_far = now_s() - started_s, self._bytes_carried(purpose) - before
                    (idle_s, _), (busy_s, meanwhile) = (
                        each.result() if each.done() else so_far for each in (idle, busy)
                    )
                    self._learner.note(
                        delay_s=max(busy_s - idle_s, 0.0),
                        waited_s=busy_s - self._idle_round_trip_s,
                        meanwhile_bytes_per_s=meanwhile / max(busy_s, 1e-6),
                        carried_bytes_per_s=carried_bytes_per_s,
                        now_s=now_s(),
                    )
        finally:
            await cancel_all(pings)

    @property
    def is_test_due(self) -> bool:
        return self._is_measurable and self._learner.is_test_due(now_s())

    async def test_speed(self, tenant: str, purpose: Purpose) -> None:
        """Has the broker return ever larger messages, until one shows the link's speed in the purpose's direction."""
        # An idle lane keeps no connection for this.
        kept = self._connections.get((tenant, "publish", 0))
        connection = kept or self._connect(self._url, tenant, self.options.via, self._connect_options, lambda: None)
        test: SpeedTest | None = None
        try:
            with contextlib.suppress(DualplaneError):
                async with broker_call(self.address):
                    # The first ping may have met a busy start. This one also keeps connecting out of the timing.
                    self._idle_round_trip_s = min(self._idle_round_trip_s, await connection.round_trip_s())
                    echo_s_per_byte = 0.0
                    for size_bytes in TEST_SIZES_BYTES:
                        if test and not test.allows(size_bytes, echo_s_per_byte):
                            break
                        started_s = now_s()
                        test = await self._time_echo(connection, purpose, size_bytes, is_kept=kept is not None)
                        # Opening the channel, the way there and back, and TCP's slow start.
                        echo_s_per_byte = (now_s() - started_s - 3 * self._idle_round_trip_s) / size_bytes
        finally:
            if not kept:
                await connection.close()
        self._learner.note_test(test, now_s())

    @property
    def capacity(self) -> tuple[float | None, CapacitySource | None]:
        if learned := self._learner.bytes_per_s:
            return learned, "learned"
        stated = self._learner.stated
        return stated, "set" if self.options.mbps else "nic" if stated else None

    def balancing_capacity(self) -> LaneCapacity:
        return self._learner.for_balancing(self.options.connections, now_s())

    def report(self, received_bytes_per_s: float, sent_bytes_per_s: float) -> LaneReport:
        capacity, source = self.capacity
        is_stated = self.options.mbps or (self._nic and not self._nic.is_virtual)
        return LaneReport(
            broker=self.options.broker,
            address=self.address,
            interface=self._nic.name if self._nic else None,
            connections=self.options.connections,
            up=self.outage is None,
            reason=str(self.outage) if self.outage else None,
            capacity_bytes_per_s=capacity,
            capacity_from=source,
            stated_bytes_per_s=self._learner.stated if is_stated else None,
            received_bytes_per_s=round(received_bytes_per_s),
            sent_bytes_per_s=round(sent_bytes_per_s),
            round_trip_s=self._round_trip_s,
            delay_s=self._learner.delay_s,
        )

    async def examine(self, tenant: str, carried: tuple[float, float], *, throughput: bool) -> LaneCheck:
        self._nic_read_s = -math.inf
        failure = await self.check(tenant)
        check = LaneCheck(**dict(self.report(*carried)), nic=self._nic, test_failure=str(failure) if failure else None)
        if failure or not throughput:
            return check
        connections = [
            self._connect(self._url, tenant, self.options.via, self._connect_options, lambda: None)
            for _ in range(check.connections)
        ]
        try:
            async with broker_call(self.address):
                sent, received = await _time_burst(
                    [await connection.channel(confirms=True) for connection in connections]
                )
        except DualplaneError as error:
            return check.model_copy(update={"test_failure": str(error)})
        finally:
            await asyncio.gather(*(connection.close() for connection in connections))
        return check.model_copy(update={"tested_send_bytes_per_s": sent, "tested_receive_bytes_per_s": received})

    async def close(self) -> None:
        connections, self._connections = self._connections, {}
        await asyncio.gather(*(connection.close() for connection in connections.values()))

    @property
    def _is_measurable(self) -> bool:
        return not self.is_suspect and self._nic is not None and not self._nic.is_loopback

    async def _time_echo(
        self, connection: Connection, purpose: Purpose, size_bytes: int, *, is_kept: bool
    ) -> SpeedTest:
        """By the kernel's counts, which go on while this process or the broker is busy."""
        first_own, first_all = connection.bytes_carried(purpose), self._bytes_carried(purpose)

        def count() -> ByteCounts:
            own = connection.bytes_carried(purpose) - first_own
            is_among = is_kept and purpose == "publish"
            return ByteCounts(now_s(), own, self._bytes_carried(purpose) - first_all + (0 if is_among else own))

        counts = [count()]
        echo = asyncio.create_task(connection.echo(size_bytes))
        try:
            while not echo.done():
                await asyncio.wait([echo], timeout=_TEST_POLL_S)
                counts.append(count())
            await echo
        finally:
            await cancel_all([echo])
        return read_speed_test(counts, size_bytes, self._idle_round_trip_s)

    def _connection(self, tenant: str, purpose: Purpose, number: int) -> Connection:
        if (tenant, purpose, number) not in self._connections:
            self._connections[tenant, purpose, number] = self._connect(
                self._url, tenant, self.options.via, self._connect_options, self._mark_suspect
            )
        return self._connections[tenant, purpose, number]

    async def _ping(self, connection: Connection) -> float:
        async with broker_call(self.address):
            return await connection.round_trip_s()

    def _mark_suspect(self) -> None:
        self.is_suspect = True

    def _record(self, error: DualplaneError | None) -> None:
        """Any answer, even a refusal, shows that the lane works."""
        outage = error if isinstance(error, Unavailable) else None
        if self._has_fallback and bool(outage) != bool(self.outage):
            log.warning("the lane to %s is %s", self.address, f"down: {outage}" if outage else "up again")
        self.outage, self.is_suspect = outage, outage is not None

    def _bytes_carried(self, purpose: Purpose) -> int:
        return sum(
            connection.bytes_carried(purpose) for (_, its, _), connection in self._connections.items() if its == purpose
        )


async def _time_burst(channels: Sequence[AbstractChannel]) -> tuple[float, float]:
    """Sends a short burst to the broker and back, and returns the bytes a second in each direction.

    Each channel is on a connection of its own, which the caller then closes. The queues end with those.
    """
    queues = {channel: (await channel.queue_declare(exclusive=True)).queue or "" for channel in channels}
    body, sent = os.urandom(_BURST_MESSAGE_BYTES), 0

    async def send(channel: AbstractChannel) -> None:
        nonlocal sent
        while now_s() < started_s + _BURST_S and sent * _BURST_MESSAGE_BYTES < _BURST_MAX_BYTES:
            sent += 1
            await channel.basic_publish(body, routing_key=queues[channel], properties=properties(persistent=False))

    started_s = now_s()
    await asyncio.gather(*(send(channel) for channel in channels for _ in range(_BURST_UNCONFIRMED)))
    sent_s = now_s()
    arrivals = asyncio.Semaphore(0)

    async def receive(_: DeliveredMessage) -> None:
        arrivals.release()

    await asyncio.gather(*(channel.basic_consume(queue, receive, no_ack=True) for channel, queue in queues.items()))
    for _ in range(sent):
        await arrivals.acquire()
    return sent * _BURST_MESSAGE_BYTES / (sent_s - started_s), sent * _BURST_MESSAGE_BYTES / (now_s() - sent_s)
