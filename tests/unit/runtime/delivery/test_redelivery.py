"""Readers that come and go on a broker that returns results in any order, on virtual time."""

import asyncio
import contextlib
import random

import pytest

from dualplane.runtime.delivery import redelivery
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.codec import encode
from dualplane.schemas.wire.queues import durable_queue
from dualplane.schemas.wire.results import SHED_BY_BROKER, SKIPPED, Gap, Result, ResultBatch, RunNotice
from dualplane.simulator.cluster.loop import VirtualLoop

QUEUE = durable_queue("shop/all", "shop/*")
STREAMS = ("shop/a", "shop/b")


def written(chance):
    """What workers send of three runs of each stream, with gaps and repeats; and each frame's true status."""
    messages, truth, clock = [], {}, 0
    for run in "xyz":
        next_seqs = dict.fromkeys(STREAMS, 0)
        messages += [RunNotice(stream=stream, run=run) for stream in STREAMS]
        for _ in range(chance.randint(1, 30)):
            outcomes = []
            for stream in chance.choices(STREAMS, k=chance.randrange(4)):
                first, clock = next_seqs[stream], clock + 1
                seq = first + chance.choice([0, 0, 0, 0, 2])
                if seq > first:
                    reason = chance.choice([SKIPPED, SHED_BY_BROKER])
                    outcomes.append(Gap(stream=stream, run=run, first=first, before=seq, reason=reason))
                outcomes.append(Result(stream=stream, run=run, seq=seq, status="ok", captured_at=clock))
                truth |= {(stream, run, each): "ok" if each == seq else "dropped" for each in range(first, seq + 1)}
                next_seqs[stream] = seq + 1
            messages += [ResultBatch(outcomes=outcomes)] * chance.choice([1, 1, 1, 1, 2])
        messages += [RunNotice(stream=stream, run=run, count=next_seqs[stream]) for stream in STREAMS]
    return messages, truth


async def read(plane, cursor, count, *, crashes):
    subscriber, results = Subscriber("shop/*", [Feed(queue=QUEUE, cursor=cursor)], {"one": plane}, None), []
    await subscriber.open()
    with contextlib.suppress(TimeoutError):
        while len(results) < count:
            results.append(await asyncio.wait_for(anext(subscriber), 60))
    cursor = cursor if crashes else subscriber.sequencer.cursor("shop")
    await subscriber.close(all_handled=not crashes)
    return [((each.stream, each.run, each.seq), each.status) for each in results], cursor


async def story(chance, *, crashes):
    broker = MemoryBroker(disorder=chance)
    plane, (messages, truth), cursor, readings = MemoryDataPlane(broker), written(chance), [], []
    await broker.add_tenant("shop")
    await broker.declare(QUEUE)
    while messages:
        some = chance.randint(1, 60)
        for message in messages[:some]:
            await plane.publish("shop", ["a"], encode(message), persistent=True)
        del messages[:some]
        for _ in range(chance.randrange(4)):
            if chance.random() < 0.4:
                await (await plane.consume(QUEUE, lambda _: None, prefetch=chance.choice([3, 40, 1000]))).close()
            reading, cursor = await read(plane, cursor, chance.randrange(25), crashes=crashes and chance.random() < 0.6)
            readings.append(reading)
    readings.append((await read(plane, cursor, 10_000, crashes=False))[0])
    assert (await plane.backlog(QUEUE)).waiting == 0
    return readings, truth


def stories(*, crashes):
    for seed in range(20):
        yield seed, *VirtualLoop().finish(story(random.Random(seed), crashes=crashes))


@pytest.mark.parametrize("crashes", [False, True])
def test_every_frame_gets_its_true_outcome_and_each_reader_sees_a_stream_in_order(crashes):
    for seed, readings, truth in stories(crashes=crashes):
        seen = [outcome for reading in readings for outcome in reading]
        assert set(seen) == set(truth.items()), seed
        assert crashes or len(seen) == len(truth), seed
        for reading in readings:
            for stream in STREAMS:
                names = [name for name, _ in reading if name[0] == stream]
                assert names == sorted(set(names)), seed


def test_past_the_largest_prefetch_no_result_is_lost_or_called_dropped(monkeypatch):
    monkeypatch.setattr(redelivery, "MAX_PREFETCH", 32)
    for seed, readings, truth in stories(crashes=True):
        seen = {outcome for reading in readings for outcome in reading}
        assert {outcome for outcome in truth.items() if outcome[1] == "ok"} <= seen <= set(truth.items()), seed
