"""Uvicorn inside the service's own event loop."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from dualplane.runtime.timing import wait_for_any
from dualplane.schemas.errors import Unavailable

_STOP_TIMEOUT_S = 3


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process's owner handles signals.


class HttpServer:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> None:
        """Takes the port at once, so that a taken one is the first thing reported."""
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise Unavailable(f"cannot listen on {host}:{port} ({error.strerror}); choose another port") from None
        scheme, port = "https" if tls else "http", self._socket.getsockname()[1]
        self.url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
        self._tls = tls
        self._server: _Uvicorn | None = None
        self._stopped = asyncio.Event()

    async def serve(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            server_header=False,
            proxy_headers=False,
            ws="websockets-sansio",
            ws_max_size=4096,
            timeout_graceful_shutdown=_STOP_TIMEOUT_S,
        )
        config.load()
        config.ssl = self._tls
        self._server = _Uvicorn(config)
        try:
            await self._server.serve([self._socket])
        finally:
            for listener in getattr(self._server, "servers", ()):
                listener.close()
            self._stopped.set()

    async def stop(self) -> None:
        if self._server:
            self._server.should_exit = True
            await wait_for_any(self._stopped, timeout_s=_STOP_TIMEOUT_S + 2)
        self._socket.close()
