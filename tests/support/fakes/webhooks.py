"""A webhook's receiver on loopback."""

import asyncio
import contextlib
import json
from typing import NamedTuple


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


@contextlib.asynccontextmanager
async def receiving():
    receiver = Receiver()
    server = await asyncio.start_server(receiver.serve, "127.0.0.1", 0)
    receiver.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    with contextlib.closing(server):
        yield receiver
