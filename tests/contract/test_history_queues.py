from dualplane.schemas.names import events_key, job_stream, routing_key
from dualplane.schemas.wire.history import PICTURES_KEY, REPORTS_KEY
from dualplane.schemas.wire.queues import QueueLimit, history_queues
from tests.support.brokers.queues import declared, numbers, read_all
from tests.support.waiting import eventually


async def test_each_queue_gets_only_its_own_kind_and_none_gets_a_jobs_events(data):
    queues, plane = [await declared(data, each) for each in history_queues(data.tenant)], data.client()
    assert await data.topology.missing_queues(data.tenant, queues) == []
    door, job = routing_key("any/history.pictures"), routing_key(job_stream(data.tenant, "0123456789ab"))
    sent = {
        b"no event": [door],
        b"a job's event": [job, events_key(job)],
        b"event": [door, events_key(door), events_key("till")],
        b"report": [REPORTS_KEY],
        b"picture": [PICTURES_KEY],
    }
    for body, keys in sent.items():
        await plane.publish(data.tenant, keys, body, persistent=True)
    assert [(await plane.backlog(each)).waiting for each in queues] == [1, 1, 1]
    assert [await read_all(plane, each, 1) for each in queues] == [[b"event"], [b"report"], [b"picture"]]

    for queue in queues:
        await data.topology.delete(queue)
    assert await data.topology.missing_queues(data.tenant, queues) == queues


async def test_a_full_queue_refuses_nothing_keeps_the_newest_and_says_that_it_has_shed(data):
    events, _, pictures = [await declared(data, each) for each in history_queues(data.tenant)]
    plane, keys = data.client(), ["door", events_key("door"), PICTURES_KEY]
    for body in numbers(10):
        await plane.publish(data.tenant, keys, body, persistent=True)
    assert not await data.topology.has_shed(events)

    await data.topology.cap(data.tenant, events.group, QueueLimit(2**20, 4))
    assert (await data.topology.caps())[0][data.tenant, events.group] == QueueLimit(2**20, 4)

    async def sheds():
        await plane.publish(data.tenant, keys, b"again", persistent=True)
        return await data.topology.has_shed(events)

    await eventually(sheds)
    for body in numbers(4):
        await plane.publish(data.tenant, keys, body, persistent=True)
    assert await read_all(plane, events, 4) == numbers(4)
    assert await data.topology.has_shed(events)  # Still, so that whoever looks later learns of it.
    assert not await data.topology.has_shed(pictures)
    assert (await plane.backlog(pictures)).waiting >= 15
