"""One seed's run: a site starts, has faults, recovers, and must then answer every frame and run every stream."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass

from dualplane.gateway.queues.retirement import finish_queue
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, MultiBrokerTopology
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.memory.data import MemoryDataPlane
from dualplane.runtime.service.timing import now_s, wait_until, wall_s
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import Delivery, StreamSpec
from dualplane.schemas.wire.checkpoint import Tracking
from dualplane.schemas.wire.queues import frame_queue
from dualplane.schemas.wire.results import OK, Result
from dualplane.simulator.cluster.checker import History, Occurrence, RecordingSpec, SeenResult, judge, occurrences
from dualplane.simulator.cluster.clients import RESULTS, SimulatedCamera, SimulatedReader
from dualplane.simulator.cluster.engine import (
    FOOTAGE_FPS,
    FOOTAGE_PICTURES,
    HEIGHT,
    LINES,
    WIDTH,
    ZONES,
    SimulatedDevice,
    detection_in,
)
from dualplane.simulator.cluster.faults import RATES, Fault, FaultInjector
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.network import NetworkLink
from dualplane.simulator.cluster.site import Program, SimulatedHost, SimulatedSite, run_service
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
_ODDS_OF_TWO_BROKERS = 0.3
_ODDS_OF_BROKER_ONLY = 0.4
_ODDS_OF_SLOW_LINKS = 0.4
_ODDS_OF_OVERSTATING = 0.3
_LINKS_MBPS = (5, 20)
_FRAME_BYTES = (10_000, 60_000)
_THRESHOLD = 0.3


@dataclass(frozen=True)
class SimulationResult:
    """The promises that one seed broke, the faults that it injected, and what was sent and seen."""

    faults: list[str]
    """Empty if every promise was kept."""
    story: list[str]
    history: History


def simulate(seed: int) -> SimulationResult:
    loop, rng = VirtualLoop(), random.Random(seed)
    brokers = {"a": (), "b": ()} if rng.random() < _ODDS_OF_TWO_BROKERS else None
    return loop.finish(_play(SimulatedSite(loop, rng, brokers=brokers)))


async def _play(site: SimulatedSite) -> SimulationResult:
    rng, history, operator = site.rng, History(has_two_brokers=len(site.brokers) > 1), MemoryControlPlane(site.nats)
    await operator.connect()
    store = Store(operator)
    cameras = await _build(site, store, history)
    streams = dict(store.records.of(StreamRecord))
    faults = FaultInjector(site, operator, list(streams), cameras)
    planned_only = rng.random() < _ODDS_OF_PLANNED_ONLY
    broker_only = history.has_two_brokers and not planned_only and rng.random() < _ODDS_OF_BROKER_ONLY
    may_lose = not (planned_only or broker_only)

    async def inject(fault: Fault, after_s: float) -> None:
        await asyncio.sleep(after_s)
        await fault()

    possible = faults.planned() if planned_only else faults.harmless() if broker_only else faults.all()
    chosen = rng.choices(possible, k=rng.randint(2, 7))
    if history.has_two_brokers and (broker_only or (may_lose and rng.random() < 0.5)):
        chosen.append(faults.restart_broker)
    await asyncio.gather(*(inject(fault, _START_S + rng.uniform(0, _FAULTS_WITHIN_S)) for fault in chosen))
    lost = await faults.lose_a_worker() if may_lose and rng.random() < _ODDS_OF_LOSS else None
    if may_lose and rng.random() < _ODDS_OF_LOSS:
        faults.lose_a_lane()
    stalls = await _settle(store, lost)
    if history.has_two_brokers and may_lose and rng.random() < _ODDS_OF_LOSS:
        with faults.broker_lost():
            stalls = stalls or await _run_again([camera.stream for camera in cameras], history)
    has_more = lost is not None or not set(chosen) <= {*faults.harmless(), faults.restart_broker}
    has_more |= any(name.startswith("worker") for name in site.deaths)  # A very slow one counts as hung.
    history.has_double_failure = history.has_two_brokers and faults.broker_losses + has_more > 1
    stalls = stalls or await _recover(cameras, history) or await _delete(site, store, history)
    await site.close()
    for name in sorted(history.lossless - faults.rezoned):
        history.undisturbed[name] = _undisturbed_events(_not_overtaken(history, name), streams[name].spec)
    visible = _visible_changes(history) if planned_only else []
    return SimulationResult(judge(history).faults + visible + stalls + site.loop.errors, faults.story, history)


async def _build(site: SimulatedSite, store: Store, history: History) -> list[SimulatedCamera]:
    rng, cameras = site.rng, list[SimulatedCamera]()
    topology, has_slow_links = _topology(site), rng.random() < _ODDS_OF_SLOW_LINKS

    def start(name: str, program: Program) -> None:
        site.start(name, program, _host_with_lanes(site) if has_slow_links else None)

    await topology.add_tenant("default")
    await topology.declare(RESULTS)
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
            cameras.append(SimulatedCamera(stream, history, rng.choice(_FRAME_BYTES) if has_slow_links else 0))
        if spec.delivery == "lossless":
            history.lossless.add(stream.name)
        # Small, so that shedding and back-pressure happen.
        bound = {"max_messages": rng.choice((4, 64))}
        await topology.declare(frame_queue(stream.name, spec.delivery).model_copy(update=bound))
        await store.put(stream)
    reader = SimulatedReader(history)
    start("reader", reader.run)
    await reader.ready.wait()
    for role, counts in {**_SERVICES, "ingest": (1, 2) if source else (0,)}.items():
        for number in range(rng.choice(counts)):
            start(f"{role}-{number}", run_service)
    for number, camera in enumerate(cameras):
        start(f"camera-{number}", camera.run)
    return cameras


def _planes(site: SimulatedSite) -> DataPlanes:
    """The gateway's, which no fault reaches."""
    return {name: MemoryDataPlane(broker.queues) for name, broker in site.brokers.items()}


def _topology(site: SimulatedSite) -> Topology:
    return MultiBrokerTopology({name: broker.queues for name, broker in site.brokers.items()}, _planes(site))


def _host_with_lanes(site: SimulatedSite) -> SimulatedHost:
    rng, links = site.rng, []
    for _ in range(rng.choice((1, 2))):
        stated_mbps = 1000 if rng.random() < _ODDS_OF_OVERSTATING else None
        links.append(NetworkLink(rng.choice(_LINKS_MBPS), stated_mbps=stated_mbps, connections=rng.choice((1, 1, 2))))
    return SimulatedHost(links, list(map(SimulatedDevice, rng.choice(site.boxes))))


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


async def _run_again(streams: list[str], history: History) -> list[str]:
    """Progress: each of these streams runs a frame that is sent from now on."""
    since = wall_s()

    def stopped() -> list[str]:
        running = {each.name.stream for each in history.seen if each.status == "ok" and (each.captured_at or 0) > since}
        return [f"{name} never ran again" for name in streams if name not in running]

    await wait_until(lambda: not stopped(), _RECOVERY_LIMIT_S, 0.2)
    return stopped()


async def _recover(cameras: list[SimulatedCamera], history: History) -> list[str]:
    """Progress: each stream runs again or reaches its end, and then nothing is owed."""
    endless = [camera.stream for camera in cameras] + [name for name, end in history.recordings.items() if not end]
    finite = [name for name, end in history.recordings.items() if end]
    if stopped := await _run_again(endless, history):
        return stopped
    if not await wait_until(lambda: all(map(history.has_ended, finite)), _RECOVERY_LIMIT_S, 0.2):
        return [f"{name} never reached its end" for name in finite if not history.has_ended(name)]
    for camera in cameras:
        camera.stopping = True
    await wait_until(lambda: all(camera.stopped for camera in cameras) and not history.owed(), _RECOVERY_LIMIT_S, 0.2)
    return [f"the producer of {camera.stream} never closed" for camera in cameras if not camera.stopped]


async def _delete(site: SimulatedSite, store: Store, history: History) -> list[str]:
    """Every stream, as the gateway would. That ends their visits."""
    planes, streams = _planes(site), list(store.records.of(StreamRecord).values())
    for stream in streams:
        await store.delete(StreamRecord, stream.name)
    await store.announce()
    for stream in streams:
        queue = frame_queue(stream.name, stream.spec.delivery)
        await finish_queue(planes, stream.name, queue, is_deleted=True)
        await _topology(site).delete(queue)
        history.deleted.add(stream.name)
    results = [broker.queues.find(RESULTS) for broker in site.brokers.values()]

    def is_read() -> bool:
        return not any(queue.ready or any(each.unacked for each in queue.consumers.values()) for queue in results)

    return [] if await wait_until(is_read, _RECOVERY_LIMIT_S, 0.05) else ["the reader never caught up"]


def _not_overtaken(history: History, stream: str) -> list[SeenResult]:
    """Frames that waited on one broker while later ones ran through the other get no tracks, and so no events."""
    frames = history.of(stream)
    if not history.has_two_brokers or not frames:
        return frames
    last_leg = (frames[-1].name.run, frames[-1].leg)
    return [each for each in frames if each.track_ids or (each.name.run, each.leg) == last_leg]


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
