"""One trial: a site's first so many cameras are opened one by one, and its time passes. On any cluster."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from benchmarks.placing.engine import device_name, profile_samples, throttling_of
from benchmarks.placing.search import Trial
from benchmarks.placing.sites import JUDGED_S, MODELS_S, CameraPlan, SitePlan
from dualplane.policy.profiles.updates import ModelOnDevice, measured_profile
from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.delivery.producer import DirectRunManager, Producer
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.runtime.service.timing import cancel_all, now_s, wall_s
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.queues import Queue, frame_queue, temporary_queue
from dualplane.schemas.wire.results import OK

_START_S = 2.0
_OPENING_S = 0.5
"""Between cameras, so that each is placed with the others' frames measured."""
_SETTLE_S = 5.0
_PATIENCE_S = 3.0
_STEP_S = 1.0
_RESULTS = temporary_queue("default/*", "trial")

Log = Callable[[str], None]


class Access(NamedTuple):
    """To a cluster whose services run."""

    control: ControlPlane
    planes: DataPlanes
    topology: Topology
    shape: Callable[[str, float], Awaitable[None]]
    """Sets the true speed of a worker's link, in Mbit/s."""


async def run_trial(site: SitePlan, streams: int, access: Access, log: Log | None = None) -> Trial:
    """It ends at the first refusal or shed frame. With a `log`, it goes on after shedding."""
    return await _Referee(site, streams, access, log).run()


class _Referee:
    """Latency counts from when a frame was due, so a camera that is kept waiting cannot hide it."""

    def __init__(self, site: SitePlan, streams: int, access: Access, log: Log | None) -> None:
        self._workers, self._cameras = site.workers, site.cameras[:streams]
        self._access = access
        self._log = log
        self._store = Store(access.control)
        self._zero_s = math.inf
        self._owed: dict[tuple[str, int], float] = {}
        self._latencies_s: list[float] = []
        self._first_shed_s: float | None = None
        self._moves: set[tuple[str, float]] = set()
        self._judged_moves = 0
        self._shares: dict[tuple[str, str], float] = {}

    async def run(self) -> Trial:
        results = await self._prepare()
        self._zero_s = now_s() + _START_S + len(self._cameras) * _OPENING_S + _SETTLE_S
        tasks = [asyncio.create_task(self._read(results))]
        for number, camera in enumerate(self._cameras):
            tasks.append(asyncio.create_task(self._send(camera, self._time_s + _START_S + number * _OPENING_S)))
        try:
            failure = await self._watch(tasks)
        finally:
            await cancel_all(tasks)
            await results.close()
        p99_s = float(np.percentile(self._latencies_s, 99)) if self._latencies_s else None
        if not failure and (p99_s is None or p99_s > self._cameras[0].spec.deadline):
            failure = "slow"
        shed_s = self._first_shed_s and round(self._first_shed_s, 1)
        return Trial(len(self._cameras), failure, shed_s, p99_s and round(p99_s * 1000), self._judged_moves)

    @property
    def _time_s(self) -> float:
        return now_s() - self._zero_s

    async def _prepare(self) -> Subscriber:
        """As the gateway and the predictor would."""

        async def relocate(queue: Queue) -> Queue:
            raise Unavailable("the queue of results is gone")

        await self._access.topology.add_tenant("default")
        await self._access.topology.declare(_RESULTS)
        for camera in self._cameras:
            await self._access.topology.declare(frame_queue(camera.name, "live"))
        for name in MODELS_S:
            await self._store.put(model := ModelRecord(name=name, source="", sha256=name, options=ModelOptions()))
            for worker in self._workers:
                pair = ModelOnDevice(model.identity, device_name(worker))
                await self._store.put(measured_profile(pair, profile_samples(worker, name), wall_s()))
        results = Subscriber("default/*", [Feed(queue=_RESULTS)], self._access.planes, relocate)
        await results.open()
        return results

    async def _watch(self, tasks: list[asyncio.Task[None]]) -> str | None:
        while self._time_s < JUDGED_S or (self._owed and self._time_s < JUDGED_S + _PATIENCE_S):
            await asyncio.sleep(_STEP_S - self._time_s % _STEP_S + 0.001)
            for task in tasks:
                if task.done():
                    task.result()
            await self._shift()
            await self._store.refresh()
            assignments = self._store.records.of(Assignment)
            if refused := next((each for each in assignments.values() if each.refused), None):
                self._note(f"{refused.name} was refused: {refused.reason}")
                return "refused"
            for assignment in assignments.values():
                self._count_moves(assignment)
            if self._first_shed_s is not None and not self._log:
                break
        return "shed" if self._first_shed_s is not None else "unanswered" if self._owed else None

    async def _shift(self) -> None:
        for worker in self._workers:
            for part, shift in (("link", worker.degrading), ("device", worker.throttling)):
                if (share := shift.at(self._time_s)) == self._shares.get((worker.name, part), 1):
                    continue
                self._shares[worker.name, part] = share
                self._note(f"{worker.name}'s {part} is at {share:.0%} of its speed")
                if part == "link":
                    await self._access.shape(worker.name, worker.mbps * share)
                else:
                    await self._access.control.publish(throttling_of(worker.name), str(share).encode())

    def _count_moves(self, assignment: Assignment) -> None:
        for move in assignment.moves:
            if (assignment.name, move.at) not in self._moves:
                self._moves.add((assignment.name, move.at))
                self._judged_moves += self._time_s > _STEP_S
                self._note(f"{assignment.name} moved from {move.source} to {move.target}: {move.reason}")

    async def _send(self, camera: CameraPlan, opening_s: float) -> None:
        """As the ingest service does, but for the frames that a gate holds back, which have no image."""
        await asyncio.sleep(opening_s - self._time_s)
        await self._store.put(StreamRecord(name=camera.name, spec=camera.spec))
        await self._store.announce()
        queue, planes = frame_queue(camera.name, "live"), self._access.planes
        producer = Producer(camera.name, queue, planes, DirectRunManager(camera.name, queue, planes, lambda: "run"))
        await producer.open()
        for due_s, size in camera.frames(opening_s):
            await asyncio.sleep(due_s - self._time_s)
            if due_s >= 0:
                self._owed[camera.name, producer.sent] = due_s
            await producer.send(bytes(size))

    async def _read(self, results: Subscriber) -> None:
        async for result in results:
            if (due_s := self._owed.pop((result.stream, result.seq), None)) is None:
                continue
            if result.status == OK:
                self._latencies_s.append(self._time_s - due_s)
                continue
            if self._first_shed_s is None:
                self._first_shed_s = due_s
            self._note(f"a frame of {result.stream} was {result.status} on {result.worker}: {result.reason}")

    def _note(self, text: str) -> None:
        if self._log:
            self._log(f"{self._time_s:6.1f} {text}")
