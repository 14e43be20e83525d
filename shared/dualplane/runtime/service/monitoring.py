"""A service's metrics, liveness and readiness, on a port of their own."""

import asyncio
from collections.abc import Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router

from dualplane.runtime.service.base import Service
from dualplane.runtime.service.metrics import gauge
from dualplane.schemas.errors import DualplaneError

_CHECK_TIMEOUT_S = 3.0


class MonitoringEndpoints(Collector):
    """`app` serves /metrics, /livez and /readyz for one service."""

    def __init__(self, service: Service[Any]) -> None:
        self.app = Router(
            [Route("/metrics", self._metrics), Route("/livez", self._live), Route("/readyz", self._ready)]
        )
        self._service = service
        self._unready: str | None = None
        self._checking = asyncio.Lock()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterator[Metric]:
        ready = {(self._service.role,): self._unready is None}
        yield gauge("ready", "Whether the service can do its work.", ready, "role")
        yield from self._service.metrics()

    async def _metrics(self, _: Request) -> Response:
        await asyncio.gather(self._check(), self._service.prepare_metrics())
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _live(self, _: Request) -> Response:
        return PlainTextResponse("live\n")

    async def _ready(self, _: Request) -> Response:
        await self._check()
        return PlainTextResponse(f"{self._unready or 'ready'}\n", 503 if self._unready else 200)

    async def _check(self) -> None:
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT_S), self._checking:
                await self._service.check_ready()
            self._unready = None
        except DualplaneError as error:
            self._unready = str(error)
        except TimeoutError:
            self._unready = f"a broker or the device did not answer in {_CHECK_TIMEOUT_S:g} s"
