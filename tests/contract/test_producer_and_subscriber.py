import asyncio

import pytest
from pydantic import ValidationError

from dualplane.runtime.data.plane import Full
from dualplane.runtime.delivery.producer import DirectRunManager, Producer
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.errors import InvalidInput, Refused, Unavailable
from dualplane.schemas.wire.batches import unpack_frames
from dualplane.schemas.wire.frames import Frame
from dualplane.schemas.wire.queues import durable_queue, frame_queue, temporary_queue
from dualplane.schemas.wire.results import Result, ResultBatch
from tests.support.waiting import eventually, take


async def producer_of(data, plane, **changes):
    stream = f"{data.tenant}/cam"
    queue = frame_queue(stream, "lossless").model_copy(update=changes)
    await data.topology.declare(queue)
    producer = Producer(stream, queue, {"one": plane}, DirectRunManager(stream, queue, {"one": plane}))
    await producer.open()
    return producer, queue


async def subscriber_of(data, plane, queue, relocate=None):
    await data.topology.declare(queue)
    subscriber = Subscriber(f"{data.tenant}/*", [Feed(queue=queue)], {"one": plane}, relocate)
    await subscriber.open()
    return subscriber


async def answer(data, *seqs):
    outcomes = [Result(stream=f"{data.tenant}/cam", run="r", seq=seq, status="ok") for seq in seqs]
    await data.client().publish(data.tenant, ["cam"], encode(ResultBatch(outcomes=outcomes)), persistent=True)


async def test_a_producer_carries_on_in_the_same_run_after_losing_its_connection(data):
    plane, got = data.client(), []
    producer, queue = await producer_of(data, plane)
    await producer.send(b"before")
    await plane.close()
    await producer.send(b"after")

    await data.client().consume(queue, lambda delivered: got.append(decode(delivered.body, Frame)))

    await eventually(lambda: len(got) == 2)
    assert [(f.run, f.seq, f.image) for f in got] == [(producer.run, 0, b"before"), (producer.run, 1, b"after")]


async def test_a_send_that_gave_up_on_a_full_queue_leaves_no_hole_and_reuses_no_number(data):
    producer, queue = await producer_of(data, data.client(), max_bytes=1000)
    with pytest.raises(TimeoutError):  # noqa: PT012
        for number in range(200):
            await asyncio.wait_for(producer.send(b"%300d" % number), timeout=1)
    got = []
    consumer = await data.client().consume(queue, got.append)

    async def acknowledge():
        while True:
            await asyncio.sleep(0.05)
            if got and got[-1].tag not in acked:
                acked.add(got[-1].tag)
                await consumer.ack(got[-1].tag)

    acked, acknowledging = set(), asyncio.create_task(acknowledge())
    last = await producer.send(b"%300d" % (number + 1))
    await eventually(lambda: got and decode(got[-1].body, Frame).seq == last)
    acknowledging.cancel()

    frames = {(frame.seq, int(frame.image)) for frame in (decode(each.body, Frame) for each in got)}
    assert frames == {(seq, seq) for seq in range(number + 2)}


async def test_concurrent_sends_share_messages_and_keep_their_order_through_a_full_queue(data):
    producer, queue = await producer_of(data, data.client(), max_bytes=20_000)
    sending = asyncio.gather(*(producer.send(b"%500d" % number) for number in range(300)))
    await eventually(lambda: producer.sent > 64)
    messages = asyncio.Queue()
    consumer = await data.client().consume(queue, messages.put_nowait, prefetch=1)

    batches = []
    while sum(map(len, batches)) < 300:
        delivered = await asyncio.wait_for(messages.get(), timeout=30)
        batches.append(unpack_frames(delivered.body))
        await consumer.ack(delivered.tag)

    assert await sending == list(range(300))
    assert [(frame.seq, int(image)) for batch in batches for frame, image in batch] == [(n, n) for n in range(300)]
    assert len(batches) == 10


async def test_a_bad_or_cancelled_send_costs_those_beside_it_nothing(data):
    producer, queue = await producer_of(data, data.client())
    first, bad, cancelled, last = [
        asyncio.create_task(producer.send(image, captured_at=at))
        for image, at in ((b"first", 1), (b"bad", float("nan")), (b"cancelled", 2), (b"last", 3))
    ]
    cancelled.cancel()
    while not producer.sent:  # noqa: ASYNC110 - the very next turn of the loop is wanted.
        await asyncio.sleep(0)
    first.cancel()  # Its frame has its number, and shares a message with the last.

    assert await last == 1
    with pytest.raises(ValidationError, match="captured_at"):
        await bad
    got = {}
    await data.client().consume(queue, lambda each: got.update((f.seq, image) for f, image in unpack_frames(each.body)))
    await eventually(lambda: got == {0: b"first", 1: b"last"})


async def test_a_second_producer_is_told_why_it_is_refused(data):
    await producer_of(data, data.client())
    with pytest.raises(Refused, match="has another producer"):
        await producer_of(data, data.client())


async def test_a_subscriber_sees_no_repeat_and_no_gap_across_a_lost_connection(data):
    plane = data.client()
    subscriber = await subscriber_of(data, plane, durable_queue(f"{data.tenant}/d", f"{data.tenant}/*"))
    await answer(data, 0, 1, 2)
    await answer(data, 3)
    first = await take(subscriber, 2)
    await plane.close()
    await answer(data, 3, 4)

    assert [result.seq for result in first + await take(subscriber, 3)] == [0, 1, 2, 3, 4]
    await subscriber.close()


async def test_a_subscriber_counts_a_malformed_message_and_reads_on(data):
    subscriber = await subscriber_of(data, data.client(), temporary_queue(f"{data.tenant}/*", "p"))
    await data.client().publish(data.tenant, ["cam"], b"\xc1 nonsense", persistent=False)
    await answer(data, 0)
    assert [result.seq for result in await take(subscriber, 1)] == [0]
    assert subscriber.malformed == 1
    await subscriber.close()


async def test_a_subscriber_whose_queue_expired_gets_another_and_reports_what_it_missed(data):
    old, new = (temporary_queue(f"{data.tenant}/*", nonce) for nonce in ("old", "new"))

    async def relocate(_):
        await data.topology.declare(new)
        await answer(data, 3)
        return new

    subscriber = await subscriber_of(data, data.client(), old, relocate)
    await answer(data, 0)
    await take(subscriber, 1)
    await data.topology.delete(old)

    assert [(r.seq, r.status) for r in await take(subscriber, 3)] == [(1, "dropped"), (2, "dropped"), (3, "ok")]
    await subscriber.close()


async def test_closing_finishes_the_message_under_way_and_gives_up_the_lease(data):
    producer, _ = await producer_of(data, data.client())
    sending = asyncio.gather(*(producer.send(b"%d" % number) for number in range(40)), return_exceptions=True)
    while not producer.sent:  # noqa: ASYNC110 - the very next turn of the loop is wanted.
        await asyncio.sleep(0)
    await producer.aclose()

    answers = await sending
    assert answers[: producer.sent] == list(range(producer.sent))
    assert all(isinstance(each, InvalidInput) for each in answers[producer.sent :])
    await producer_of(data, data.client())


async def test_closing_ends_the_sends_that_wait_for_a_full_queue(data, monkeypatch):
    async def refuse(*_, **__):
        raise Full("the queue is full")

    producer, _ = await producer_of(data, data.client())
    monkeypatch.setattr("dualplane.runtime.delivery.producer._CLOSE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(type(await producer._failover.sender()), "send", refuse)
    sending = asyncio.create_task(producer.send(b"frame"))
    await eventually(lambda: producer.sent)
    await producer.aclose()

    with pytest.raises(Unavailable, match="was closed"):
        await asyncio.wait_for(sending, timeout=10)
    await producer_of(data, data.client())
