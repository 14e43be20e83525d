"""Failures of one of two brokers that must cost no event, and that the seeds seldom time so exactly."""

import asyncio
import random
from unittest.mock import AsyncMock

import pytest

from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import brokers_for
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.checkpoint import read_checkpoint
from dualplane.schemas.wire.queues import frame_queue
from dualplane.simulator.cluster import scenario
from dualplane.simulator.cluster.checker import History, judge
from dualplane.simulator.cluster.clients import RESULTS
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.site import SimulatedSite, run_service

STREAM, LIVE = "default/lossless-0", "default/live-0"


@pytest.fixture(autouse=True)
def one_watched_camera(monkeypatch):
    odds = {"_ODDS_OF_ZONES": 1, "_ODDS_OF_RECORDING": 0, "_ODDS_OF_SLOW_LINKS": 0}
    few = {"_DELIVERIES": ("lossless",), "RATES": (8,), "_SERVICES": {"worker": (1,), "scheduler": (1,)}}
    for name, value in (odds | few).items():
        monkeypatch.setattr(scenario, name, value)


def faults_after(script, seed, stream=STREAM):
    async def play():
        history, operator = History(has_two_brokers=True), MemoryControlPlane(site.nats)
        await operator.connect()
        cameras = await scenario._build(site, store := Store(operator), history)
        await script(site, history, *(site.brokers[name] for name in brokers_for(stream, site.brokers)))
        stalls = await scenario._recover(cameras, history) or await scenario._delete(site, store, history)
        await site.close()
        return stalls + [fault for fault in judge(history).faults if stream in fault] + site.loop.errors

    site = SimulatedSite(VirtualLoop(), random.Random(seed), brokers={"a": (), "b": ()})
    return site.loop.finish(play())


async def next_event(history, kind, stream=STREAM):
    def count():
        return sum(event.type == kind for each in history.of(stream) for event in each.events)

    before = count()
    assert await wait_until(lambda: count() > before, 30)


def test_a_visit_that_has_just_begun_outlasts_its_worker_and_its_broker():
    async def script(site, history, first, _):
        await asyncio.sleep(3)
        await next_event(history, "leave")
        await next_event(history, "enter")
        site.loop.freeze(camera := site.processes["camera-0"].callbacks)  # So that no later event is being copied.
        await asyncio.sleep(0.2)
        site.loop.thaw(camera)
        site.processes["worker-0"].kill()
        first.stop()
        await next_event(history, "leave")
        first.start()

    assert [fault for seed in range(3) for fault in faults_after(script, seed)] == []


@pytest.mark.parametrize("waits_on_both", [False, True])
def test_a_new_owner_goes_on_from_the_latest_tracks_of_either_broker(waits_on_both):
    async def script(site, history, first, second):
        second.stop()
        await next_event(history, "leave")
        await next_event(history, "enter")
        site.processes["worker-0"].kill(restart=False)
        second.start()
        await asyncio.sleep(3 * waits_on_both)
        first.stop()
        await asyncio.sleep(3)
        first.start()
        site.start("worker-0", run_service)
        if not waits_on_both:  # Its checkpoint then comes last.
            first.links[0].cut()
            await wait_until(lambda: leases(second), 30, 0.001)
            await asyncio.sleep(0.2)
            first.links[0].mend()

    def leases(broker):
        return broker.queues.find(frame_queue(STREAM, "lossless")).consumers

    assert [fault for seed in range(3) for fault in faults_after(script, seed)] == []


@pytest.mark.parametrize("delivery", ["lossless", "live"])
def test_an_event_whose_save_was_never_confirmed_is_not_given_again_when_its_broker_returns(monkeypatch, delivery):
    monkeypatch.setattr(scenario, "_DELIVERIES", (delivery,))
    stream = f"default/{delivery}-0"

    async def script(site, history, first, _):
        def holds_an_enter():
            unsent = read_checkpoint(first.queues.find(frame_queue(stream, delivery)).checkpoint).unsent
            return any(event.type == "enter" for result in unsent for event in getattr(result, "events", ()))

        await next_event(history, "leave", stream)
        assert await wait_until(holds_an_enter, 30, 0.0005)
        first.stop()
        await next_event(history, "leave", stream)
        first.start()

    assert [fault for seed in range(3) for fault in faults_after(script, seed, stream)] == []


def test_live_events_that_waited_on_a_failed_broker_come_when_it_returns(monkeypatch):
    monkeypatch.setattr(scenario, "_DELIVERIES", ("live",))

    async def script(site, history, first, _):
        def holds_an_enter():
            return any(b"enter" in message.body for message in first.queues.find(RESULTS).ready)

        await next_event(history, "leave", LIVE)
        (reader := site.processes["reader"].data).cut()
        for lease in [*first.queues.find(RESULTS).consumers]:  # So that what comes stays in the queue.
            lease.end()
        assert await wait_until(holds_an_enter, 30)
        await asyncio.sleep(0.05)
        first.stop()
        reader.reconnect()
        await next_event(history, "leave", LIVE)
        first.start()
        assert await wait_until(lambda: history.recovered, 30)

    assert [fault for seed in range(3) for fault in faults_after(script, seed, LIVE)] == []


def test_a_broker_that_cannot_save_does_not_hold_up_the_frames_of_the_other(monkeypatch):
    """As under a disk alarm, which stalls whoever publishes and ends no lease."""

    async def script(site, history, first, _):
        async def stall(*_):
            stalled.set()
            await asyncio.sleep(5)
            raise Unavailable("the broker did not answer")

        stalled, name = asyncio.Event(), brokers_for(STREAM, site.brokers)[0]
        worker, camera = site.processes["worker-0"], site.processes["camera-0"]
        await next_event(history, "leave")
        with monkeypatch.context() as alarm:
            alarm.setattr(worker.planes[name], "save_checkpoint", stall)
            alarm.setattr(camera.planes[name], "produce", AsyncMock(side_effect=Unavailable("it is stalled")))
            await stalled.wait()
            await asyncio.sleep(1)
            first.queues.find(frame_queue(STREAM, "lossless")).producer.end()
            await asyncio.sleep(2)
            site.loop.freeze(camera.callbacks)  # So that no new frame prompts the worker.
            await asyncio.sleep(3)
            went_on.append(any(each.leg for each in history.of(STREAM)))
            site.loop.thaw(camera.callbacks)

    went_on = []
    assert faults_after(script, 0) == []
    assert went_on == [True]
