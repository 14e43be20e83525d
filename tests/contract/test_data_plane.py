import asyncio
import contextlib
import itertools

import pytest

from dualplane.runtime.data.plane import PREFETCH, Binding, Full, Locked, Missing, QueueContents
from dualplane.runtime.service.timing import cancel_all
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import routing_key
from dualplane.schemas.wire.queues import durable_queue, frame_queue, temporary_queue
from tests.support.brokers.queues import consume_soon, declared, fill, frames, numbers, read_all
from tests.support.waiting import eventually

both_deliveries = pytest.mark.parametrize("delivery", ["live", "lossless"])


@both_deliveries
async def test_frames_arrive_in_order(data, delivery):
    queue = await frames(data, delivery, 60)
    assert await read_all(data.client(), queue, 60) == numbers(60)


@both_deliveries
async def test_a_consumer_holds_no_more_than_the_prefetch(data, delivery):
    queue, plane = await frames(data, delivery, PREFETCH + 10), data.client()
    _, got = await consume_soon(plane, queue)
    await eventually(lambda: len(got) >= PREFETCH)
    assert await plane.backlog(queue) == (10, True)


@both_deliveries
async def test_a_second_consumer_is_refused_and_the_first_is_unharmed(data, delivery):
    queue = await frames(data, delivery)
    first, got = await consume_soon(data.client(), queue)
    with pytest.raises(Locked):
        await data.client().consume(queue, got.append)
    await (await data.client().produce(queue)).send(b"still mine")
    await eventually(lambda: got)
    assert not first.lost.is_set()


async def test_many_refusals_at_once_cost_no_other_lease(data):
    """As for the target of a drain. There are more of them than the 2,047 channel numbers of a connection."""
    theirs, plane = await frames(data, "live"), data.client()
    await consume_soon(data.client(), theirs)
    ours, _ = await consume_soon(plane, await declared(data, frame_queue(f"{data.tenant}/ours", "live")))

    async def keep_trying():
        for _ in range(55):
            with pytest.raises(Locked):
                await plane.consume(theirs, print)

    await asyncio.gather(*(keep_trying() for _ in range(40)))
    assert not ours.lost.is_set()


async def test_a_call_that_is_cancelled_as_it_is_refused_costs_no_other_lease(data):
    theirs, plane = await frames(data, "live"), data.client()
    await consume_soon(data.client(), theirs)
    ours, _ = await consume_soon(plane, await declared(data, frame_queue(f"{data.tenant}/ours", "live")))
    for turns in list(range(12)) * 10:  # So that some are cancelled at each step.
        trying = asyncio.create_task(plane.consume(theirs, print))
        for _ in range(turns):
            await asyncio.sleep(0.0001)
        await cancel_all([trying])
    await plane.backlog(theirs)
    assert not ours.lost.is_set()


@both_deliveries
@pytest.mark.parametrize("ending", ["channel", "connection"])
async def test_unacknowledged_frames_go_to_the_next_consumer_first_and_in_order(data, delivery, ending):
    queue = await frames(data, delivery, 60)
    for owner in range(3):
        plane = data.client()
        consumer, got = await consume_soon(plane, queue)
        await eventually(lambda got=got: len(got) >= PREFETCH)
        assert [delivered.body for delivered in got[:PREFETCH]] == numbers(5 * owner, 5 * owner + PREFETCH)
        await consumer.ack(got[4].tag)
        await eventually(lambda got=got: len(got) == PREFETCH + 5)
        await (consumer if ending == "channel" else plane).close()
        await eventually(consumer.lost.is_set)
    assert await read_all(data.client(), queue, 45) == numbers(15, 60)


@both_deliveries
async def test_the_last_note_stays_until_a_consumer_that_holds_the_lease_replaces_it(data, delivery):
    queue, plane = await frames(data, delivery, 2), data.client()
    notes, returns = [], []
    assert await plane.read_checkpoint(queue) is None
    await plane.save_checkpoint(queue, b"first")
    for left in ([b"old", b"new"], [], [b"withdrawn", b""], []):
        consumer, got = await consume_soon(plane, queue)
        await eventually(lambda got=got: len(got) == 2)
        notes.append((consumer.checkpoint, consumer.backlog))
        returns.append(got[0].returns)
        for note in left:
            await consumer.save_checkpoint(note)
        with pytest.raises(Locked):
            await data.client().consume(queue, print)
        await consumer.close()
        with pytest.raises(Unavailable):
            await consumer.save_checkpoint(b"too late")
        assert await plane.read_checkpoint(queue) == (left[-1] or None if left else notes[-1][0])
    waiting = 2 if delivery == "live" else 0
    assert notes == [(note, waiting) for note in (b"first", b"new", b"new", None)]
    assert returns == ([0, 1, 1, 1] if delivery == "live" else [0, 1, 2, 3])


async def test_a_lossless_frame_outlasts_more_owners_than_the_default_delivery_limit(data):
    queue, plane = await frames(data, "lossless", 1), data.client()
    for _ in range(25):
        consumer, got = await consume_soon(plane, queue)
        await eventually(lambda got=got: got)
        await consumer.close()
    assert await read_all(plane, queue, 1) == [b"0"]


@both_deliveries
async def test_a_second_producer_is_refused_until_the_first_closes(data, delivery):
    queue, rival = await frames(data, delivery), data.client()
    first = await data.client().produce(queue)
    with pytest.raises(Locked):
        await rival.produce(queue)
    await (await rival.produce(queue, exclusive=False)).send(b"shared")
    await first.close()
    await (await rival.produce(queue)).send(b"mine")
    assert await read_all(rival, queue, 2) == [b"shared", b"mine"]


async def test_a_full_live_queue_sheds_its_oldest(data):
    queue = await frames(data, "live", 10, max_messages=4)
    assert await read_all(data.client(), queue, 4) == numbers(6, 10)


async def test_a_full_lossless_queue_refuses_and_keeps_what_it_accepted(data):
    queue = await frames(data, "lossless", max_bytes=500)
    sender = await data.client().produce(queue)
    accepted = await fill(sender.send)
    assert len(accepted) >= 5
    assert await read_all(data.client(), queue, len(accepted)) == accepted

    async def is_taken():
        with contextlib.suppress(Full):
            return await sender.send(b"room again") is None

    await eventually(is_taken)


@both_deliveries
async def test_deleting_a_queue_ends_its_leases_and_nothing_more_is_accepted(data, delivery):
    queue, plane = await frames(data, delivery), data.client()
    consumer, _ = await consume_soon(plane, queue)
    holder, guest = await plane.produce(queue), await plane.produce(queue, exclusive=False)

    await data.topology.delete(queue)

    await eventually(lambda: consumer.lost.is_set() and holder.lost.is_set())
    for attempt in (guest.send(b"lost"), plane.produce(queue), plane.consume(queue, print), plane.backlog(queue)):
        with pytest.raises(Missing):
            await attempt


async def test_one_results_message_reaches_each_matching_queue_once(data):
    tenant, plane = data.tenant, data.client()
    wanted = {"*": 2, "a.b": 1, "c #": 2, "a": 1, "c*": 2, "~*": 2}
    queues = {
        pattern: await declared(data, temporary_queue(f"{tenant}/{pattern}", str(index)))
        for index, pattern in enumerate(wanted)
    }
    for streams in (["a.b", "c #"], ["c #", "a", "~one"], ["~two"]):
        keys = [routing_key(f"{tenant}/{name}") for name in streams]
        await plane.publish(tenant, keys, b"batch", persistent=False)
    assert {pattern: (await plane.backlog(queue)).waiting for pattern, queue in queues.items()} == wanted


async def test_a_queue_with_bindings_of_its_own_gets_only_their_results(data):
    tenant, plane = data.tenant, data.client()
    queue, frames_of = durable_queue(f"{tenant}/d", f"{tenant}/a*"), frame_queue(f"{tenant}/a #.ü", "live")
    first, second = (Binding(queue.name, routing_key(f"{tenant}/{name}")) for name in ("a.1", "a #.ü"))
    with pytest.raises(Missing):
        await data.topology.declare(frames_of, [second])
    assert await data.topology.missing_queues(tenant, [frames_of]) == [frames_of]

    await data.topology.declare(queue, [first])
    await data.topology.declare(frames_of, [second])
    assert await data.topology.bindings(tenant) == [{first, second}]
    for keys in ([first.key], ["b"], ["b", second.key]):
        await plane.publish(tenant, keys, keys[-1].encode(), persistent=True)
    await data.topology.rebind(tenant, add=[Binding(queue.name, "b")], remove=[first, Binding(queue.name, "*")])
    for key in (first.key, "b"):
        await plane.publish(tenant, [key], key.encode(), persistent=True)
    assert await read_all(plane, queue, 3) == [first.key.encode(), second.key.encode(), b"b"]

    await data.topology.delete(queue)
    assert await data.topology.bindings(tenant) == [set()]


async def test_a_queue_tells_how_many_messages_wait_and_whether_it_has_a_consumer(data):
    queue, plane = await declared(data, durable_queue(f"{data.tenant}/d", f"{data.tenant}/*")), data.client()
    assert await data.topology.contents(queue) == [QueueContents(0, 0, queue.max_bytes)]
    for body in numbers(PREFETCH + 3):
        await plane.publish(data.tenant, ["cam"], body, persistent=True)

    async def tells(waiting, has_consumer):
        [contents] = await data.topology.contents(queue)
        return (contents.waiting, contents.has_consumer) == (waiting, has_consumer)

    await eventually(lambda: tells(PREFETCH + 3, False))
    await consume_soon(plane, queue)
    await eventually(lambda: tells(3, True))


async def test_a_full_durable_subscription_refuses_while_others_still_get_the_message(data):
    tenant, plane = data.tenant, data.client()
    slow = await declared(data, durable_queue(f"{tenant}/slow", f"{tenant}/*"), max_bytes=500)
    other = await declared(data, temporary_queue(f"{tenant}/*", "other"))
    accepted = await fill(lambda body: plane.publish(tenant, ["cam"], body, persistent=True))
    assert await plane.backlog(other) == (len(accepted) + 1, False)

    roomy = await declared(data, durable_queue(f"{tenant}/roomy", f"{tenant}/*"))
    assert await plane.offer(tenant, [roomy.name, slow.name, "gone"], b"x" * 200) == {slow.name}
    assert [(await plane.backlog(each)).waiting for each in (roomy, other)] == [1, len(accepted) + 1]


async def test_results_that_nobody_wants_are_no_error_but_an_unknown_tenant_is(data):
    plane = data.client()
    await plane.ping()
    await plane.publish(data.tenant, ["cam"], b"", persistent=True)
    with pytest.raises(Missing):
        await plane.publish("nobody", ["cam"], b"", persistent=True)


async def test_declaring_again_keeps_the_frames_and_absent_names_what_is_not_there(data):
    there, gone = await frames(data, "lossless", 3), frame_queue(f"{data.tenant}/gone", "live")
    await data.topology.add_tenant(data.tenant)
    await data.topology.declare(there)
    assert await data.topology.missing_queues(data.tenant, [there, gone]) == [gone]
    assert await data.client().backlog(there) == (3, False)
    with pytest.raises(Missing):
        await data.topology.missing_queues("nobody", [])


@both_deliveries
async def test_the_consumers_advice_reaches_the_producer_once(data, delivery):
    queue = await frames(data, delivery)
    sender, consumer = await data.client().produce(queue), await data.client().consume(queue, lambda _: None)
    assert sender.take_feedback() is None
    await consumer.send_feedback(b"slower")
    assert await eventually(sender.take_feedback) == b"slower"
    assert sender.take_feedback() is None


@pytest.mark.parametrize("key", ["*", "cam"])
async def test_deleting_a_durable_subscription_does_not_cut_off_who_publishes_to_it(data, key):
    queue, plane = durable_queue(f"{data.tenant}/brief", f"{data.tenant}/c*"), data.client()
    await data.topology.declare(queue, [Binding(queue.name, key)])
    await plane.publish(data.tenant, ["cam"], b"results", persistent=True)
    deleting = asyncio.create_task(data.topology.delete(queue))
    while not deleting.done():
        with contextlib.suppress(Full):
            await plane.publish(data.tenant, ["cam"], b"results", persistent=True)
        await asyncio.sleep(0)
    await deleting
    with pytest.raises(Missing):
        await plane.backlog(queue)


async def test_taking_a_lease_ends_at_whatever_step_it_is_cancelled(data):
    """A task that ran on, or got another error, would retry for ever and keep the lease from its successor."""
    queue = await declared(data, durable_queue(f"{data.tenant}/d", f"{data.tenant}/*"))

    async def take(plane):
        await plane.backlog(queue)
        consumer, _ = await consume_soon(plane, queue)
        await consumer.close()

    plane = data.client()
    for steps in itertools.count():
        task = asyncio.create_task(take(plane))
        for _ in range(steps):
            await asyncio.wait([task], timeout=0.0001)
        if task.done():
            break
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), steps
    assert (task.result(), steps > 0) == (None, True)
