"""Stands before every route: no body is read without a token, and none past its limit."""

from collections import Counter
from collections.abc import Container

from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dualplane.gateway.access import Doorman
from dualplane.schemas.api import ErrorBody, http_status
from dualplane.schemas.errors import DualplaneError, TooLarge
from dualplane.schemas.limits import MAX_FRAME_BYTES, MAX_MODEL_BYTES, MAX_VIDEO_BYTES, MIB

WEBSOCKET_PROTOCOL = "dualplane"
"""A browser cannot set a header, so it offers two subprotocols: this one, and the token."""

_BODIES = {"model-files": ("a model file", MAX_MODEL_BYTES), "job-videos": ("a video", MAX_VIDEO_BYTES)}
_USUAL_BODY = ("a frame or any other body", MAX_FRAME_BYTES)


def error_response(error: DualplaneError) -> JSONResponse:
    status = http_status(error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(ErrorBody(error=str(error), path=error.path).model_dump(), status, headers)


class Gate:
    def __init__(self, app: ASGIApp, doorman: Doorman, replies: Counter[int], public: Container[str]) -> None:
        """Anyone may fetch the paths in `public`."""
        self._public = public
        self._replies = replies
        self._app = app
        self._doorman = doorman

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if "status" in message:
                self._replies[message["status"]] += 1
            await send(message)

        is_public = scope.get("method") in ("GET", "HEAD") and scope["path"] in self._public
        await (self._app if is_public else self._admit)(scope, receive, send_and_count)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        what, limit = _BODIES.get(scope["path"].removeprefix("/v1/").partition("/")[0], _USUAL_BODY)
        too_large = TooLarge(f"{what} may have {limit // MIB} MiB at most; send a smaller one")
        try:
            connection.state.caller = self._doorman.identify(_token(connection))
            if int(connection.headers.get("content-length", 0)) > limit:
                raise too_large
        except DualplaneError as error:
            await error_response(error)(scope, receive, send)
            return
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise too_large
            return message

        await self._app(scope, receive_within_limit, send)


def _token(connection: HTTPConnection) -> str | None:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    offered: list[str] = connection.scope.get("subprotocols", [])
    return next((word for word in offered if word != WEBSOCKET_PROTOCOL), None)
