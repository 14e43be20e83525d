"""Deadlines within a request: its body must keep coming, and its reply must keep being read."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dualplane.runtime.http.connections import MIN_BYTES_PER_S, PIECE_BYTES, ClientConnection
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.errors import TooSlow
from dualplane.schemas.limits import KIB

STALL_TIMEOUT_S = 30.0

CONNECTION = "connection"
"""The key of a request's `ClientConnection` in its scope's state."""


def next_timeout_s(timeout_s: float, waited_s: float, size_bytes: int) -> float:
    """How long the next piece of a body may take. Bytes earn time, so a large body may take as long as it needs."""
    return min(timeout_s - waited_s + size_bytes / MIN_BYTES_PER_S, STALL_TIMEOUT_S)


def body_length(scope: Scope) -> int | None:
    """None if it comes in chunks, with no length given."""
    headers = Headers(scope=scope)
    return None if "transfer-encoding" in headers else int(headers.get("content-length", 0))


def with_deadlines(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        await _TimedRequest(scope, receive, send).serve(app)

    return serve


class _TimedRequest:
    """Only time spent waiting for the client counts, and not the time that the route takes."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._connection: ClientConnection = scope["state"][CONNECTION]
        self._has_more_body = scope["type"] == "http" and body_length(scope) != 0
        self._timeout_s = STALL_TIMEOUT_S
        self._received_bytes = 0
        self._sent_bytes = 0

    async def serve(self, app: ASGIApp) -> None:
        self._connection.begin_request()
        try:
            await app(self._scope, self._receive_in_time, self._send_in_pieces)
        finally:
            self._connection.end_request(
                body_was_read=self._scope["type"] == "http" and not self._has_more_body,
                grace_s=STALL_TIMEOUT_S if self._sent_bytes > PIECE_BYTES else 0.0,
            )

    async def _receive_in_time(self) -> Message:
        if not self._has_more_body:
            return await self._receive()
        self._connection.reads_ahead = self._received_bytes > PIECE_BYTES
        began_s = now_s()
        try:
            async with asyncio.timeout(self._timeout_s):
                message = await self._receive()
        except TimeoutError:
            raise TooSlow(
                f"the request's body stopped for {STALL_TIMEOUT_S:g} s, or came at under "
                f"{MIN_BYTES_PER_S // KIB} KiB/s; check the network, and send it again"
            ) from None
        size_bytes = len(message.get("body", b""))
        self._received_bytes += size_bytes
        self._timeout_s = next_timeout_s(self._timeout_s, now_s() - began_s, size_bytes)
        self._has_more_body = message.get("more_body", False)
        return message

    async def _send_in_pieces(self, message: Message) -> None:
        """Or a large reply would be copied whole into the transport, where no deadline sees it."""
        body = message.get("body", b"")
        self._sent_bytes += len(body)
        if len(body) <= PIECE_BYTES:
            await self._send_in_time(message)
            return
        for start in range(0, len(body), PIECE_BYTES):
            end = start + PIECE_BYTES
            more_body = end < len(body) or message.get("more_body", False)
            await self._send_in_time({**message, "body": body[start:end], "more_body": more_body})

    async def _send_in_time(self, message: Message) -> None:
        if not self._connection.is_blocked:
            await self._send(message)
            return
        # Once it is reset, the send ends as it does for any client that has gone.
        timer = asyncio.get_running_loop().call_later(STALL_TIMEOUT_S, self._connection.reset)
        try:
            await self._send(message)
        finally:
            timer.cancel()
