"""An HTTP client that can stop anywhere, for servers that a test has started on loopback."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from tests.support.waiting import PATIENCE_S

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": 13,
    "Sec-WebSocket-Key": "a2V5IG9mIDE2IGJ5dGVzIQ==",
}


def head(line, token=None, length=None, **headers):
    headers |= {"Host": "x", "Authorization": token and f"Bearer {token}", "Content-Length": length}
    return "\r\n".join([f"{line} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items() if v), "", ""]).encode()


class RawClients(contextlib.ExitStack):
    async def send(self, url, data=b"", tls=None, source="127.0.0.1"):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port, ssl=tls, local_addr=(source, 0))
        self.callback(_abort, writer)
        writer.write(data)
        return reader, writer


def _abort(writer):
    writer.transport.abort()


async def until_closed(reader):
    """All that the server sent."""
    received = bytearray()
    async with asyncio.timeout(PATIENCE_S):
        with contextlib.suppress(ConnectionError):
            while piece := await reader.read(1 << 20):
                received += piece
    return bytes(received)
