"""Puts a service together from its settings and its planes, and runs it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from dualplane.runtime.control import ControlPlane
from dualplane.runtime.data import DataPlane, Topology
from dualplane.runtime.model_folder import ModelFolder
from dualplane.runtime.nats_control import NatsControlPlane
from dualplane.runtime.rabbit.connections import Connections
from dualplane.runtime.rabbit.plane import RabbitDataPlane
from dualplane.runtime.rabbit.topology import RabbitTopology
from dualplane.runtime.service import Service
from dualplane.runtime.settings import Settings

_AMQP_HEARTBEAT_S = 3
"""The broker takes a frozen owner's leases back after a little over twice this."""


class Planes(Protocol):
    def control(self) -> ControlPlane: ...

    def data(self) -> DataPlane: ...

    def topology(self) -> Topology: ...


class RealPlanes:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def control(self) -> ControlPlane:
        return NatsControlPlane(self._settings.required("nats_url"))

    def data(self) -> DataPlane:
        return RabbitDataPlane(Connections(self._settings.required("amqp_url"), heartbeat_s=_AMQP_HEARTBEAT_S))

    def topology(self) -> Topology:
        return RabbitTopology(self._settings.required("amqp_url"), self._settings.required("amqp_admin_url"))


@contextlib.asynccontextmanager
async def assemble(role: str, settings: Settings, planes: Planes) -> AsyncIterator[Service[Any]]:
    """Each role imports only its own code: the scheduler has no use for ONNX Runtime's memory."""
    async with contextlib.AsyncExitStack() as stack:
        control = planes.control()
        stack.push_async_callback(control.close)
        await control.connect()
        if role == "scheduler":
            from dualplane.scheduler.service import Scheduler

            yield Scheduler(settings.name, control)
            return
        data = planes.data()
        stack.push_async_callback(data.close)
        await data.ping()
        if role == "ingest":
            from dualplane.ingest.service import Ingest

            yield Ingest(settings.name, control, data)
        elif role == "gateway":
            from dualplane.gateway.service import Gateway

            topology = planes.topology()
            stack.push_async_callback(topology.close)
            yield Gateway(settings, control, data, topology)
        else:
            yield _worker(settings, control, data, stack.push_async_callback)


def _worker(settings: Settings, control: ControlPlane, data: DataPlane, on_exit: Callable[[Any], Any]) -> Service[Any]:
    from dualplane.vision.devices import choose_device, unused_gpu
    from dualplane.worker.engine import OnnxEngine
    from dualplane.worker.model_cache import ModelCache
    from dualplane.worker.service import Worker

    cache = ModelCache(ModelFolder(settings.dir), settings.required("files_url"), settings.required("files_token"))
    engine = OnnxEngine(choose_device(settings.device), settings.threads, cache)
    on_exit(engine.close)
    overlooked = unused_gpu() if settings.device == "auto" else None
    return Worker(settings.name, control, data, engine, problems=[overlooked] if overlooked else [])


async def run_until(service: Service[Any], stop: asyncio.Event) -> None:
    """Raises what the service raises. Once `stop` is set, it finishes its work in hand."""
    running = asyncio.create_task(service.run())
    running.add_done_callback(lambda _: stop.set())
    try:
        await stop.wait()
        if not running.done():
            await service.wind_down()
    finally:
        running.cancel()
        await asyncio.wait([running])
    if not running.cancelled():
        running.result()
