"""How a worker uses its lanes, as the switch counts it."""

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


async def test_a_full_lane_shows_its_capacity(cluster, loading):
    async def learned():
        [lane] = (await worker_status(cluster, NARROW)).lanes
        return lane.capacity_from == "learned" and 0.75 < lane.capacity_bytes_per_s * 8 / (MBPS * 1e6) < 1.1

    async with loading(NARROW, 0.65 * MBPS, 0.65 * MBPS):
        await eventually(learned)
