"""The real worker and producers under overload, on virtual time."""

import asyncio
import random
from collections import Counter, defaultdict

import pytest

from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.runtime.producer import Producer
from dualplane.runtime.runs import DirectRegistrar
from dualplane.runtime.store import Store
from dualplane.runtime.timing import now_s
from dualplane.schemas.model_options import ModelOptions
from dualplane.schemas.queues import frame_queue
from dualplane.schemas.records import ModelRecord, StreamRecord
from dualplane.schemas.site import StreamSpec
from dualplane.simulator import site as sites
from dualplane.simulator.checker import History
from dualplane.simulator.clients import RESULTS, Reader
from dualplane.simulator.loop import VirtualLoop

OPTIONS = {"door": {"priority": 1}, "yard": {}, "lane": {}, "shed": {"priority": -1, "min_fps": 2}}
FPS = 30  # Each, and the worker does 67.
OVERLOAD_S, END_S = 40, 60


async def film(process, name, sent_s, fps):
    queue = frame_queue(name, "live")
    producer = Producer(name, queue, process.planes, DirectRegistrar(name, queue, process.planes))
    await asyncio.sleep(3)
    await producer.open()
    while now_s() < END_S:
        sent_s[name, producer.sent] = due_s = now_s()
        await producer.send(b"0")
        await asyncio.sleep(due_s + (1 if due_s < OVERLOAD_S else 3) / fps - now_s())


async def play(site, streams, fps):
    operator, history, sent_s = MemoryControlPlane(site.nats), History(), {}
    await operator.connect()
    await site.broker.add_tenant("default")
    await site.broker.declare(RESULTS)
    await Store(operator).put(ModelRecord(name="model", source="", sha256="", options=ModelOptions()))
    for name, options in streams.items():
        await site.broker.declare(frame_queue(f"default/{name}", "live"))
        await Store(operator).put(StreamRecord(name=f"default/{name}", spec=StreamSpec(model="model", **options)))
        site.start(name, lambda process: film(process, f"default/{process.name}", sent_s, fps))
    site.start("reader", Reader(history).run)
    for name in ("worker-0", "scheduler-0"):
        site.start(name, sites.run_service)
    await asyncio.sleep(END_S + 2)
    await site.close()
    return [
        (each.name.stream, sent_s.pop((each.name.stream, each.name.seq)), each.status) for each in history.seen
    ], sent_s


@pytest.fixture
def outcomes_of(monkeypatch):
    def run(streams, fps):
        loop = VirtualLoop()
        outcomes, unanswered = loop.finish(play(sites.Site(loop, random.Random(0)), streams, fps))
        assert (unanswered, loop.errors) == ({}, [])
        return outcomes

    monkeypatch.setattr(sites, "_BOXES", [("cpu",)])
    return run


def test_streams_slow_down_by_priority_instead_of_all_being_late_and_then_recover(outcomes_of):
    outcomes = outcomes_of(OPTIONS, FPS)
    during = defaultdict(Counter)
    for stream, sent_s, status in outcomes:
        if 10 <= sent_s < OVERLOAD_S:
            during[stream.removeprefix("default/")][status] += 1 / (OVERLOAD_S - 10)
    assert set(during["door"]) == {"ok"}
    assert 1.8 < during["shed"]["ok"] < 2.2
    assert 12 < during["yard"]["ok"] < 20
    assert sum(each["late"] for each in during.values()) < 0.5
    assert {status for _, sent_s, status in outcomes if sent_s > OVERLOAD_S + 10} == {"ok"}


def test_a_stream_with_a_hopeless_deadline_slows_no_other(outcomes_of):
    outcomes = outcomes_of({"door": {}, "yard": {}, "lane": {}, "hasty": {"deadline": 0.002}}, 12)
    assert {status for stream, _, status in outcomes if stream != "default/hasty"} == {"ok"}
    assert "late" in {status for _, _, status in outcomes}
