"""A simulated site: brokers, and processes that can be killed, frozen and cut off."""

import asyncio
import contextvars
import random
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from dualplane.ingest.jobs import FileServer
from dualplane.ingest.service import Ingest
from dualplane.migrator.service import Migrator
from dualplane.predictor.service import Predictor
from dualplane.runtime.memory.control import MemoryNats
from dualplane.runtime.memory.data import MemoryBroker
from dualplane.runtime.net.addresses import DEFAULT_BROKER
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.settings import Settings
from dualplane.scheduler.service import Scheduler
from dualplane.simulator.cluster.engine import SimulatedEngine, SimulatedRecording
from dualplane.simulator.cluster.links import ControlLink, DataLink, NetworkConditions
from dualplane.simulator.cluster.loop import CALLBACK_GROUP, CallbackGroup, VirtualLoop
from dualplane.worker.models.watchdog import MustRestart
from dualplane.worker.service import Worker

Program = Callable[["Process"], Coroutine[Any, Any, None]]

_BOXES = (("cpu",), ("cuda:0", "cpu"))
_HANG_LIMIT_S = 1.0
_NO_FILES = FileServer("", "")
_RESTART_S = (0.2, 3.0)
_CONTROL_SERVICES: dict[str, Callable[[str, ControlLink], Service[Any]]] = {
    "scheduler": Scheduler,
    "migrator": Migrator,
    "predictor": Predictor,
}


class Process:
    """One life of a program. When it ends, the site starts another after a while, as a supervisor would."""

    def __init__(self, site: "SimulatedSite", name: str, program: Program) -> None:
        self.name = name
        self.site = site
        self.control = ControlLink(site.nats, site.network)
        self.data = DataLink(site.broker, site.rng)
        self.planes = {DEFAULT_BROKER: self.data}
        self.engines = [SimulatedEngine(site.rng, self.kill, device) for device in site.rng.choice(site.boxes)]
        self.service: Service[Any] | None = None
        self.alive = True
        self.callbacks = CallbackGroup()
        self._program = program
        context = self.data.context = contextvars.Context()
        context.run(CALLBACK_GROUP.set, self.callbacks)
        self._task = site.loop.create_task(self._live(), context=context.copy())

    def kill(self, *, restart: bool = True) -> None:
        """Its links go first, so that nothing that it does while it is being cancelled has any effect."""
        if not self.alive:
            return
        self.alive = False
        self.control.cut = True
        self.data.cut()
        self.data.drop()
        self.site.loop.thaw(self.callbacks)
        self._task.cancel()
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

    def __init__(self, loop: VirtualLoop, rng: random.Random, boxes: Sequence[Sequence[str]] = _BOXES) -> None:
        self.boxes = boxes
        """The devices that a process may have."""
        self.loop = loop
        self.rng = rng
        self.nats = MemoryNats()
        self.broker = MemoryBroker(disorder=rng)
        self.network = NetworkConditions(rng)
        self.processes: dict[str, Process] = {}
        self.retired: set[str] = set()
        self.closed = False

    def start(self, name: str, program: Program) -> None:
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
        process.service = Worker(settings, process.control, process.planes, process.engines)
    elif process.name.startswith("ingest"):
        process.service = Ingest(process.name, process.control, process.planes, _NO_FILES, SimulatedRecording)
    else:
        kind = _CONTROL_SERVICES[process.name.partition("-")[0]]
        process.service = kind(process.name, process.control)
    await process.service.run()
