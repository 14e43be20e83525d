"""Calls to HTTP servers that are not ours, and so close idle connections when they like."""

import asyncio
import contextlib
import ssl

import pytest

from dualplane.cli.local.ports import free_port
from dualplane.outputs.sink import OutputMessage
from dualplane.outputs.webhook import WebhookSink
from dualplane.runtime.data.rabbit.management import ManagementApi
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.site.outputs import OutputSpec

PAUSE_S = 1.1


@pytest.fixture
async def server():
    """Answers once on each connection, and closes it just as the next request arrives. For `last` it says so."""
    answered = []

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            answered.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
            connection = "close" if answered[-1].endswith("last") else "keep-alive"
            writer.write(f"HTTP/1.1 200 OK\r\nconnection: {connection}\r\ncontent-length: 0\r\n\r\n".encode())
            await reader.read(1)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listening:
        yield f"http://127.0.0.1:{listening.sockets[0].getsockname()[1]}", answered


async def test_a_call_to_rabbitmq_after_a_pause_does_not_cross_the_closing_of_its_connection(server):
    url, answered = server
    api = ManagementApi(url, ("admin", "secret"), None)
    await api.call("PUT", "first")
    await asyncio.sleep(PAUSE_S)
    await api.call("PUT", "second")
    await api.close()
    assert answered == ["/api/first", "/api/second"]


async def test_nor_does_a_webhook(server):
    url, answered = server
    sink = WebhookSink(OutputSpec(url=f"{url}/alarm"), ssl.create_default_context())
    running = asyncio.create_task(sink.run())
    await sink.send(OutputMessage("1", "door", "enter", b""))
    await asyncio.sleep(PAUSE_S)
    await sink.send(OutputMessage("2", "door", "leave", b""))
    running.cancel()
    await asyncio.wait([running])
    assert answered == ["/alarm", "/alarm"]


async def test_calls_that_fail_together_at_one_node_of_rabbitmq_all_reach_the_other(server):
    url, answered = server
    api = ManagementApi(f"http://127.0.0.1:{free_port()},{url}", ("admin", "secret"), None)
    await asyncio.gather(api.call("PUT", "last"), api.call("PUT", "last"))
    await api.close()
    assert answered == ["/api/last", "/api/last"]


async def test_a_call_that_reaches_no_node_says_how_it_failed():
    api = ManagementApi(f"http://127.0.0.1:{free_port()}", ("admin", "secret"), None)
    with pytest.raises(Unavailable, match=r"cannot reach .* \(ConnectError\); check that it runs"):
        await api.call("GET", "nodes")
    await api.close()
