"""The faults that are injected into a simulated site. All but the losses undo themselves before they return."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence

from dualplane.runtime.control.plane import SCHEDULERS
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.plane import Locked
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.memory.data import MemoryDataPlane
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.codec import encode
from dualplane.schemas.control.messages import ProposeMove
from dualplane.schemas.records.cluster import DrainRecord, Move, StreamRecord
from dualplane.simulator.cluster.clients import RESULTS, SimulatedCamera
from dualplane.simulator.cluster.engine import ZONES
from dualplane.simulator.cluster.site import Process, SimulatedSite

Fault = Callable[[], Awaitable[None]]
Cameras = Sequence[SimulatedCamera]

RATES = (2, 4, 8)

_ODDS_OF_REZONING = 0.3
_SLOWDOWNS = (1 / 2, 1 / 8, 1 / 32)
_DURATIONS_S = (0.1, 0.6, 2.0, 3.0, 5.5, 10.0)  # On either side of each timeout.


class FaultInjector:
    """Has a method for each fault, and writes what it does into `story`."""

    def __init__(self, site: SimulatedSite, operator: MemoryControlPlane, streams: list[str], cameras: Cameras) -> None:
        self.story: list[str] = []
        self.rezoned: set[str] = set()
        """Streams whose events depend on just when an edit reached their worker."""
        self._streams = streams
        self._site = site
        self._rng = site.rng
        self._operator = operator
        self._store = Store(operator)
        self._cameras = cameras
        self._nats_outages = 0
        self.broker_losses = 0

    def planned(self) -> list[Fault]:
        """Those that no subscriber may notice."""
        moves = [self.move, self.move, self.move, self.drain, self.change_lanes]
        return [*moves, self.kill_control_service, self.stop_nats, self.edit]

    def harmless(self) -> list[Fault]:
        """Those that end no worker and no connection, short of a device that is so slow that it counts as hung."""
        return [*self.planned(), self.degrade_link, self.throttle]

    def all(self) -> list[Fault]:
        """One that is listed twice is twice as likely."""
        processes = [self.kill, self.kill, self.terminate, self.freeze, self.cut_control, self.cut_data, self.hang]
        brokers, devices = [self.restart_broker, self.garble_control], [self.send_poison_frame, self.break_device]
        readers = [self.kill_reader, self.take_without_acknowledging]
        return [*self.harmless(), *processes, *brokers, *devices, *readers, self.cut_lane]

    def lose_a_lane(self) -> None:
        """Of each host that has another, for good."""
        for name, host in self._site.hosts.items():
            if len(host.links) > 1:
                number = self._rng.randrange(len(host.links))
                self._log(f"cut lane {number} of {name} for good")
                host.links[number].cut()

    @contextlib.contextmanager
    def broker_lost(self) -> Iterator[None]:
        """It either resets its connections, or falls silent with its whole box."""
        name = self._rng.choice(list(self._site.brokers))
        broker, is_silent = self._site.brokers[name], self._rng.random() < 0.5
        self.broker_losses += 1
        self._log(f"stop {'the box of ' if is_silent else ''}broker {name}")
        links = broker.links if is_silent else []
        for link in links:
            link.cut()
        broker.stop()
        yield
        broker.start()
        for link in links:
            link.mend()

    async def lose_a_worker(self) -> str:
        """For good, so that only failover or a drain can bring its streams back. Returns its name."""
        name, how = f"worker-{self._rng.randrange(2)}", self._rng.choice(("kill", "freeze", "cut off", "drain"))
        self._log(f"{how} {name} for good")
        if how == "drain":
            await self._store.put(DrainRecord(name=name))
            return name
        await wait_until(lambda: self._site.processes[name].alive, timeout_s=10)
        process = self._site.processes[name]
        self._site.retired.add(name)
        if how == "kill":
            process.kill()
        elif how == "freeze":
            self._site.loop.freeze(process.callbacks)
            process.data.stop_heartbeats()
        else:
            process.data.cut()
        return name

    async def move(self) -> None:
        await self._store.refresh()
        stream, target = self._rng.choice(self._streams), f"worker-{self._rng.randrange(2)}"
        records = self._store.records
        if source := records.assignment(stream).worker:
            self._log(f"move {stream} to {target}")
            move = Move(source=source, target=target, reason="simulated", at=0)
            proposal = ProposeMove(stream=stream, epoch=records.epoch(stream), move=move)
            await self._operator.publish(SCHEDULERS, encode(proposal))

    async def drain(self) -> None:
        worker = f"worker-{self._rng.randrange(2)}"
        if not self._store.records.is_drained(worker):
            await self._store.put(DrainRecord(name=worker))
            await self._hold(f"drain {worker}")
            await self._store.delete(DrainRecord, worker)

    async def edit(self) -> None:
        await self._store.refresh()
        record = self._store.records.of(StreamRecord)[self._rng.choice(self._streams)]
        change: dict[str, object] = {"fps": self._rng.choice(RATES)}
        if record.spec.lines and self._rng.random() < _ODDS_OF_REZONING:
            change = {"zones": {} if record.spec.zones else ZONES}
            self.rezoned.add(record.name)
        self._log(f"edit {', '.join(change)} of {record.name}")
        await self._store.put(record.model_copy(update={"spec": record.spec.model_copy(update=change)}))
        await self._store.announce()

    async def kill(self) -> None:
        self._kill("worker", "worker", "camera", "ingest")

    async def kill_reader(self) -> None:
        self._kill("reader")

    async def take_without_acknowledging(self) -> None:
        """A plain client with no prefetch, between two readers."""
        await self.kill_reader()
        with contextlib.suppress(Locked):
            broker = self._rng.choice(list(self._site.brokers.values()))
            client = await MemoryDataPlane(broker.queues).consume(RESULTS, lambda _: None, prefetch=10_000)
            await self._hold("take results and acknowledge none")
            await client.close()

    async def kill_control_service(self) -> None:
        self._kill("scheduler", "migrator", "predictor")

    async def terminate(self) -> None:
        if process := self._pick("worker", "worker", "ingest"):
            self._log(f"terminate {process.name}")
            await process.terminate()

    async def freeze(self) -> None:
        if (process := self._pick("worker", "")) and process.callbacks.parked is None:
            self._site.loop.freeze(process.callbacks)
            process.data.stop_heartbeats()
            await self._hold(f"freeze {process.name}")
            process.data.resume_heartbeats()
            self._site.loop.thaw(process.callbacks)

    async def cut_control(self) -> None:
        if process := self._pick("worker", "ingest", "scheduler", "migrator", "predictor"):
            process.control.cut = True
            await self._hold(f"cut the control link of {process.name}")
            process.control.cut = not process.alive

    async def cut_data(self) -> None:
        if process := self._pick("worker", "worker", "camera", "ingest", "reader"):
            process.data.cut()
            await self._hold(f"cut the data link of {process.name}")
            process.data.reconnect()

    async def cut_lane(self) -> None:
        if process := self._pick("worker", "worker", "camera", "ingest", "reader"):
            number = self._rng.randrange(len(links := process.host.links))
            links[number].cut()
            await self._hold(f"cut lane {number} of {len(links)} of {process.name}")
            links[number].mend()

    async def change_lanes(self) -> None:
        """As when a pool finds that its frames would do better on other connections."""
        if process := self._pick("worker", "worker", "camera", "ingest"):
            self._log(f"the frames of {process.name} change lanes")
            for load in (load for plane in process.planes.values() for load in plane.loads):
                if load.queue.carries == "frames":
                    load.misplaced.set()

    async def degrade_link(self) -> None:
        """It goes on claiming its speed."""
        shaped = [(name, link) for name, host in self._site.hosts.items() for link in host.links if link.mbps]
        if shaped:
            (name, link), share = self._rng.choice(shaped), self._rng.choice(_SLOWDOWNS)
            link.shape((link.mbps or 0) * share)
            await self._hold(f"slow a link of {name} to {link.mbps:g} Mbit/s")
            link.shape((link.mbps or 0) / share)

    async def throttle(self) -> None:
        if worker := self._pick("worker"):
            device, share = self._rng.choice(worker.host.devices), self._rng.choice(_SLOWDOWNS)
            device.throttle *= share
            await self._hold(f"throttle {device.id} of {worker.name} to {share:.0%}")
            device.throttle /= share

    async def hang(self) -> None:
        if worker := self._pick("worker"):
            engine = self._rng.choice(worker.engines)
            engine.hangs = True
            await self._hold(f"hang {engine.device.id} of {worker.name}")
            engine.hangs = False

    async def break_device(self) -> None:
        """Until its worker has restarted."""
        if worker := self._pick("worker"):
            engine = self._rng.choice(worker.engines)
            engine.is_broken = True
            self._log(f"break {engine.device.id} of {worker.name}")

    async def stop_nats(self) -> None:
        self._nats_outages += 1
        self._site.network.down = True
        await self._hold("stop NATS")
        self._nats_outages -= 1
        self._site.network.down = bool(self._nats_outages)

    async def garble_control(self) -> None:
        self._site.network.fault_rate = self._rng.choice((0.05, 0.3))
        await self._hold("lose, delay and repeat control messages")
        self._site.network.fault_rate = 0.0

    async def restart_broker(self) -> None:
        with self.broker_lost():
            await self._hold("leave it stopped")

    async def send_poison_frame(self) -> None:
        if self._rng.random() < 0.3:  # It takes long to play out.
            camera = self._rng.choice(self._cameras)
            camera.poison_next = True
            self._log(f"a deadly frame on {camera.stream}")

    def _kill(self, *prefixes: str) -> None:
        if process := self._pick(*prefixes):
            self._log(f"kill {process.name}")
            process.kill()

    def _pick(self, *prefixes: str) -> Process | None:
        present = [prefix for prefix in prefixes if self._site.living(prefix)]
        candidates = self._site.living(self._rng.choice(present)) if present else []
        return self._rng.choice(candidates) if candidates else None

    async def _hold(self, what: str) -> None:
        duration_s = self._rng.choice(_DURATIONS_S)
        self._log(f"{what} for {duration_s:g} s")
        await asyncio.sleep(duration_s)

    def _log(self, what: str) -> None:
        self.story.append(f"{self._site.loop.time():6.2f}  {what}")
