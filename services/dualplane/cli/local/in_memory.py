"""A whole cluster inside this event loop, on the in-memory planes. Nothing outlives it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from dualplane.cli.assembly import assemble, run_until
from dualplane.cli.local.cluster import threads_each
from dualplane.cli.local.ports import LOOPBACK, free_port
from dualplane.cli.local.tokens import new_token
from dualplane.client.cluster import Cluster
from dualplane.client.gateway import GatewayClient
from dualplane.runtime.control.nats.users import ADMIN
from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.data.brokers import DataPlanes, MultiBrokerTopology
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.runtime.net.addresses import DEFAULT_BROKER
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.settings import Settings


class MemoryCluster:
    """Runs every service as a task, and is their `Planes`. For tests, and for a demo without brokers."""

    def __init__(self, folder: Path, *, workers: int = 1, history: bool = False) -> None:
        """With `history` it also runs that service, on SQLite in the folder."""
        port, history_port = free_port(), free_port()
        self.url = f"http://{LOOPBACK}:{port}"
        self.token = new_token()
        self.nats = MemoryNats()
        self.broker = MemoryBroker()
        self.brokers = {DEFAULT_BROKER: self.broker}
        self._workers = workers
        self._running: dict[str, tuple[asyncio.Event, asyncio.Task[None]]] = {}
        self._settings = Settings(
            dir=folder,
            host=LOOPBACK,
            metrics_port=0,
            port=port,
            amqp_url=SecretStr("memory://"),
            admin_token=SecretStr(self.token),
            files_token=SecretStr(new_token()),
            files_url=self.url,
            public_url=self.url,
            keep_history=history,
            history_url=f"http://{LOOPBACK}:{history_port}",
            history_host=LOOPBACK,
            history_port=history_port,
            history_database=None,
            threads=threads_each(workers),
        )

    def control(self, role: str = ADMIN) -> ControlPlane:
        return MemoryControlPlane(self.nats, role)

    def data(self, *, measured: bool = False, login: tuple[str, str] | None = None) -> DataPlanes:
        return {name: MemoryDataPlane(broker) for name, broker in self.brokers.items()}

    def topology(self, data: DataPlanes) -> Topology:
        return MultiBrokerTopology(self.brokers, data)

    def gateway(self) -> GatewayClient:
        return GatewayClient(self.url, self.token)

    def client(self, token: str | None = None) -> Cluster:
        return Cluster(GatewayClient(self.url, token or self.token), lambda _: self.data())

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["MemoryCluster"]:
        try:
            for number in range(1, self._workers + 1):
                await self.start("worker", f"worker-{number}")
            for role in ("scheduler", "migrator", "predictor", "ingest", "gateway", "outputs"):
                await self.start(role, role)
            if self._settings.keep_history:
                await self.start("history", "history")
            yield self
        finally:
            for name in reversed(list(self._running)):
                await self.stop(name)

    async def start(self, role: str, name: str) -> Service[Any]:
        stack = contextlib.AsyncExitStack()
        service = await stack.enter_async_context(
            assemble(role, self._settings.model_copy(update={"name": name}), self)
        )
        stop = asyncio.Event()

        async def run() -> None:
            async with stack:
                await run_until(service, stop, self._settings)

        self._running[name] = (stop, asyncio.create_task(run()))
        return service

    async def stop(self, name: str) -> None:
        """Raises what the service died of, if it did."""
        stop, running = self._running.pop(name)
        stop.set()
        await running
