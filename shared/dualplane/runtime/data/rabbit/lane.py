"""One way to a broker: its connections, whether it works, and how much it can carry."""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import Sequence

from aiormq.abc import AbstractChannel, DeliveredMessage
from yarl import URL

from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT, CapacityLearner, LaneCapacity, nic_capacity
from dualplane.runtime.data.rabbit.connection import Connection, Dialling, Purpose
from dualplane.runtime.data.rabbit.errors import broker_call
from dualplane.runtime.data.rabbit.layout import properties
from dualplane.runtime.net.addresses import host_and_port, options_of
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.checkup import LaneCheck
from dualplane.schemas.control.hardware import Nic
from dualplane.schemas.control.heartbeat import CapacitySource, LaneReport
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.limits import KIB, MIB

log = logging.getLogger(__name__)

_MESSAGE_BYTES = 256 * KIB
_MOST_BYTES = 32 * MIB
_SENDING_S = 0.7
_UNCONFIRMED = 2


async def time_burst(channels: Sequence[AbstractChannel]) -> tuple[float, float]:
    """Bytes a second, sent and received. Each channel is on a connection of its own, which the caller then closes."""
    queues = {channel: (await channel.queue_declare(exclusive=True)).queue or "" for channel in channels}
    body, sent = os.urandom(_MESSAGE_BYTES), 0

    async def send(channel: AbstractChannel) -> None:
        nonlocal sent
        while now_s() < started_s + _SENDING_S and sent * _MESSAGE_BYTES < _MOST_BYTES:
            sent += 1
            await channel.basic_publish(body, routing_key=queues[channel], properties=properties(persistent=False))

    started_s = now_s()
    await asyncio.gather(*(send(channel) for channel in channels for _ in range(_UNCONFIRMED)))
    sent_s = now_s()
    arrivals = asyncio.Semaphore(0)

    async def receive(_: DeliveredMessage) -> None:
        arrivals.release()

    await asyncio.gather(*(channel.basic_consume(queue, receive, no_ack=True) for channel, queue in queues.items()))
    for _ in range(sent):
        await arrivals.acquire()
    return sent * _MESSAGE_BYTES / (sent_s - started_s), sent * _MESSAGE_BYTES / (now_s() - sent_s)


_NIC_READ_S = 30.0


class Lane:
    def __init__(self, url: URL, dialling: Dialling, *, has_stand_in: bool) -> None:
        self.options = options_of(url)
        host, port = host_and_port(url)
        self.address = f"{url.scheme}://{f'[{host}]' if ':' in host else host}:{port}"
        self.outage: Unavailable | None = None
        self.in_doubt = False
        """A connection has ended, and nothing has answered since."""
        self._url = url
        self._dialling = dialling
        self._has_stand_in = has_stand_in
        """Callers then see no error when it fails, so it must say so itself."""
        self._wires: dict[tuple[str, Purpose, int], Connection] = {}
        self._nic: Nic | None = None
        self._nic_read_s = -math.inf
        self._learner = CapacityLearner()
        self._round_trip_s: float | None = None
        self._delay_s = 0.0

    async def channel(self, tenant: str, purpose: Purpose, number: int) -> AbstractChannel:
        try:
            async with broker_call(self.address):
                channel = await self._wire(tenant, purpose, number).channel(confirms=purpose == "publish")
        except DualplaneError as error:
            self._note(error)
            raise
        self._note(None)
        return channel

    async def check(self, tenant: str) -> DualplaneError | None:
        """Over a connection that consumes, because a broker alarm stalls the others."""
        wire = self._wire(tenant, "consume", 0)
        try:
            self._round_trip_s = await self._ping(wire)
        except DualplaneError as error:
            self._note(error)
            return error
        self._note(None)
        if now_s() - self._nic_read_s > _NIC_READ_S:  # Routes change, and a bond's speed follows its members.
            self._nic, self._nic_read_s = wire.nic(), now_s()
        return None

    async def gauge(self, tenant: str, purpose: Purpose, number: int, carried_bytes_per_s: float) -> None:
        """Pings over a busy connection and an idle one. A slow processor at either end delays both alike."""
        self._delay_s = 0.0
        if not carried_bytes_per_s or self.in_doubt or self._nic is None or self._nic.is_loopback:
            return
        before, started_s = self._bytes_carried(purpose), now_s()
        idle = asyncio.create_task(self._ping(self._wire(tenant, "publish" if purpose == "consume" else "consume", 0)))
        try:
            with contextlib.suppress(DualplaneError):
                busy_s = await self._ping(self._wire(tenant, purpose, number))
                meanwhile = (self._bytes_carried(purpose) - before) / max(now_s() - started_s, 1e-6)
                self._delay_s = max(busy_s - await idle, 0.0)
                self._learner.note(
                    delay_s=self._delay_s,
                    meanwhile_bytes_per_s=meanwhile,
                    carried_bytes_per_s=carried_bytes_per_s,
                    now_s=now_s(),
                )
        finally:
            idle.cancel()
            await asyncio.gather(idle, return_exceptions=True)

    @property
    def capacity(self) -> tuple[float | None, CapacitySource | None]:
        if self.options.mbps:
            return self.options.mbps * BYTES_PER_MEGABIT, "set"
        stated = nic_capacity(self._nic, self.options.connections) if self._nic else None
        learned = self._learner.bytes_per_s
        if learned and learned < (stated or math.inf):
            return learned, "learned"
        return stated, "nic" if stated else None

    def room(self) -> LaneCapacity:
        return LaneCapacity(self.capacity[0], self.options.connections, self._learner.is_full(now_s()))

    def report(self, received_bytes_per_s: float, sent_bytes_per_s: float) -> LaneReport:
        capacity, source = self.capacity
        return LaneReport(
            broker=self.options.broker,
            address=self.address,
            interface=self._nic.name if self._nic else None,
            connections=self.options.connections,
            up=self.outage is None,
            reason=str(self.outage) if self.outage else None,
            capacity_bytes_per_s=capacity,
            capacity_from=source,
            received_bytes_per_s=round(received_bytes_per_s),
            sent_bytes_per_s=round(sent_bytes_per_s),
            round_trip_s=self._round_trip_s,
            delay_s=self._delay_s,
        )

    async def examine(self, tenant: str, carried: tuple[float, float], *, throughput: bool) -> LaneCheck:
        self._nic_read_s = -math.inf
        failure = await self.check(tenant)
        check = LaneCheck(**dict(self.report(*carried)), nic=self._nic, test_failure=str(failure) if failure else None)
        if failure or not throughput:
            return check
        wires = [
            Connection(self._url, tenant, self.options.via, self._dialling, lambda: None)
            for _ in range(check.connections)
        ]
        try:
            async with broker_call(self.address):
                sent, received = await time_burst([await wire.channel(confirms=True) for wire in wires])
        except DualplaneError as error:
            return check.model_copy(update={"test_failure": str(error)})
        finally:
            await asyncio.gather(*(wire.close() for wire in wires))
        return check.model_copy(update={"tested_send_bytes_per_s": sent, "tested_receive_bytes_per_s": received})

    async def close(self) -> None:
        wires, self._wires = self._wires, {}
        await asyncio.gather(*(wire.close() for wire in wires.values()))

    def _wire(self, tenant: str, purpose: Purpose, number: int) -> Connection:
        if (tenant, purpose, number) not in self._wires:
            self._wires[tenant, purpose, number] = Connection(
                self._url, tenant, self.options.via, self._dialling, self._doubt
            )
        return self._wires[tenant, purpose, number]

    async def _ping(self, wire: Connection) -> float:
        async with broker_call(self.address):
            return await wire.round_trip_s()

    def _doubt(self) -> None:
        self.in_doubt = True

    def _note(self, error: DualplaneError | None) -> None:
        """Any answer, even a refusal, shows that the way is open."""
        outage = error if isinstance(error, Unavailable) else None
        if self._has_stand_in and bool(outage) != bool(self.outage):
            log.warning("the lane to %s is %s", self.address, f"down: {outage}" if outage else "up again")
        self.outage, self.in_doubt = outage, outage is not None

    def _bytes_carried(self, purpose: Purpose) -> int:
        return sum(wire.bytes_carried(purpose) for (_, its, _), wire in self._wires.items() if its == purpose)
