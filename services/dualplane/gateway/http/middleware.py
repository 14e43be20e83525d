"""Runs before every route: no body is read without a token, and no tenant holds more than its part of the gateway."""

import contextlib
from collections import Counter
from collections.abc import Container

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dualplane.gateway.auth.access import Authenticator
from dualplane.gateway.http.errors import error_response
from dualplane.runtime.http.budget import Budget, Reservation, receive_up_to, receive_within
from dualplane.runtime.http.server import CONNECTION, PIECE_BYTES, body_length, connection_limit
from dualplane.schemas.api.picture_links import LINK_PATH
from dualplane.schemas.errors import DualplaneError, TooLarge
from dualplane.schemas.limits import MAX_BUFFERED_BYTES, MAX_FRAME_BYTES, MAX_MODEL_BYTES, MAX_VIDEO_BYTES, MIB

_FILES = {"model-files": ("a model file", MAX_MODEL_BYTES), "job-videos": ("a video", MAX_VIDEO_BYTES)}
_USUAL_BODY = ("a frame or any other body", MAX_FRAME_BYTES)
_FILE_BUFFER_BYTES = MIB
"""A file goes to disk as it comes, so only a few pieces of it are in memory."""
WEBSOCKET_PROTOCOL = "dualplane"
"""A browser cannot set a header, so it offers two subprotocols: this one, and the token."""


class AuthMiddleware:
    """Middleware that checks the token, and runs the request within the limits of its caller."""

    def __init__(
        self, app: ASGIApp, authenticator: Authenticator, replies: Counter[int], public: Container[str]
    ) -> None:
        """Anyone may fetch the paths in `public`, and links to pictures."""
        self._public = public
        self._replies = replies
        self._app = app
        self._authenticator = authenticator
        self._limits = RequestLimits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if "status" in message:
                self._replies[message["status"]] += 1
            await send(message)

        only_reads = scope.get("method") in ("GET", "HEAD")
        if only_reads and scope["path"] in self._public:
            await self._app(scope, receive, send_and_count)
        elif only_reads and scope["path"].startswith(f"{LINK_PATH}/"):
            # Its route checks the signature at once, so a false link holds nothing of these limits.
            tenant = scope["path"].removeprefix(f"{LINK_PATH}/").partition("/")[0]
            await self._limits.serve(self._app, f"the links of tenant {tenant}", scope, receive, send_and_count)
        else:
            await self._admit(scope, receive, send_and_count)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        try:
            connection.state.caller = caller = self._authenticator.identify(_token(connection))
        except DualplaneError as error:
            await error_response(error)(scope, receive, send)
            return
        scope["state"][CONNECTION].belongs_to(caller.party)
        await self._limits.serve(self._app, caller.party, scope, receive, send)


def _token(connection: HTTPConnection) -> str | None:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    offered: list[str] = connection.scope.get("subprotocols", [])
    return next((word for word in offered if word != WEBSOCKET_PROTOCOL), None)


class RequestLimits:
    """How large one body may be, and how many requests and bytes one tenant may have in the gateway at once.

    Each kind of request has a budget of its own, so that stalled uploads keep nobody from asking for the status.
    """

    def __init__(self) -> None:
        count, size = connection_limit(), f"{MAX_BUFFERED_BYTES // MIB} MiB"
        self._uploads = Budget(count, f"{count} requests with a body")
        self._sockets = Budget(count, f"{count} WebSockets")
        self._others = Budget(count, f"{count} requests without a body")
        self._bodies = Budget(MAX_BUFFERED_BYTES, f"{size} of request bodies in the gateway")
        self._replies = Budget(MAX_BUFFERED_BYTES, f"{size} of unread replies in the gateway")

    async def serve(self, app: ASGIApp, party: str, scope: Scope, receive: Receive, send: Send) -> None:
        collection = scope["path"].removeprefix("/v1/").removeprefix("/dashboard/api/").partition("/")[0]
        what, limit = _FILES.get(collection, _USUAL_BODY)
        too_large = f"{what} may have {limit // MIB} MiB at most; send a smaller one"
        length = body_length(scope)
        requests = self._sockets if scope["type"] == "websocket" else self._others if length == 0 else self._uploads
        with contextlib.ExitStack() as claims:
            try:
                if (length or 0) > limit:
                    raise TooLarge(too_large)
                requests.take(claims.enter_context(requests.claim(party)), 1)
            except DualplaneError as error:
                await error_response(error)(scope, receive, send)
                return
            if length != 0:
                in_memory = _FILE_BUFFER_BYTES if collection in _FILES else limit
                body = claims.enter_context(self._bodies.claim(party))
                receive = receive_up_to(limit, too_large, receive)
                receive = receive_within(self._bodies, body, length, in_memory, receive)
            if scope.get("method") == "GET":  # Others have had their effect by then, and their replies are short.
                send = self._send_within(claims.enter_context(self._replies.claim(party)), scope, receive, send)
            await app(scope, receive, send)

    def _send_within(self, claim: Reservation, scope: Scope, receive: Receive, send: Send) -> Send:
        start: Message | None = None

        async def send_if_room(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start":
                start = message  # Held back until the body shows whether it fits.
                return
            if start:
                try:
                    if (size_bytes := len(message.get("body", b""))) > PIECE_BYTES and not message.get("more_body"):
                        self._replies.take(claim, size_bytes)
                except DualplaneError as error:
                    await error_response(error)(scope, receive, send)
                    return
                await send(start)
                start = None
            await send(message)

        return send_if_room
