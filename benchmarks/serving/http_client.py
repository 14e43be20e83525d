"""The least that an HTTP/1.1 client can do, since its CPU time is taken from the server that it measures."""

import asyncio
import re
from collections.abc import Sequence

from benchmarks.serving.arm import ArmFailed
from dualplane.cli.local.ports import LOOPBACK

_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_HEAD = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._received = b""
        self._reply: asyncio.Future[bytes] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def post(self, body: bytes) -> asyncio.Future[bytes]:
        self._received, self._reply = b"", asyncio.get_running_loop().create_future()
        self.transport.writelines((_HEAD % len(body), body))
        return self._reply

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, complete, body = self._received.partition(b"\r\n\r\n")
        if not complete or not self._reply or self._reply.done():
            return
        if not head.startswith(b"HTTP/1.1 200") or not (length := _LENGTH.search(head)):
            self._reply.set_exception(ArmFailed(f"a peer replied {self._received[:300]!r}"))
        elif len(body) == int(length[1]):
            self._reply.set_result(body)

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(ArmFailed("a peer closed a connection before it had replied"))


class HttpClient:
    """Keeps a connection alive for each request in flight. A lane always leads to the same port."""

    def __init__(self, ports: Sequence[int]) -> None:
        self._idle: list[tuple[int, list[_Connection]]] = [(port, []) for port in ports]
        self._opened: list[_Connection] = []

    async def post(self, lane: int, body: bytes) -> bytes:
        port, idle = self._idle[lane % len(self._idle)]
        connection = idle.pop() if idle else None
        if connection is None or connection.transport.is_closing():
            _, connection = await asyncio.get_running_loop().create_connection(_Connection, LOOPBACK, port)
            self._opened.append(connection)
        reply = await connection.post(body)
        idle.append(connection)
        return reply

    def close(self) -> None:
        for connection in self._opened:
            connection.transport.close()
