"""The default `max_queued` on a RabbitMQ with little memory."""

import pytest

from dualplane.cli.local.brokers import Brokers
from dualplane.gateway.queues.caps import QueueCaps
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.rabbit.plane import RabbitDataPlane
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.data.rabbit.topology import RabbitTopology
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.cluster import StreamRecord, TenantRecord
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.queues import frame_queue
from tests.support.brokers.queues import read_all
from tests.support.waiting import eventually

LIMIT_BYTES = 288 * MIB


@pytest.mark.brokers
@pytest.mark.slow
async def test_a_tenant_that_sends_more_than_the_brokers_memory_raises_no_alarm_and_its_neighbour_goes_on(tmp_path):
    brokers = Brokers(tmp_path, disposable=True)
    brokers.reserve()
    with (tmp_path / "rabbitmq" / "rabbitmq.conf").open("a") as configuration:
        configuration.write(f"vm_memory_high_watermark.absolute = {LIMIT_BYTES}\n")
    await (control := MemoryControlPlane(MemoryNats())).connect()
    store, flooded = Store(control), [f"bad/{number}" for number in range(10)]
    with brokers:
        topology, plane = (
            RabbitTopology(brokers.amqp_url, brokers.amqp_admin_url),
            RabbitDataPlane(ConnectionPool(brokers.amqp_url, heartbeat_s=10)),
        )
        for tenant in ("bad", "good"):
            await store.put(TenantRecord(name=tenant))
            await topology.add_tenant(tenant)
        for stream in (*flooded, "good/cam"):
            await store.put(StreamRecord(name=stream, spec=StreamSpec(model="m")))
            await topology.declare(frame_queue(stream, "live"))

        async def reporting_nodes():
            return [node for node in await topology.nodes() if node.capacity]

        nodes = await eventually(reporting_nodes)
        await (caps := QueueCaps(store, Membership("gateway", "g"), topology)).repair(nodes)
        budgets = caps.limits.budgets
        assert sum(each.memory_bytes for each in budgets.values()) == pytest.approx(LIMIT_BYTES / 16, abs=10)

        neighbour, frame = await plane.produce(frame_queue("good/cam", "live")), bytes(MIB // 4)
        for stream in flooded:
            sender = await plane.produce(queue := frame_queue(stream, "live"))
            for _ in range(120):
                await sender.send(frame)
            await neighbour.send(stream.encode())
            assert (await plane.backlog(queue)).waiting * len(frame) * len(flooded) <= budgets["bad"].memory_bytes
        assert await topology.alarms() == []
        assert await read_all(plane, frame_queue("good/cam", "live"), 10) == [stream.encode() for stream in flooded]
        await plane.close()
        await topology.close()
