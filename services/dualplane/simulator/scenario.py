"""One run: a site starts, suffers, heals, and must then answer everything and run every stream again."""

import asyncio
import random
from dataclasses import dataclass

from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.store import Store
from dualplane.runtime.timing import now_s, wait_until
from dualplane.schemas.model_options import ModelOptions
from dualplane.schemas.records import Assignment, ModelRecord, StreamRecord
from dualplane.schemas.site import Delivery, StreamSpec
from dualplane.simulator.checker import History, judge
from dualplane.simulator.clients import RESULTS, Camera, Reader
from dualplane.simulator.faults import Fault, Faults
from dualplane.simulator.loop import VirtualLoop
from dualplane.simulator.site import Site, run_service

_DELIVERIES: tuple[Delivery, ...] = ("lossless", "live")
_SERVICES = {"worker": (2, 2, 3), "scheduler": (1, 2), "migrator": (1,), "predictor": (0, 1, 1, 2)}
_START_S = 1.6
_FAULTS_WITHIN_S = 4.0
_RECOVERY_LIMIT_S = 60.0
_ODDS_OF_PLANNED_ONLY = 0.15
_ODDS_OF_LOSS = 0.25


@dataclass(frozen=True)
class Outcome:
    faults: list[str]
    """Empty if every promise was kept."""
    story: list[str]
    history: History


def simulate(seed: int) -> Outcome:
    loop = VirtualLoop()
    return loop.finish(_play(Site(loop, random.Random(seed))))


async def _play(site: Site) -> Outcome:
    chance, history, operator = site.chance, History(), MemoryControlPlane(site.nats)
    await operator.connect()
    cameras = await _build(site, Store(operator), history)
    faults, planned_only = Faults(site, operator, cameras), chance.random() < _ODDS_OF_PLANNED_ONLY

    async def strike(fault: Fault, after_s: float) -> None:
        await asyncio.sleep(after_s)
        await fault()

    menu = faults.planned() if planned_only else faults.all()
    chosen = chance.choices(menu, k=chance.randint(2, 7))
    await asyncio.gather(*(strike(fault, _START_S + chance.uniform(0, _FAULTS_WITHIN_S)) for fault in chosen))
    lost = await faults.lose_a_worker() if not planned_only and chance.random() < _ODDS_OF_LOSS else None
    stalls = await _settle(Store(operator), lost) or await _recover(cameras, history)
    await site.close()
    visible = _visible_changes(history) if planned_only else []
    return Outcome(judge(history).faults + visible + stalls + site.loop.errors, faults.story, history)


async def _build(site: Site, store: Store, history: History) -> list[Camera]:
    chance, cameras = site.chance, list[Camera]()
    await site.broker.add_tenant("default")
    await site.broker.declare(RESULTS)
    await store.put(ModelRecord(name="model", source="", sha256="", options=ModelOptions()))
    for delivery in (*_DELIVERIES, *chance.choices(_DELIVERIES, k=chance.randrange(2))):
        spec = StreamSpec(model="model", delivery=delivery, fps=chance.choice((2, 4, 8)), track=chance.random() < 0.4)
        stream = StreamRecord(name=f"default/{delivery}-{len(cameras)}", spec=spec)
        cameras.append(Camera(stream, history))
        if delivery == "lossless":
            history.lossless.add(stream.name)
        # Small, so that shedding and back-pressure happen.
        await site.broker.declare(cameras[-1].queue.model_copy(update={"max_messages": chance.choice((4, 64))}))
        await store.put(stream)
    reader = Reader(history)
    site.start("reader", reader.run)
    await reader.ready.wait()
    for role, counts in _SERVICES.items():
        for number in range(chance.choice(counts)):
            site.start(f"{role}-{number}", run_service)
    for number, camera in enumerate(cameras):
        site.start(f"camera-{number}", camera.run)
    return cameras


async def _settle(store: Store, lost: str | None) -> list[str]:
    """Progress: every move ends, and a worker that is lost or drained is left with nothing."""
    give_up_s = now_s() + _RECOVERY_LIMIT_S
    while True:
        await store.refresh()
        stuck = [each for each in store.records.of(Assignment).values() if each.move or (lost and each.worker == lost)]
        if not stuck or now_s() > give_up_s:
            return [f"{each.name} is stuck on {each.worker}" for each in stuck]
        await asyncio.sleep(0.2)


async def _recover(cameras: list[Camera], history: History) -> list[str]:
    """Progress: each stream runs a frame that was sent after the last fault, and then nothing is owed."""
    earlier = set(history.offered)

    def stalled() -> list[str]:
        running = {each.name.stream for each in history.seen if each.status == "ok" and each.name not in earlier}
        return [f"{camera.stream} never ran again" for camera in cameras if camera.stream not in running]

    if not await wait_until(lambda: not stalled(), _RECOVERY_LIMIT_S, 0.2):
        return stalled()
    for camera in cameras:
        camera.stopping = True
    await wait_until(lambda: all(camera.stopped for camera in cameras) and not history.owed(), _RECOVERY_LIMIT_S, 0.2)
    return [f"the producer of {camera.stream} never closed" for camera in cameras if not camera.stopped]


def _visible_changes(history: History) -> list[str]:
    """With only planned moves and faults of the control plane, no stream's one object may change its id."""
    ids = {(each.name.stream, track_id) for each in history.seen for track_id in each.track_ids}
    return [f"a planned move changed a track id: {sorted(ids)}"] if len(ids) > len(dict(ids)) else []
