import asyncio
import contextlib
import json
import shutil
from typing import NamedTuple

import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.gateway.outputs import courier, sink
from dualplane.schemas.codec import encode
from dualplane.schemas.names import routing_key, tenant_of
from dualplane.schemas.results import Event, Result, ResultBatch
from tests.support.sites import apply


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    at_s: float


class Receiver:
    """Answers with each of `replies` in turn, and then with `usual`. A reply of None never comes."""

    def __init__(self):
        self.url = ""
        self.requests = []
        self.replies = []
        self.usual = "200 OK"

    @property
    def bodies(self):
        return [json.loads(request.body) for request in self.requests]

    @property
    def seqs(self):
        return [body["seq"] for body in self.bodies]

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
            body = await reader.readexactly(int(headers["content-length"]))
            self.requests.append(Request(first.split()[1], headers, body, asyncio.get_running_loop().time()))
            if reply := self.replies.pop(0) if self.replies else self.usual:
                writer.write(f"HTTP/1.1 {reply}\r\nConnection: close\r\n\r\n".encode())
                while reply.endswith("endless"):
                    writer.write(b"x" * 65536)
                    await writer.drain()
            else:
                await reader.read()


@pytest.fixture
async def receiver():
    receiver = Receiver()
    server = await asyncio.start_server(receiver.serve, "127.0.0.1", 0)
    receiver.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with contextlib.closing(server):
        yield receiver


class Site:
    def __init__(self, local, folder):
        self.local = local
        self.folder = folder

    async def apply(self, text, **options):
        return await apply(
            self.local, self.folder, f"version: 1\ntenants: {{shop: {{}}, yard: {{}}}}\n{text}", **options
        )

    async def emit(self, seq, *types, stream="shop/door"):
        """As a worker would."""
        events = [Event(type=each, zone="dock", label="person", track_id=7) for each in types]
        result = Result(stream=stream, run="r1", seq=seq, status="ok", captured_at=100.5, events=events)
        keys = [routing_key(stream), *([f"events.{routing_key(stream)}"] if events else [])]
        await self.local.data()["rabbitmq"].publish(
            tenant_of(stream), keys, encode(ResultBatch(outcomes=[result])), persistent=True
        )

    async def problems(self, token=None):
        async with contextlib.aclosing(self.local.client(token)) as cluster:
            problems = (await cluster.status()).problems
        return "\n".join(str(each) for each in problems if each.subject.startswith("output"))

    async def has_problem(self, words):
        return words in await self.problems()


@pytest.fixture
async def site(tmp_path, models, monkeypatch):
    monkeypatch.setattr(sink, "_FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(sink, "_LONGEST_PAUSE_S", 0.1)
    monkeypatch.setattr(courier, "_POLL_S", 0.05)
    async with MemoryCluster(tmp_path / "state").running() as local:
        yield Site(local, shutil.copytree(models, tmp_path / "site"))
