"""The real pool and lanes on simulated links."""

import asyncio

import pytest

from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT
from dualplane.runtime.data.plane import Locked
from dualplane.runtime.memory.data import MemoryBroker
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.queues import frame_queue
from dualplane.simulator.cluster.connection import Endpoint, SimulatedBroker
from dualplane.simulator.cluster.data_plane import simulated_planes
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.network import NetworkLink

QUEUE = frame_queue("default/camera", "live")


def with_a_broker(test):
    async def run():
        broker = SimulatedBroker(MemoryBroker())
        await broker.queues.add_tenant("default")
        await broker.queues.declare(QUEUE)
        await test(broker)

    return lambda: VirtualLoop().finish(run())


def worker_on(broker, *links):
    return simulated_planes(Endpoint(lambda: 0.0003), links, {"only": broker}, measured=True)["only"]


@with_a_broker
async def test_a_lane_that_overstates_its_speed_reports_what_it_carries(broker):
    plane = worker_on(broker, NetworkLink(20, stated_mbps=1000), NetworkLink(50))
    await plane.ping()
    await asyncio.sleep(10)
    found = [(lane.capacity_from, lane.capacity_bytes_per_s / BYTES_PER_MEGABIT) for lane in plane.lanes()]
    assert found == [("learned", pytest.approx(19, rel=0.1)), ("nic", 50)]


@with_a_broker
async def test_both_ends_notice_a_cut_lane_in_their_own_time_and_the_lease_takes_the_other(broker):
    plane = worker_on(broker, first := NetworkLink(50), NetworkLink(50))
    consumer = await plane.consume(QUEUE, print)
    first.cut()
    await consumer.lost.wait()
    assert now_s() == pytest.approx(3, abs=0.1)
    with pytest.raises(Locked):
        await plane.consume(QUEUE, print)
    await asyncio.sleep(7)
    await plane.consume(QUEUE, print)
    assert [lane.up for lane in plane.lanes()] == [False, True]
    first.mend()
    await asyncio.sleep(7)
    assert [lane.up for lane in plane.lanes()] == [True, True]


@with_a_broker
async def test_a_broker_that_has_stopped_refuses_at_once_and_serves_when_it_is_back(broker):
    sender = await (plane := worker_on(broker, NetworkLink())).produce(QUEUE)
    broker.stop()
    for call in (sender.send(b"frame"), plane.ping()):
        with pytest.raises(Unavailable):
            await call
    assert now_s() < 0.1
    broker.start()
    await (await plane.produce(QUEUE)).send(b"frame")


@with_a_broker
async def test_a_call_behind_more_than_the_link_carries_in_time_ends_at_its_deadline(broker):
    sender = await worker_on(broker, NetworkLink(1)).produce(QUEUE)
    with pytest.raises(Unavailable, match="in time"):
        await sender.send(bytes(4_000_000))
    assert now_s() == pytest.approx(15, abs=0.1)


@with_a_broker
async def test_a_speed_test_does_not_hold_up_results_on_a_link_that_is_slow_upwards(broker):
    (link := NetworkLink(100)).outward.set_rate(2 * BYTES_PER_MEGABIT)
    plane, waits_s = worker_on(broker, link), []
    while (sent_s := now_s()) < 10:
        await plane.publish("default", [], b"result", persistent=False)
        waits_s.append(now_s() - sent_s)
        await asyncio.sleep(0.05)
    assert max(waits_s) < 0.6


@with_a_broker
async def test_a_producer_tests_its_lanes_only_if_it_has_a_choice(broker):
    for lanes, found in ((1, {"nic"}), (2, {"learned"})):
        links = [NetworkLink(20, stated_mbps=1000, connections=4) for _ in range(lanes)]
        plane = simulated_planes(Endpoint(lambda: 0.0003), links, {"only": broker})["only"]
        await plane.produce(QUEUE, exclusive=False)
        await asyncio.sleep(10)
        assert {lane.capacity_from for lane in plane.lanes()} == found
