"""How often the gateway asks the brokers, and how long it believes them."""

import asyncio
from types import SimpleNamespace

import pytest

from dualplane.gateway.health import probes
from dualplane.policy.cluster.records import Records
from dualplane.runtime.data.plane import BrokerNode, QueueContents
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import SubscriptionRecord


class Topology:
    def __init__(self):
        self.is_down, self.waiting = False, 0

    async def nodes(self):
        if self.is_down:
            raise Unavailable("RabbitMQ is down")
        return [BrokerNode(None)]

    async def contents(self, queue):
        return [QueueContents(self.waiting, None, 100)]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=1000.0)
    monkeypatch.setattr(probes, "now_s", lambda: clock.now_s)
    return clock


async def test_the_nodes_of_a_broker_that_is_down_are_forgotten_after_a_while(clock):
    probe = probes.RabbitProbe(topology := Topology(), ["rabbitmq"])
    await probe.poll_nodes()
    topology.is_down, known = True, []
    for _ in range(2):
        clock.now_s += 10
        await probe.poll_nodes()
        known.append(len(probe.nodes()))
    assert known == [1, 0]


async def test_many_backlogs_are_read_less_often_unless_a_request_wants_them(clock):
    records = Records()
    for number in range(100):
        records.assume(SubscriptionRecord(name=f"t/{number}", pattern="t/*"))
    probe = probes.BacklogProbe(records, topology := Topology())

    async def backlog_after(pause_s):
        clock.now_s += pause_s
        topology.waiting += 1
        await probe.poll()
        return probe.latest()["t/0"][0].waiting

    assert [await backlog_after(pause_s) for pause_s in (0, 1, 5)] == [1, 1, 3]
    clock.now_s += 1
    request = asyncio.create_task(probe.refresh())
    await probe.requested.wait()
    assert await backlog_after(0.1) == 4
    await request
