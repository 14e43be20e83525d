"""Services that have slowed down still notice a death as soon, and take no pause for one."""

import asyncio
import random

import pytest

from dualplane.runtime.control.plane import HEARTBEATS
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.service.timing import now_s, wait_until
from dualplane.schemas.codec import decode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.site import SimulatedSite, run_service

STEADY_S = {"scheduler": 0.5, "worker": 0.5, "ingest": 1.0, "migrator": 1.0, "predictor": 1.0}


def on_a_steady_site(story, seed=0):
    loop = VirtualLoop()
    site = SimulatedSite(loop, random.Random(seed))

    async def run():
        for name in STEADY_S:
            site.start(name, run_service)
        await asyncio.sleep(20 + site.rng.random())
        try:
            return await story(site)
        finally:
            await site.close()

    outcome = loop.finish(run())
    assert loop.errors == []
    return outcome


def is_dead(site, observer="scheduler"):
    return site.processes[observer].service._membership.is_dead("worker", "worker")


def test_all_slow_down_and_a_change_on_a_worker_quickens_those_who_follow_it_for_a_while():
    async def story(site):
        heard, control = [], MemoryControlPlane(site.nats)
        await control.connect()
        await control.subscribe(HEARTBEATS, lambda data: heard.append(decode(data, Heartbeat)))
        site.processes["worker"].service.heartbeat_now()
        await asyncio.sleep(5)
        quick = {each.name for each in heard if each.period_s == 0.25}
        heard.clear()
        await asyncio.sleep(10)
        return quick, {name: 10 / sum(each.name == name for each in heard) for name in STEADY_S}

    quick, periods_s = on_a_steady_site(story)
    assert quick == {"worker", "scheduler", "migrator", "predictor"}
    assert periods_s == pytest.approx(STEADY_S, rel=0.11)


@pytest.mark.parametrize("observer", ["scheduler", "migrator"])
@pytest.mark.parametrize("seed", range(5))
def test_a_death_shows_within_a_second_and_a_half(seed, observer):
    async def story(site):
        site.processes["worker"].kill(restart=False)
        killed_s = now_s()
        await wait_until(lambda: is_dead(site, observer), 10, poll_s=0.01)
        return now_s() - killed_s

    assert 0.95 < on_a_steady_site(story, seed) < 1.55


@pytest.mark.parametrize(("paused", "pause_s"), [("worker", 0.95), ("scheduler", 0.95), ("scheduler", 3.0)])
@pytest.mark.parametrize("seed", range(5))
def test_a_pause_is_no_death(seed, paused, pause_s):
    async def story(site):
        callbacks = site.processes[paused].callbacks
        site.loop.freeze(callbacks)
        site.loop.call_later(pause_s, site.loop.thaw, callbacks)
        return await wait_until(lambda: is_dead(site), 10, poll_s=0.005)

    assert not on_a_steady_site(story, seed)
