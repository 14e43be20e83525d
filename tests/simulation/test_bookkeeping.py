"""Real schedulers book a worker's counters through a network that loses, delays and repeats."""

import asyncio
import random

import pytest

from dualplane.policy.tenancy.metering import days, total
from dualplane.runtime.control.plane import HEARTBEATS
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.schemas.api.usage import ResourceUsage
from dualplane.schemas.codec import encode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.site import SimulatedSite, run_service


async def work_while_schedulers_fail(site):
    control, done = MemoryControlPlane(site.nats), 0
    await control.connect()

    async def beat(life, frames):
        used = {"shop": ResourceUsage(frames=frames)}
        heartbeat = Heartbeat(role="worker", name="w", host="h", pid=1, started_at=life, used=used)
        await control.publish(HEARTBEATS, encode(heartbeat))
        await asyncio.sleep(0.25)

    for name in ("scheduler-1", "scheduler-2"):
        site.start(name, run_service)
    for life in range(3):
        frames, site.network.fault_rate = 0, 0.2
        for _ in range(40):
            frames += site.rng.randrange(10)
            await beat(life, frames)
            if site.rng.random() < 0.1 and site.living():
                site.rng.choice(site.living()).kill()
        site.network.fault_rate = 0.0
        while not any(process.service for process in site.living()):
            await beat(life, frames)
        for _ in range(2):
            await beat(life, frames)
        done += frames
        await asyncio.sleep(10)
    store = Store(control)
    await store.refresh()
    await site.close()
    return total(tenants["shop"] for tenants in days(store.records).values()).frames, done


@pytest.mark.parametrize("seed", range(8))
def test_every_frame_is_booked_once_across_restarts_of_workers_and_schedulers(seed):
    loop = VirtualLoop()
    booked, done = loop.finish(work_while_schedulers_fail(SimulatedSite(loop, random.Random(seed))))
    assert (booked, loop.errors) == (done, [])
