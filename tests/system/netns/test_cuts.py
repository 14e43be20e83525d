"""Links that go silent. The checker judges every test as its traffic ends."""

import time

import pytest

from tests.support.testbed.two_workers import NARROW, WIDE, answered_by, on_worker, shares, worker_status
from tests.support.waiting import eventually

pytestmark = pytest.mark.netns


async def test_a_worker_keeps_its_streams_over_whichever_lane_is_left(testbed, cluster, flowing):
    async def lanes_up():
        return {lane.interface for lane in (await worker_status(cluster, WIDE)).lanes if lane.up}

    async def until_up(*ports):
        async def just_those():
            return await lanes_up() == {port.interface for port in ports}

        await eventually(just_those)

    first, second = testbed.hosts[WIDE].data
    # Small frames, or catching up after a cut can fill the link, and streams are moved for that reason.
    async with flowing(frame_bytes=2_000) as traffic:
        since_s = time.monotonic()
        for lost, left in ((first, second), (second, first)):
            lost.cut()
            await until_up(left)
            await traffic.progress()
            lost.mend()
            await until_up(first, second)
        assert answered_by(traffic, on_worker(WIDE), since_s) == {WIDE}


async def test_producers_and_a_subscriber_carry_on_over_their_other_lane(testbed, flowing):
    async with flowing(frame_bytes=20_000) as traffic:
        results = await shares(testbed.client, of_bytes=20_000)
        link = testbed.client.data[results.index(max(results))]  # The subscriber's.
        before = link.sent()
        await traffic.progress()
        assert (link.sent() - before).amqp_bytes > 20_000  # And a producer's.
        link.cut()
        await traffic.progress()


async def test_streams_leave_a_worker_that_loses_its_only_data_link(testbed, flowing):
    async with flowing() as traffic:
        testbed.hosts[NARROW].data[0].cut()
        since_s = time.monotonic()
        await traffic.progress()
        assert answered_by(traffic, on_worker(NARROW), since_s) == {WIDE}


async def test_a_worker_without_its_management_link_keeps_every_stream(testbed, cluster, flowing, mover):
    async def given_up():
        await mover.store.refresh()
        return all(mover.store.records.assignment(name).worker == WIDE for name in on_worker(NARROW))

    async def heard_again():
        return (await worker_status(cluster, NARROW)).state == "up"

    link = testbed.hosts[NARROW].management
    async with flowing() as traffic:
        since_s = time.monotonic()
        link.cut()
        await eventually(given_up)  # The other worker now tries the leases, and must not get them.
        for _ in range(10):
            await traffic.progress()
        assert (await worker_status(cluster, NARROW)).state == "silent"
        assert answered_by(traffic, on_worker(NARROW), since_s) == {NARROW}
        link.mend()
        await eventually(heard_again)
    assert [seen for seen in traffic.history.seen if seen.status == "dropped"] == []
