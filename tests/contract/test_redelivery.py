"""A durable subscription gives returned messages first, in the order in which they came back."""

import asyncio
import contextlib

import pytest

from dualplane.runtime.data.plane import PREFETCH, Locked
from dualplane.runtime.delivery import redelivery
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.wire.queues import durable_queue
from dualplane.schemas.wire.results import Result, ResultBatch
from tests.support.waiting import eventually, take


class Subscription:
    """A durable subscription, with the test as its workers and its readers."""

    def __init__(self, data):
        self.data, self.plane = data, data.client()
        self.queue = durable_queue(f"{data.tenant}/d", f"{data.tenant}/*")

    async def answer(self, seqs):
        for seq in seqs:
            batch = ResultBatch(outcomes=[Result(stream=f"{self.data.tenant}/cam", run="r", seq=seq, status="ok")])
            await self.plane.publish(self.data.tenant, ["cam"], encode(batch), persistent=True)

    async def take_and_die(self, count, *, acks=()):
        """As a plain client does. Returns the seqs that it got."""
        got = []

        async def attempt():
            with contextlib.suppress(Locked):
                return await self.plane.consume(self.queue, got.append, prefetch=count)

        consumer = await eventually(attempt)
        await eventually(lambda: len(got) >= count)
        for index in acks:
            await consumer.ack(got[index].tag, multiple=False)
        await eventually(lambda: self.waits(consumer.backlog - min(count + len(acks), consumer.backlog)))
        await consumer.close()
        return [decode(each.body, ResultBatch).outcomes[0].seq for each in got[:count]]

    async def waits(self, count):
        return (await self.plane.backlog(self.queue)).waiting == count

    async def reader(self, cursor=()):
        feed = Feed(queue=self.queue, cursor=cursor)
        subscriber = Subscriber(f"{self.data.tenant}/*", [feed], {"one": self.plane}, None)
        await subscriber.open()
        return subscriber


@pytest.fixture
async def subscription(data):
    subscription = Subscription(data)
    await data.topology.declare(subscription.queue)
    return subscription


async def seqs(subscriber, count):
    results = await take(subscriber, count)
    assert {result.status for result in results} == {"ok"}
    return [result.seq for result in results]


async def test_the_broker_gives_returned_results_in_the_order_of_their_return(subscription):
    await subscription.answer(range(12))
    await subscription.take_and_die(10, acks=[5])
    assert await subscription.take_and_die(3) == [0, 1, 2]
    assert await subscription.take_and_die(11) == [3, 4, 6, 7, 8, 9, 10, 0, 1, 2, 11]


async def test_no_result_is_lost_after_a_client_took_a_hundred_and_a_reader_raised_after_three(subscription):
    await subscription.answer(range(100))
    await subscription.take_and_die(100)
    first = await subscription.reader()
    assert await seqs(first, 3) == [0, 1, 2]
    await first.close()
    await subscription.take_and_die(PREFETCH)

    second = await subscription.reader()
    assert await seqs(second, 98) == list(range(2, 100))
    await subscription.answer([100])
    assert await seqs(second, 1) == [100]
    await second.close()


async def test_a_reader_that_closes_amid_returned_results_leaves_the_next_one_exactly_the_rest(subscription):
    await subscription.answer(range(60))
    await subscription.take_and_die(50)
    await subscription.take_and_die(20)
    first = await subscription.reader()
    assert await seqs(first, 25) == list(range(25))
    cursor = first.sequencer.cursor(subscription.data.tenant)
    await first.close(all_handled=True)

    second = await subscription.reader(cursor)
    assert await seqs(second, 35) == list(range(25, 60))
    await second.close()


async def test_past_the_widest_window_results_come_out_of_order_but_all_and_once(subscription, monkeypatch):
    monkeypatch.setattr(redelivery, "MAX_PREFETCH", 40)
    await subscription.answer(range(100))
    await subscription.take_and_die(100)
    await subscription.take_and_die(10)
    reader = await subscription.reader()
    got = await seqs(reader, 100)
    await subscription.answer([100])

    assert got != sorted(got) == list(range(100))
    assert await seqs(reader, 1) == [100]
    await reader.close()


async def test_a_reader_that_has_caught_up_holds_no_more_than_the_usual_window(subscription):
    await subscription.answer(range(50))
    await subscription.take_and_die(50)
    reader = await subscription.reader()
    await seqs(reader, 50)
    await subscription.answer([50])
    assert await seqs(reader, 1) == [50]
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(anext(reader), 0.1)

    await subscription.answer(range(51, 51 + PREFETCH + 8))
    await eventually(lambda: subscription.waits(8))
    assert await seqs(reader, PREFETCH + 8) == list(range(51, 51 + PREFETCH + 8))
    await reader.close()
