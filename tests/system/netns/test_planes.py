"""What the switch sees on each link. Both brokers answer on every network, so either could be reached the wrong way."""

import pytest

from tests.support.testbed.two_workers import NARROW, WIDE, on_worker
from tests.support.waiting import eventually

pytestmark = pytest.mark.netns

FRAME_BYTES = 200_000


def count(ports):
    return [counters for port in ports for counters in (port.received(), port.sent())]


def since(before, ports):
    return [now - earlier for now, earlier in zip(count(ports), before, strict=True)]


async def test_no_frame_takes_a_management_link_and_no_command_a_data_link(testbed, flowing, mover):
    management = [host.management for host in testbed.hosts.values()]
    data = [port for host in testbed.hosts.values() for port in host.data]
    management_before, data_before = count(management), count(data)
    at_workers_before = [testbed.hosts[name].management.received() for name in (WIDE, NARROW)]

    async with flowing(FRAME_BYTES, fps=1) as traffic:
        await mover.move(on_worker(NARROW)[0], WIDE)

    assert all(each.amqp_bytes == 0 and each.nats_bytes > 0 for each in since(management_before, management))
    assert all(each.nats_bytes == 0 for each in since(data_before, data))
    assert sum(each.amqp_bytes for each in since(data_before, data)) > len(traffic.history.seen) * FRAME_BYTES
    for name, before in zip((WIDE, NARROW), at_workers_before, strict=True):
        assert (testbed.hosts[name].management.received() - before).bytes < FRAME_BYTES  # Nor by any other protocol.


async def test_on_one_plane_the_counters_do_see_commands_on_the_data_link(testbed):
    link = testbed.hosts[NARROW].data[0]
    before = link.sent()
    testbed.network.use_planes(1)
    await eventually(lambda: (link.sent() - before).nats_bytes)
