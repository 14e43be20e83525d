"""Uvicorn inside the service's own event loop."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from dualplane.runtime.timing import until_beat_s, wait_for_any
from dualplane.schemas.errors import Unavailable

_STOP_TIMEOUT_S = 3


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.asked_to_exit = asyncio.Event()

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second, to look at a flag and to renew the date header."""
        while not await self.on_tick(0):
            await wait_for_any(self.asked_to_exit, timeout_s=until_beat_s(1.0))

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
            self._server.asked_to_exit.set()
            await wait_for_any(self._stopped, timeout_s=_STOP_TIMEOUT_S + 2)
        self._socket.close()
