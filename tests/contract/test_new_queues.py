"""Left to itself, a quorum queue whose broker dies just after its declaration is empty and never elects a leader."""

import asyncio
import contextlib

import pytest

from dualplane.cli.local.brokers import Brokers
from dualplane.runtime.data.rabbit.plane import RabbitDataPlane
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.data.rabbit.topology import RabbitTopology
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.queues import frame_queue
from tests.support.brokers.queues import read_all
from tests.support.waiting import eventually

pytestmark = pytest.mark.brokers


def connect(brokers):
    return RabbitDataPlane(ConnectionPool(brokers.amqp_url, heartbeat_s=30))


async def producing_soon(plane, queue):
    async def attempt():
        with contextlib.suppress(Unavailable):
            return await plane.produce(queue)

    return await eventually(attempt)


@pytest.mark.slow
async def test_lossless_queues_that_were_made_just_before_a_kill_keep_their_frames_and_take_more(tmp_path):
    used, unused = (frame_queue(f"shop/{name}", "lossless") for name in ("used", "unused"))
    with Brokers(tmp_path, disposable=True) as brokers:
        topology, plane = RabbitTopology(brokers.amqp_url, brokers.amqp_admin_url), connect(brokers)
        await topology.add_tenant("shop")
        await topology.declare(used)
        sender = await plane.produce(used)
        await asyncio.gather(sender.send(b"before"), topology.declare(unused))
        brokers.rabbitmq.kill()
        await plane.close()
        await topology.close()
        await asyncio.to_thread(brokers.rabbitmq.start)

        # RabbitMQ 3.10 can forget its very last declaration, an empty auxiliary queue. We repair it as a gateway does.
        topology = RabbitTopology(brokers.amqp_url, brokers.amqp_admin_url)
        for queue in await topology.missing_queues("shop", [used, unused]):
            await topology.declare(queue)
        await topology.close()

        plane = connect(brokers)
        for queue, expected in ((used, [b"before", b"after"]), (unused, [b"after"])):
            await (await producing_soon(plane, queue)).send(b"after")
            assert await read_all(plane, queue, len(expected)) == expected
        await plane.close()
