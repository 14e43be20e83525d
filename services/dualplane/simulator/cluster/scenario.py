"""One seed's run: a site starts, has faults, recovers, and must then answer every frame and run every stream."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass

from dualplane.gateway.queues.retirement import finish_queue
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.memory.data import MemoryDataPlane
from dualplane.runtime.net.addresses import DEFAULT_BROKER
from dualplane.runtime.service.timing import now_s, wait_until, wall_s
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import Delivery, StreamSpec
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.schemas.wire.queues import frame_queue
from dualplane.schemas.wire.results import OK, Result
from dualplane.simulator.cluster.checker import History, Occurrence, RecordingSpec, SeenResult, judge, occurrences
from dualplane.simulator.cluster.clients import RESULTS, SimulatedCamera, SimulatedReader
from dualplane.simulator.cluster.engine import FOOTAGE_FPS, FOOTAGE_PICTURES, HEIGHT, LINES, WIDTH, ZONES, detection_in
from dualplane.simulator.cluster.faults import RATES, Fault, FaultInjector
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.site import SimulatedSite, run_service
from dualplane.worker.stages.base import OrderedFrame, TrackerInput
from dualplane.worker.stages.plan import OrderedStages

_DELIVERIES: tuple[Delivery, ...] = ("lossless", "live")
_SERVICES = {"worker": (2, 2, 3), "scheduler": (1, 2), "migrator": (1,), "predictor": (0, 1, 1, 2)}
_START_S = 1.6
_FAULTS_WITHIN_S = 4.0
_RECOVERY_LIMIT_S = 60.0
_ODDS_OF_PLANNED_ONLY = 0.15
_ODDS_OF_LOSS = 0.25
_ODDS_OF_RECORDING = 0.4
_ODDS_OF_ZONES = 0.6
_THRESHOLD = 0.3


@dataclass(frozen=True)
class SimulationResult:
    """The promises that one seed broke, the faults that it injected, and what was sent and seen."""

    faults: list[str]
    """Empty if every promise was kept."""
    story: list[str]
    history: History


def simulate(seed: int) -> SimulationResult:
    loop = VirtualLoop()
    return loop.finish(_play(SimulatedSite(loop, random.Random(seed))))


async def _play(site: SimulatedSite) -> SimulationResult:
    rng, history, operator = site.rng, History(), MemoryControlPlane(site.nats)
    await operator.connect()
    store = Store(operator)
    cameras = await _build(site, store, history)
    streams = dict(store.records.of(StreamRecord))
    faults = FaultInjector(site, operator, list(streams), cameras)
    planned_only = rng.random() < _ODDS_OF_PLANNED_ONLY

    async def inject(fault: Fault, after_s: float) -> None:
        await asyncio.sleep(after_s)
        await fault()

    possible = faults.planned() if planned_only else faults.all()
    chosen = rng.choices(possible, k=rng.randint(2, 7))
    await asyncio.gather(*(inject(fault, _START_S + rng.uniform(0, _FAULTS_WITHIN_S)) for fault in chosen))
    lost = await faults.lose_a_worker() if not planned_only and rng.random() < _ODDS_OF_LOSS else None
    stalls = await _settle(store, lost) or await _recover(cameras, history) or await _delete(site, store, history)
    await site.close()
    for name in sorted(history.lossless - faults.rezoned):
        history.undisturbed[name] = _undisturbed_events(history.of(name), streams[name].spec)
    visible = _visible_changes(history) if planned_only else []
    return SimulationResult(judge(history).faults + visible + stalls + site.loop.errors, faults.story, history)


async def _build(site: SimulatedSite, store: Store, history: History) -> list[SimulatedCamera]:
    rng, cameras = site.rng, list[SimulatedCamera]()
    await site.broker.add_tenant("default")
    await site.broker.declare(RESULTS)
    await store.put(ModelRecord(name="model", source="", sha256="", options=ModelOptions()))
    specs = [_spec(rng, delivery) for delivery in _DELIVERIES]
    source = "recording.mp4" if rng.random() < _ODDS_OF_RECORDING else None
    if source or rng.random() < 0.5:
        specs.append(_spec(rng, rng.choice(_DELIVERIES), source))
    for number, spec in enumerate(specs):
        stream = StreamRecord(name=f"default/{spec.delivery}-{number}", spec=spec)
        if spec.source:
            footage = RecordingSpec(FOOTAGE_PICTURES, longest_step=FOOTAGE_FPS // min(RATES))
            history.recordings[stream.name] = None if spec.loops else footage
        else:
            cameras.append(SimulatedCamera(stream, history))
        if spec.delivery == "lossless":
            history.lossless.add(stream.name)
        # Small, so that shedding and back-pressure happen.
        bound = {"max_messages": rng.choice((4, 64))}
        await site.broker.declare(frame_queue(stream.name, spec.delivery).model_copy(update=bound))
        await store.put(stream)
    reader = SimulatedReader(history)
    site.start("reader", reader.run)
    await reader.ready.wait()
    for role, counts in {**_SERVICES, "ingest": (1, 2) if source else (0,)}.items():
        for number in range(rng.choice(counts)):
            site.start(f"{role}-{number}", run_service)
    for number, camera in enumerate(cameras):
        site.start(f"camera-{number}", camera.run)
    return cameras


def _spec(rng: random.Random, delivery: Delivery, source: str | None = None) -> StreamSpec:
    watched, tracked = rng.random() < _ODDS_OF_ZONES, rng.random() < 0.2
    zones, lines = (ZONES, LINES) if watched else ({}, {})
    fps = rng.choice(RATES)
    return StreamSpec(model="model", source=source, delivery=delivery, fps=fps, track=tracked, zones=zones, lines=lines)


async def _settle(store: Store, lost: str | None) -> list[str]:
    """Progress: every move ends, and a worker that is lost or drained is left with nothing."""
    give_up_s = now_s() + _RECOVERY_LIMIT_S
    while True:
        await store.refresh()
        stuck = [each for each in store.records.of(Assignment).values() if each.move or (lost and each.worker == lost)]
        if not stuck or now_s() > give_up_s:
            return [f"{each.name} is stuck on {each.worker}" for each in stuck]
        await asyncio.sleep(0.2)


async def _recover(cameras: list[SimulatedCamera], history: History) -> list[str]:
    """Progress: each stream runs a frame that was sent after the last fault, and then nothing is owed."""
    since = wall_s()

    def stalled() -> list[str]:
        running = {each.name.stream for each in history.seen if each.status == "ok" and (each.captured_at or 0) > since}
        endless = [camera.stream for camera in cameras] + [name for name, end in history.recordings.items() if not end]
        stopped = [f"{name} never ran again" for name in endless if name not in running]
        unfinished = [name for name, end in history.recordings.items() if end and not history.has_ended(name)]
        return stopped + [f"{name} never reached its end" for name in unfinished]

    if not await wait_until(lambda: not stalled(), _RECOVERY_LIMIT_S, 0.2):
        return stalled()
    for camera in cameras:
        camera.stopping = True
    await wait_until(lambda: all(camera.stopped for camera in cameras) and not history.owed(), _RECOVERY_LIMIT_S, 0.2)
    return [f"the producer of {camera.stream} never closed" for camera in cameras if not camera.stopped]


async def _delete(site: SimulatedSite, store: Store, history: History) -> list[str]:
    """Every stream, as the gateway would. That ends their visits."""
    planes, streams = {DEFAULT_BROKER: MemoryDataPlane(site.broker)}, list(store.records.of(StreamRecord).values())
    for stream in streams:
        await store.delete(StreamRecord, stream.name)
    await store.announce()
    for stream in streams:
        queue = frame_queue(stream.name, stream.spec.delivery)
        await finish_queue(planes, stream.name, queue, is_deleted=True)
        await site.broker.delete(queue)
        history.deleted.add(stream.name)
    results = site.broker.find(RESULTS)

    def is_read() -> bool:
        return not (results.ready or any(each.unacked for each in results.consumers.values()))

    return [] if await wait_until(is_read, _RECOVERY_LIMIT_S, 0.05) else ["the reader never caught up"]


def _undisturbed_events(frames: Sequence[SeenResult], spec: StreamSpec) -> list[Occurrence]:
    """The events that a stream's frames give on one worker that nothing ever happens to."""
    stages, again = OrderedStages(Tracking()), []
    for frame in frames:
        result = Result(
            **frame.name._asdict(),
            status=frame.status,
            captured_at=frame.captured_at,
            width=WIDTH,
            height=HEIGHT,
        )
        found = [detection_in(frame.echo)] if frame.status == OK and isinstance(frame.echo, int) else []
        is_last = spec.source is not None and frame is frames[-1]
        stages.run(ordered := OrderedFrame(result, spec, TrackerInput(found, _THRESHOLD), is_last))
        again.append(frame._replace(events=tuple(ordered.result.events)))
    return occurrences(again)


def _visible_changes(history: History) -> list[str]:
    """With only planned moves and faults of the control plane, no stream's one object may change its id."""
    ids = {(each.name.stream, track_id) for each in history.seen for track_id in each.track_ids}
    return [f"a planned move changed a track id: {sorted(ids)}"] if len(ids) > len(dict(ids)) else []
