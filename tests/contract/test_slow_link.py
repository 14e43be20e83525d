"""Only on a real broker: what its client does when replies wait behind frames."""

import asyncio
import contextlib

import pytest
from yarl import URL

from dualplane.runtime.data.rabbit.plane import RabbitDataPlane
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.schemas.wire.queues import frame_queue

pytestmark = [pytest.mark.brokers, pytest.mark.parametrize("kind", ["real"])]

HEARTBEAT_S = 2


@contextlib.asynccontextmanager
async def link_to(url, replies_flow):
    async def pump(reader, writer, flows):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                await flows.wait()
                writer.write(data)

    async def carry(reader, writer):
        always = asyncio.Event()
        always.set()
        from_broker, to_broker = await asyncio.open_connection(url.host, url.port)
        await asyncio.gather(pump(reader, to_broker, always), pump(from_broker, writer, replies_flow))

    async with await asyncio.start_server(carry, "127.0.0.1", 0) as server:
        yield str(url.with_port(server.sockets[0].getsockname()[1]))


async def test_a_close_that_is_answered_late_costs_no_other_lease(data, brokers):
    queues, replies_flow = [frame_queue(f"{data.tenant}/{name}", "live") for name in "ab"], asyncio.Event()
    for queue in queues:
        await data.topology.declare(queue)
    replies_flow.set()
    async with link_to(URL(brokers.amqp_url), replies_flow) as url:
        plane = RabbitDataPlane(ConnectionPool(url, heartbeat_s=HEARTBEAT_S))
        leaving, staying = [await plane.consume(queue, lambda _: None) for queue in queues]
        replies_flow.clear()
        asyncio.get_running_loop().call_later(HEARTBEAT_S + 1.5, replies_flow.set)
        await leaving.close()
        await replies_flow.wait()
        await plane.consume(queues[0], lambda _: None)
        assert not staying.lost.is_set()
        await plane.close()
