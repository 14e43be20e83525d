import contextlib

from dualplane.runtime.data.plane import PREFETCH, Full
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import QueueLimit, durable_queue, frame_queue, selection_queue, temporary_queue
from tests.support.brokers.queues import consume_soon, declared, fill, frames, numbers, read_all
from tests.support.waiting import eventually


async def holds(plane, queue, count):
    async def check():
        return (await plane.backlog(queue)).waiting == count

    return await eventually(check)


async def test_a_lowered_cap_refuses_lossless_frames_and_discards_none_until_it_is_lifted(data):
    queue, plane = await frames(data, "lossless", 40), data.client()
    sender = await plane.produce(queue)
    await data.topology.cap(data.tenant, "standing", QueueLimit(10))
    accepted = await fill(sender.send)
    assert (await data.topology.caps())[0][data.tenant, "standing"] == QueueLimit(10)

    await data.topology.cap(data.tenant, "standing", None)

    async def is_taken():
        with contextlib.suppress(Full):
            return await sender.send(b"room again") is None

    await eventually(is_taken)
    expected = [*numbers(40), *accepted, b"room again"]
    assert await read_all(plane, queue, len(expected)) == expected
    assert (data.tenant, "standing") not in (await data.topology.caps())[0]


async def test_lossless_frames_that_return_to_a_queue_above_its_cap_are_kept_in_order(data):
    queue, plane = await frames(data, "lossless", 40), data.client()
    for owner in range(22):  # More than RabbitMQ 4's own delivery limit, which a policy must not bring back.
        consumer, got = await consume_soon(plane, queue)
        await eventually(lambda got=got: len(got) == PREFETCH)
        if owner == 0:
            await data.topology.cap(data.tenant, "standing", QueueLimit(10))
        assert not consumer.lost.is_set()
        await consumer.close()
    assert await read_all(plane, queue, 40) == numbers(40)


async def test_a_cap_sheds_the_oldest_live_frames_of_old_and_new_queues_and_spares_a_note(data):
    old, plane = await frames(data, "live", 10), data.client()
    await data.topology.cap(data.tenant, "standing", QueueLimit(4))
    await holds(plane, old, 4)
    new = await declared(data, frame_queue(f"{data.tenant}/new", "live"))
    sender = await plane.produce(new)
    for body in numbers(10):
        await sender.send(body)
    assert [await read_all(plane, queue, 4) for queue in (old, new)] == [numbers(6, 10)] * 2

    consumer, _ = await consume_soon(plane, old)
    await consumer.save_checkpoint(b"longer than the cap")
    await consumer.close()
    assert (await consume_soon(plane, old))[0].checkpoint == b"longer than the cap"


async def test_each_group_of_results_queues_has_its_own_cap(data):
    tenant, plane = data.tenant, data.client()
    await data.topology.cap(tenant, "standing", QueueLimit(500))
    await data.topology.cap(tenant, "passing", QueueLimit(200))
    durable = await declared(data, durable_queue(f"{tenant}/d", f"{tenant}/*"))
    output = await declared(data, selection_queue(f"{tenant}/o", Selection(pattern=f"{tenant}/*", send="results")))
    passing = await declared(data, temporary_queue(f"{tenant}/*", "p"))

    accepted = await fill(lambda body: plane.publish(tenant, ["cam"], body, persistent=True))

    assert len(accepted) >= 5
    await holds(plane, output, 5)
    await holds(plane, passing, 2)
    assert await read_all(plane, durable, len(accepted)) == accepted
    assert await data.topology.count_temporary_queues(tenant) == 1


async def test_each_kind_of_standing_queue_can_have_its_own_cap_also_on_the_number_of_messages(data):
    tenant, plane = data.tenant, data.client()
    caps = {"live": QueueLimit(4), "lossless": QueueLimit(10**6, 20), "subscriptions": QueueLimit(10**6, 5)}
    for group, cap in caps.items():
        await data.topology.cap(tenant, group, cap)
    assert {group: (await data.topology.caps())[0][tenant, group] for group in caps} == caps
    await holds(plane, await frames(data, "live", 10), 4)
    assert 20 <= len(await fill((await plane.produce(await frames(data, "lossless", 0))).send)) < 30
    earlier_output = await declared(
        data, selection_queue(f"{tenant}/o", Selection(pattern=f"{tenant}/*", send="results"))
    )
    await declared(data, durable_queue(f"{tenant}/d", f"{tenant}/*"))
    accepted = await fill(lambda body: plane.publish(tenant, ["cam"], body, persistent=True))
    assert 5 <= len(accepted) < 15
    await holds(plane, earlier_output, len(accepted) + 1)


async def test_the_live_queues_that_the_large_cap_names_follow_that_one(data):
    tenant, plane = data.tenant, data.client()
    queues = [await declared(data, frame_queue(f"{tenant}/{name}", "live")) for name in ("a-b.c", "d", "dd")]
    await data.topology.cap(tenant, "live", QueueLimit(4))
    for named in (queues[2:], queues[:2]):
        await data.topology.cap(tenant, "large", large := QueueLimit(8, queues=frozenset(each.name for each in named)))
    assert (await data.topology.caps())[0][tenant, "large"] == large
    for queue, kept in zip(queues, (8, 8, 4), strict=True):
        sender = await plane.produce(queue)
        for body in numbers(10):
            await sender.send(body)
        await holds(plane, queue, kept)


async def test_a_broker_tells_its_memory_and_its_disk(data):
    async def capacities():
        return [node.capacity for node in await data.topology.nodes() if node.capacity]

    (room,) = await eventually(capacities)
    assert min(room.memory_bytes, room.disk_bytes) > 10**8
