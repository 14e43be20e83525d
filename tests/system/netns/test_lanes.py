"""How a worker uses its lanes, as the switch counts it."""

import os

import pytest

from tests.support.testbed.two_workers import MBPS, NARROW, WIDE, shares, worker_status
from tests.support.waiting import eventually

pytestmark = pytest.mark.netns


async def test_streams_are_spread_by_bytes_and_return_to_a_mended_lane(testbed, loading):
    host = testbed.hosts[WIDE]

    async def even():
        return max(await shares(host)) < 0.6  # Two streams on each lane would make it 0.67.

    async def all_on_the_first():
        return (await shares(host))[0] > 0.99

    async with loading(WIDE, 1.5, 1.5, 1.5, 4.5):
        await eventually(even)
        host.data[1].cut()
        await eventually(all_on_the_first)
        host.data[1].mend()
        await eventually(even)


async def test_a_lane_knows_its_capacity_before_it_carries_frames(cluster):
    async def learned():
        [lane] = (await worker_status(cluster, NARROW)).lanes
        return lane.capacity_from == "learned" and 0.75 < lane.capacity_bytes_per_s * 8 / (MBPS * 1e6) < 1.1

    await eventually(learned)


@pytest.mark.skipif(not os.environ.get("DUALPLANE_SLOW_TESTS"), reason="takes a minute; set DUALPLANE_SLOW_TESTS=1")
async def test_streams_leave_a_lane_that_degrades_and_it_is_reported_until_it_recovers(testbed, cluster, loading):
    host = testbed.hosts[WIDE]

    async def is_reported():
        return any(each.cause == "slow_link" and WIDE in each.subject for each in (await cluster.status()).problems)

    async def is_believed():
        return not await is_reported()

    async def mostly_on_the_first():
        return (await shares(host, 1_000_000))[0] > 0.7

    async with loading(WIDE, 2, 2, 2, 2):
        host.data[1].shape(MBPS / 3)
        try:
            await eventually(is_reported)
            await eventually(mostly_on_the_first)
        finally:
            host.data[1].shape(MBPS)
        await eventually(is_believed)
