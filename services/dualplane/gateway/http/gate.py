"""Stands before every route: no body is read without a token, and no tenant holds more than its part."""

from collections import Counter
from collections.abc import Container

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dualplane.gateway.auth.access import Authenticator, Caller
from dualplane.gateway.http.errors import error_response
from dualplane.gateway.http.request_limits import RequestLimits
from dualplane.runtime.http.deadlines import CONNECTION
from dualplane.schemas.errors import DualplaneError

WEBSOCKET_PROTOCOL = "dualplane"
"""A browser cannot set a header, so it offers two subprotocols: this one, and the token."""


class Gate:
    """Middleware that checks the token, and runs the request within the limits of its caller."""

    def __init__(self, app: ASGIApp, doorman: Authenticator, replies: Counter[int], public: Container[str]) -> None:
        """Anyone may fetch the paths in `public`."""
        self._public = public
        self._replies = replies
        self._app = app
        self._doorman = doorman
        self._limits = RequestLimits()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if "status" in message:
                self._replies[message["status"]] += 1
            await send(message)

        is_public = scope.get("method") in ("GET", "HEAD") and scope["path"] in self._public
        await (self._app if is_public else self._admit)(scope, receive, send_and_count)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        try:
            connection.state.caller = caller = self._doorman.identify(_token(connection))
        except DualplaneError as error:
            await error_response(error)(scope, receive, send)
            return
        scope["state"][CONNECTION].belongs_to(_party(caller))
        await self._limits.serve(self._app, _party(caller), scope, receive, send)


def _party(caller: Caller) -> str:
    """Whose limits a request counts towards. A tenant gains nothing by making more tokens."""
    if caller.tenant is not None:
        return f"tenant {caller.tenant}"
    return "the cluster's admins" if caller.runs_cluster else "the cluster's services"


def _token(connection: HTTPConnection) -> str | None:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    offered: list[str] = connection.scope.get("subprotocols", [])
    return next((word for word in offered if word != WEBSOCKET_PROTOCOL), None)
