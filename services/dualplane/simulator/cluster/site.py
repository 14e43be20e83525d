"""A simulated site: brokers, hosts, and processes that can be killed, frozen and cut off."""

import asyncio
import contextvars
import random
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dualplane.ingest.jobs import FileServer
from dualplane.ingest.service import Ingest
from dualplane.migrator.service import Migrator
from dualplane.predictor.service import Predictor
from dualplane.runtime.data.brokers import close_all
from dualplane.runtime.memory.control import MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, StoredMessage
from dualplane.runtime.net.addresses import DEFAULT_BROKER
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.settings import Settings
from dualplane.scheduler.service import Scheduler
from dualplane.schemas.codec import decode
from dualplane.schemas.wire.history import PICTURES_KEY, EventPicture
from dualplane.simulator.cluster.connection import Endpoint, SimulatedBroker
from dualplane.simulator.cluster.control_link import ControlLink, NetworkConditions
from dualplane.simulator.cluster.data_plane import simulated_planes
from dualplane.simulator.cluster.engine import SimulatedDevice, SimulatedEngine, SimulatedRecording, picture_of
from dualplane.simulator.cluster.loop import CALLBACK_GROUP, CallbackGroup, VirtualLoop
from dualplane.simulator.cluster.network import NetworkLink
from dualplane.worker.models.watchdog import MustRestart
from dualplane.worker.service import Worker

Program = Callable[["Process"], Coroutine[Any, Any, None]]

LAN_LATENCY_S = (0.0003, 0.0003)
ERRATIC_LATENCY_S = (0.0005, 0.01)
"""The least and the most that a message takes, one way. This one brings out races."""

_BOXES = (("cpu",), ("cuda:0", "cpu"))
_HANG_LIMIT_S = 1.0
_NO_FILES = FileServer("", "")
_RESTART_S = (0.2, 3.0)
_CONTROL_SERVICES: dict[str, Callable[[str, ControlLink], Service[Any]]] = {
    "scheduler": Scheduler,
    "migrator": Migrator,
    "predictor": Predictor,
}


@dataclass
class SimulatedHost:
    """A box, with its links to the data network. It outlasts its processes."""

    links: Sequence[NetworkLink] = field(default_factory=lambda: [NetworkLink()])
    devices: Sequence[SimulatedDevice] = field(default_factory=lambda: [SimulatedDevice()])


class _PictureNotingBroker(MemoryBroker):
    def __init__(self, rng: random.Random, pictures: dict[str, bytes]) -> None:
        super().__init__(disorder=rng)
        self._pictures = pictures

    def route(self, tenant: str, keys: Sequence[str], message: StoredMessage) -> None:
        super().route(tenant, keys, message)
        if PICTURES_KEY in keys:
            picture = decode(message.body, EventPicture)
            self._pictures.setdefault(picture.id, picture.image)


class Process:
    """One life of a program. When it ends, the site starts another after a while, as a supervisor would."""

    def __init__(self, site: "SimulatedSite", name: str, program: Program) -> None:
        self.name = name
        self.site = site
        self.control = ControlLink(site.nats, site.network)
        self.host = site.hosts[name]
        self.data = Endpoint(site.draw_latency_s)
        self.planes = simulated_planes(self.data, self.host.links, site.brokers, measured=name.startswith("worker"))
        self.engines = [SimulatedEngine(site.rng, self.kill, device) for device in self.host.devices]
        self.service: Service[Any] | None = None
        self.alive = True
        self.callbacks = CallbackGroup()
        self._program = program
        context = self.data.context
        context.run(CALLBACK_GROUP.set, self.callbacks)
        self._task = site.loop.create_task(self._live(), context=context.copy())

    def kill(self, *, restart: bool = True) -> None:
        """Its links go first, so that nothing that it does while it is being cancelled has any effect."""
        if not self.alive:
            return
        self.alive = False
        self.site.deaths.append(self.name)
        self.control.cut = True
        self.data.reset()
        self.data.cut()
        self.site.loop.thaw(self.callbacks)
        self._task.cancel()
        self._task.add_done_callback(lambda _: self.site.loop.create_task(close_all(self.planes)))
        if self.control in self.site.nats.clients:
            self.site.nats.clients.remove(self.control)
        if restart:
            pause_s = self.site.rng.uniform(*_RESTART_S)
            self.site.loop.call_later(pause_s, self.site.start, self.name, self._program, context=contextvars.Context())

    async def terminate(self) -> None:
        if self.service and not self.service.leaving:
            await self.site.loop.create_task(self.service.leave(), context=self.data.context.copy())
            self.kill()

    async def _live(self) -> None:
        try:
            await self._program(self)
        except MustRestart:
            self.kill()
        except Exception as error:  # noqa: BLE001 - whatever it is, the run has failed.
            self.site.loop.errors.append(f"{self.name} died of {error!r}")
            self.kill()


class SimulatedSite:
    """The in-memory brokers, and the processes that are connected to them."""

    def __init__(
        self,
        loop: VirtualLoop,
        rng: random.Random,
        boxes: Sequence[Sequence[str]] = _BOXES,
        *,
        brokers: Mapping[str, Sequence[NetworkLink]] | None = None,
        latency_s: tuple[float, float] = ERRATIC_LATENCY_S,
    ) -> None:
        """`brokers` are their links, by their names. By default there is one, whose link is never full."""
        self.boxes = boxes
        """The devices that a process may have, unless it is given a host."""
        self.latency_s = latency_s
        self.loop = loop
        self.rng = rng
        self.nats = MemoryNats()
        self.pictures: dict[str, bytes] = {}
        """Those that any broker has taken, by their ids."""
        self.brokers = {
            name: SimulatedBroker(_PictureNotingBroker(rng, self.pictures), links)
            for name, links in (brokers or {DEFAULT_BROKER: ()}).items()
        }
        self.hosts: dict[str, SimulatedHost] = {}
        """By the name of the process that runs there."""
        self.network = NetworkConditions(rng)
        self.processes: dict[str, Process] = {}
        self.retired: set[str] = set()
        self.deaths: list[str] = []
        self.closed = False

    @property
    def broker(self) -> MemoryBroker:
        """Of a site that has only one."""
        (only,) = self.brokers.values()
        return only.queues

    def draw_latency_s(self) -> float:
        least_s, most_s = self.latency_s
        return least_s if least_s == most_s else self.rng.uniform(least_s, most_s)

    def start(self, name: str, program: Program, host: SimulatedHost | None = None) -> None:
        """A worker's name starts with `worker`, and its lanes are then measured. Processes may share a host."""
        if host or name not in self.hosts:
            self.hosts[name] = host or SimulatedHost(devices=list(map(SimulatedDevice, self.rng.choice(self.boxes))))
        if not self.closed and name not in self.retired:
            self.processes[name] = Process(self, name, program)

    def living(self, prefix: str = "") -> list[Process]:
        return [process for name, process in self.processes.items() if process.alive and name.startswith(prefix)]

    async def close(self) -> None:
        self.closed = True
        for process in self.living():
            process.kill(restart=False)
        await asyncio.sleep(0)


async def run_service(process: Process) -> None:
    """The real service whose role its name starts with."""
    await process.control.connect()
    if process.name.startswith("worker"):
        settings = Settings.model_construct(name=process.name, hang_limit=_HANG_LIMIT_S)
        process.service = Worker(settings, process.control, process.planes, process.engines, make_jpeg=picture_of)
    elif process.name.startswith("ingest"):
        process.service = Ingest(process.name, process.control, process.planes, _NO_FILES, SimulatedRecording)
    else:
        kind = _CONTROL_SERVICES[process.name.partition("-")[0]]
        process.service = kind(process.name, process.control)
    await process.service.run()
