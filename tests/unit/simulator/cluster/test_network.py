import asyncio
import contextvars

import pytest

from dualplane.runtime.service.timing import now_s
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.network import Flow, NetworkLink

MBPS = 8 * 1514 / 1448
"""Carries a megabyte a second."""
MB = 1_000_000


def on_virtual_time(test):
    return lambda: VirtualLoop().finish(test())


def flow_into(*links):
    return Flow([link.inward for link in links], lambda: 0.0, contextvars.Context())


def arrival(flow, size_bytes):
    arrived = asyncio.get_running_loop().create_future()
    flow.send(size_bytes, lambda: arrived.set_result(round(now_s(), 3)))
    return arrived


@on_virtual_time
async def test_what_fits_the_buffer_passes_in_the_order_in_which_it_came():
    link = NetworkLink(MBPS)
    assert await asyncio.gather(*(arrival(flow_into(link), size) for size in (200_000, 100, 50_000))) == [
        0.2,
        0.2,
        0.25,
    ]


@on_virtual_time
async def test_connections_share_a_full_link_equally_however_much_each_has_sent():
    link = NetworkLink(MBPS, buffer_bytes=1000)
    greedy, modest = flow_into(link), flow_into(link)
    *_, last = [arrival(greedy, MB) for _ in range(3)]
    assert await asyncio.gather(arrival(modest, MB), last) == pytest.approx([2, 4], abs=0.002)


@on_virtual_time
async def test_on_a_full_link_a_ping_waits_for_the_buffer_and_for_its_own_connection():
    link = NetworkLink(MBPS, buffer_bytes=100 * 1514)
    arrival(busy := flow_into(link), 2 * MB)
    assert await asyncio.gather(arrival(flow_into(link), 10), arrival(busy, 10)) == [0.109, 2.0]


@on_virtual_time
async def test_the_slowest_link_of_a_path_decides_and_bytes_count_as_they_pass():
    arrived = arrival(flow := flow_into(NetworkLink(4 * MBPS), NetworkLink(MBPS), NetworkLink()), MB)
    await asyncio.sleep(0.3)
    assert (round(flow.carried_bytes), await arrived) == (300_000, 1.0)


@on_virtual_time
async def test_a_change_of_speed_and_a_cut_act_on_what_is_under_way():
    link = NetworkLink(MBPS)
    arrived = arrival(flow_into(link), MB)
    for change in (link.cut, link.mend, lambda: link.shape(MBPS / 2)):
        await asyncio.sleep(0.25)
        change()
    assert (await arrived, link.stated_mbps) == (1.75, MBPS)


@on_virtual_time
async def test_a_connection_that_ends_leaves_the_link_to_the_others():
    link = NetworkLink(MBPS, buffer_bytes=1000)
    lost, kept = arrival(ending := flow_into(link), MB), arrival(flow_into(link), MB)
    await asyncio.sleep(1)
    ending.end()
    assert (await kept, lost.done()) == (pytest.approx(1.5, abs=0.002), False)
