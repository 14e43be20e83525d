"""How gateways and outputs services ask the history service, over the data network."""

import asyncio
from typing import Final, TypeVar

import httpx

from dualplane.runtime.control.keys import Keys
from dualplane.runtime.http.client import CONNECTION_LIMITS
from dualplane.runtime.net.tls import client_context
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.api.bodies import ErrorBody
from dualplane.schemas.api.history import HistoryAnswer, HistoryQuery
from dualplane.schemas.errors import InvalidInput, NotFound, Unavailable

Answer = TypeVar("Answer", bound=HistoryAnswer)

QUERY_TIMEOUT_S: Final = 20.0
_CONNECT_TIMEOUT_S = 2.0
_OUT_OF_REACH = "the history service does not answer; see `dualplane status --problems`, and try again"
_NOT_KEPT = "this cluster keeps no history; unset DUALPLANE_KEEP_HISTORY, and run `dualplane serve history`"
_WRONG_KEY = "the history service has another key; restart it with the gateway's DUALPLANE_HISTORY_KEY"


class HistoryClient:
    """Every call raises `Unavailable` at its deadline, or if the service is down."""

    def __init__(self, settings: Settings, keys: Keys) -> None:
        self._url = settings.history_url.rstrip("/")
        self._keys = keys
        self._is_kept = settings.keep_history
        # Not a client, which would read proxies from the environment.
        self._transport = httpx.AsyncHTTPTransport(
            verify=client_context(settings.tls_ca) or True, limits=CONNECTION_LIMITS
        )

    async def ask(self, topic: str, query: HistoryQuery, answer: type[Answer]) -> Answer:
        """`topic` is `events`, `counts`, `uptime` or `outcomes`."""
        return answer.model_validate_json(await self.ask_for_json(topic, query))

    async def ask_for_json(self, topic: str, query: HistoryQuery) -> bytes:
        return await self._call(f"/{topic}", QUERY_TIMEOUT_S, query.model_dump_json())

    async def picture(self, tenant: str, picture: str, *, wait_s: float = 0.0) -> bytes:
        """An alarm can overtake its picture, so the service waits so long for one that it lacks."""
        return await self._call(f"/pictures/{tenant}/{picture}?wait_s={wait_s}", wait_s + _CONNECT_TIMEOUT_S)

    async def close(self) -> None:
        await self._transport.aclose()

    async def _call(self, path: str, timeout_s: float, body: str | None = None) -> bytes:
        if not self._is_kept:
            raise Unavailable(_NOT_KEPT)
        if not (token := self._keys.history_token()):
            raise Unavailable("this service lacks DUALPLANE_HISTORY_KEY; restart it with the gateway's")
        request = httpx.Request(
            "GET" if body is None else "POST",
            self._url + path,
            headers={"authorization": f"Bearer {token}", "content-type": "application/json"},
            content=body,
            extensions={"timeout": {"connect": _CONNECT_TIMEOUT_S}},
        )
        try:
            async with asyncio.timeout(timeout_s):
                reply = await self._transport.handle_async_request(request)
                try:
                    content = await reply.aread()
                finally:
                    await reply.aclose()
            if reply.is_success:
                return content
            error = ErrorBody.model_validate_json(content).error
        except (httpx.HTTPError, OSError, ValueError):
            raise Unavailable(_OUT_OF_REACH) from None
        if reply.status_code == httpx.codes.UNAUTHORIZED:
            raise Unavailable(_WRONG_KEY)
        if reply.status_code == httpx.codes.NOT_FOUND:
            raise NotFound(error)
        raise (InvalidInput if reply.is_client_error else Unavailable)(error)
