"""What the WebSocket routes share: the handshake, and an end when the token is revoked."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from dualplane.gateway.auth.access import Authenticator, Caller
from dualplane.gateway.http.errors import error_for
from dualplane.gateway.http.middleware import WEBSOCKET_PROTOCOL
from dualplane.runtime.service.timing import first_to_end
from dualplane.schemas.errors import DualplaneError, Unauthorized

_MAX_CLOSE_REASON_BYTES = 123
_TOKEN_CHECK_S = 0.25


async def serve_socket(
    socket: WebSocket, caller: Caller, authenticator: Authenticator, *parts: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Accepts the socket, and runs the parts until one ends. An error becomes the reason for closing."""
    with contextlib.suppress(WebSocketDisconnect):
        try:
            await socket.accept(WEBSOCKET_PROTOCOL if WEBSOCKET_PROTOCOL in socket.scope["subprotocols"] else None)
            await first_to_end(*(part() for part in parts), _while_valid(caller, authenticator))
        except DualplaneError as error:
            shown = error_for(caller, error)
            reason = str(shown).encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
            await socket.close(1008 if isinstance(shown, Unauthorized) else 1011, reason)


async def _while_valid(caller: Caller, authenticator: Authenticator) -> None:
    while authenticator.identify(caller.token):  # noqa: ASYNC110 - any gateway may be the one that revokes it.
        await asyncio.sleep(_TOKEN_CHECK_S)
