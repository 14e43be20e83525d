"""Puts a service together from its settings and its planes, and runs it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, Protocol

from dualplane.runtime.control.keys import Keys, broker_login
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.control.nats.users import ADMIN
from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.data.brokers import DataPlanes, MultiBrokerTopology, close_all, ping_any
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.files.disks import DiskMeter, folders_of
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.http.server import HttpServer
from dualplane.runtime.net.addresses import admin_urls_of, apply_lanes, by_broker
from dualplane.runtime.net.tls import client_context
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.monitoring import MonitoringEndpoints
from dualplane.runtime.service.settings import Settings

if TYPE_CHECKING:
    from dualplane.worker.pipeline import SchedulingPolicy

_AMQP_HEARTBEAT_S = 2
"""The broker takes a frozen owner's leases back after a little over twice this."""


class Planes(Protocol):
    """Where a service gets its connections: to real brokers, or to their twins in memory."""

    def control(self, role: str) -> ControlPlane: ...

    def data(self, *, measured: bool = False, login: tuple[str, str] | None = None) -> DataPlanes: ...

    def topology(self, data: DataPlanes) -> Topology: ...


class RealPlanes:
    """NATS and RabbitMQ, as the settings name them. RabbitMQ's client is imported only by roles that use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tls = client_context(settings.tls_ca)

    def control(self, role: str = ADMIN) -> ControlPlane:
        urls, store_dir = self._settings.required("nats_url"), self._settings.nats_store_dir
        return NatsControlPlane(urls, role=role, tls=self._tls, store_dir=store_dir)

    def data(self, *, measured: bool = False, login: tuple[str, str] | None = None) -> DataPlanes:
        from dualplane.runtime.data.rabbit.plane import rabbit_planes

        return rabbit_planes(
            self._lanes(), heartbeat_s=_AMQP_HEARTBEAT_S, tls=self._tls, measured=measured, login=login
        )

    def topology(self, data: DataPlanes) -> Topology:
        from dualplane.runtime.data.rabbit.topology import RabbitTopology

        admin_urls = self._settings.required("amqp_admin_url")
        topologies = {
            broker: RabbitTopology(urls, admin_urls_of(broker, admin_urls), tls=self._tls)
            for broker, urls in by_broker(self._lanes()).items()
        }
        return MultiBrokerTopology(topologies, data)

    def _lanes(self) -> str:
        return apply_lanes(self._settings.required("amqp_url"), self._settings.lanes)


@asynccontextmanager
async def assemble(
    role: str, settings: Settings, planes: Planes, scheduling: "SchedulingPolicy | None" = None
) -> AsyncIterator[Service[Any]]:
    """Yields the service of this role, connected but not yet running, and closes its connections afterwards."""
    async with AsyncExitStack() as stack:
        yield await _build(role, settings, planes, stack, scheduling)


async def _build(
    role: str, settings: Settings, planes: Planes, stack: AsyncExitStack, scheduling: "SchedulingPolicy | None"
) -> Service[Any]:
    """Each role imports only its own code: the scheduler has no use for ONNX Runtime's memory."""
    control = planes.control(role)
    stack.push_async_callback(control.close)
    await control.connect()
    if role == "scheduler":
        from dualplane.scheduler.service import Scheduler

        return Scheduler(settings.name, control)
    if role == "migrator":
        from dualplane.migrator.service import Migrator

        return Migrator(settings.name, control)
    if role == "predictor":
        from dualplane.predictor.service import Predictor

        return Predictor(settings.name, control, settings.dir)
    if role == "extender":
        from dualplane.extender.api import Kubernetes
        from dualplane.extender.service import Extender

        kubernetes = Kubernetes(settings.kubeconfig)
        stack.push_async_callback(kubernetes.close)
        return Extender(settings, control, kubernetes)
    if role == "runner":
        from dualplane.runner.setup import docker_runner

        return await stack.enter_async_context(docker_runner(settings, control))
    if role in ("history", "outputs"):
        data = planes.data(login=await broker_login(role, settings))  # No ping: a gateway may have yet to make it.
        stack.push_async_callback(close_all, data)
        if role == "history":
            from dualplane.history.service import HistoryService

            return HistoryService(settings, control, data)
        from dualplane.outputs.service import OutputsService

        return OutputsService(settings, control, data)
    data = planes.data(measured=role != "gateway")
    stack.push_async_callback(close_all, data)
    await ping_any(data)
    if role == "ingest":
        from dualplane.ingest.jobs import FileServer
        from dualplane.ingest.service import Ingest
        from dualplane.ingest.spooling import SpoolSettings

        token = settings.files_token.get_secret_value() if settings.files_token else None
        files = FileServer(settings.files_url, token, client_context(settings.tls_ca))
        spool = SpoolSettings(settings.dir / "spool", settings.spool_size)
        return Ingest(settings.name, control, data, files, spool=spool, keys=Keys.of(role, settings))
    if role == "gateway":
        from dualplane.gateway.service import Gateway

        topology = planes.topology(data)
        stack.push_async_callback(topology.close)
        return Gateway(settings, control, data, topology)
    return await _worker(settings, control, data, stack, scheduling)


async def _worker(
    settings: Settings,
    control: ControlPlane,
    data: DataPlanes,
    stack: AsyncExitStack,
    scheduling: "SchedulingPolicy | None",
) -> Service[Any]:
    from dualplane.inference.devices import allowed_cores, choose_devices, share_cores, unused_gpu, usable_cores
    from dualplane.worker.models.engine import ModelCache, OnnxEngine
    from dualplane.worker.pipeline import DEFAULT_SCHEDULING
    from dualplane.worker.service import Worker
    from dualplane.worker.telemetry.monitors import LoopCpuMeter

    url, token = settings.required("files_url"), settings.required("files_token")
    cache = ModelCache(ModelFolder(settings.dir), url, token, client_context(settings.tls_ca))
    shares = share_cores(choose_devices(settings.device), settings.threads or usable_cores())
    engines = [OnnxEngine(device, slots, cache) for device, slots in shares.items() if slots]
    for engine in engines:
        stack.push_async_callback(engine.close)
        if engine.device.id != "cpu":
            await engine.probe()  # A GPU that does not start is an error now, and not with the first model.
    overlooked = unused_gpu() if settings.device == "auto" else None
    problems, loop_cpu = [overlooked] if overlooked else [], LoopCpuMeter(allowed_cores())
    return Worker(settings, control, data, engines, problems, loop_cpu, scheduling or DEFAULT_SCHEDULING)


async def run_until(service: Service[Any], stop: asyncio.Event, settings: Settings) -> None:
    """Raises what the service raises. Once `stop` is set, it shuts down gracefully."""
    monitor = None if settings.metrics_port is None else HttpServer(settings.metrics_host, settings.metrics_port)
    service.host = settings.box or service.host
    service.disks = DiskMeter(folders_of(service.role, settings))
    tasks = [asyncio.create_task(service.run())]
    if monitor:
        service.metrics_url = f"{monitor.url}/metrics"
        tasks.append(asyncio.create_task(monitor.serve(MonitoringEndpoints(service).app)))
    for task in tasks:
        task.add_done_callback(lambda _: stop.set())
    try:
        await stop.wait()
        if not tasks[0].done():
            await service.leave()
    finally:
        tasks[0].cancel()
        if monitor:
            await monitor.stop()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
