"""The real services and producers on virtual time. A worker has one CPU, and does 67 frames a second."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.policy.streams.overload import Throttle
from dualplane.runtime.control.store import Store
from dualplane.runtime.delivery.producer import DirectRunManager, Producer
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.names import job_of, tenant_of
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.queues import durable_queue, frame_queue
from dualplane.simulator.cluster import site as sites
from dualplane.simulator.cluster.loop import VirtualLoop
from tests.support.fakes.throttle import NeverThrottles

_FRAME_S = 0.03
WORKER_FPS = 2 / _FRAME_S

_START_S = 3


@dataclass
class Camera:
    name: str
    rate: float | Callable[[float], float]
    """What it sends, whatever it declares."""
    options: dict = field(default_factory=dict)
    added_s: float = 0
    stops_s: float = math.inf
    obeys: bool = True
    """Whether it slows down when it is told to."""
    image: bytes = b"0"


class Outcome(NamedTuple):
    stream: str
    sent_s: float
    seen_s: float
    status: str
    worker: str | None


class Played:
    def __init__(self):
        self.outcomes = []
        self.unanswered = {}
        self.assignments = []
        """As they were at each second."""

    def rates(self, prefix, since_s, until_s):
        """By status, the outcomes a second that were seen in this time."""
        counts = Counter(
            each.status for each in self.outcomes if each.stream.startswith(prefix) and since_s <= each.seen_s < until_s
        )
        return Counter({status: count / (until_s - since_s) for status, count in counts.items()})

    def share(self, prefix, since_s, until_s, workers=1):
        return self.rates(prefix, since_s, until_s)["ok"] / WORKER_FPS / workers

    def statuses(self, prefix, sent_since_s=0):
        return {each.status for each in self.outcomes if each.stream.startswith(prefix) and each.sent_s >= sent_since_s}


def play(cameras, tenants=None, *, workers=1, end_s, drain_s=2, seed=0):
    """`workers` is their number, or the speed of each: a factor, or a function that gives one for each second."""
    loop, played = VirtualLoop(), Played()
    site = sites.SimulatedSite(loop, random.Random(seed), boxes=[("cpu",)])
    speeds = [1] * workers if isinstance(workers, int) else workers
    loop.finish(_play(site, cameras, tenants or {}, speeds, (end_s, drain_s), played))
    assert loop.errors == []
    return played


async def _play(site, cameras, tenants, speeds, times_s, played):
    operator = MemoryControlPlane(site.nats)
    await operator.connect()
    store = Store(operator)
    await store.put(ModelRecord(name="model", source="", sha256="", options=ModelOptions()))
    for name, spec in tenants.items():
        await store.put(TenantRecord(name=name, spec=spec))
    for tenant in sorted({tenant_of(camera.name) for camera in cameras}):
        await site.broker.add_tenant(tenant)
    for pattern in sorted({each.name if job_of(each.name) else f"{tenant_of(each.name)}/*" for each in cameras}):
        await site.broker.declare(durable_queue(pattern, pattern))
        site.start(f"reader of {pattern}", lambda process, pattern=pattern: _read(process, pattern, played))
    for name in (*(f"worker-{number}" for number in range(len(speeds))), "scheduler-0", "migrator-0"):
        site.start(name, sites.run_service)
    for second in range(sum(times_s)):
        for number, speed in enumerate(speeds):
            factor = speed(second) if callable(speed) else speed
            site.processes[f"worker-{number}"].engines[0].warm_s = _FRAME_S / factor
        for camera in (each for each in cameras if each.added_s == second):
            spec = StreamSpec(model="model", **camera.options)
            await site.broker.declare(frame_queue(camera.name, spec.delivery))
            await store.put(StreamRecord(name=camera.name, spec=spec))
            site.start(camera.name, lambda process, camera=camera: _film(process, camera, times_s[0], played))
        await store.announce()
        await store.refresh()
        played.assignments.append(dict(store.records.of(Assignment)))
        await asyncio.sleep(1)
    await site.close()


async def _film(process, camera, end_s, played):
    queue = frame_queue(camera.name, camera.options.get("delivery", "live"))
    run_manager = DirectRunManager(camera.name, queue, process.planes)
    throttle = Throttle if camera.obeys else NeverThrottles
    producer = Producer(camera.name, queue, process.planes, run_manager, throttle=throttle)
    await asyncio.sleep(max(_START_S - now_s(), 0.5))
    await producer.open()
    while (due_s := now_s()) < min(end_s, camera.stops_s):
        if fps := camera.rate(due_s) if callable(camera.rate) else camera.rate:
            played.unanswered[camera.name, producer.sent] = due_s
            await producer.send(camera.image)
        await asyncio.sleep(due_s + 1 / (fps or 10) - now_s())


async def _read(process, pattern, played):
    async def relocate(queue):
        return queue

    subscriber = Subscriber(pattern, [Feed(queue=durable_queue(pattern, pattern))], process.planes, relocate)
    await subscriber.open()
    async for result in subscriber:
        sent_s = played.unanswered.pop((result.stream, result.seq))
        played.outcomes.append(Outcome(result.stream, sent_s, now_s(), result.status, result.worker))
