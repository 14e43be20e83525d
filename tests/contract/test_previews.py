from dualplane.schemas.names import events_key, routing_key
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import durable_queue, preview_queue, selection_queue, temporary_queue
from tests.support.brokers.queues import declared, read_all

NONCE = "a" * 32


async def test_previews_and_results_never_reach_each_others_queues(data):
    tenant, plane = data.tenant, data.client()
    previews = await declared(data, preview_queue(tenant, NONCE))
    namesake = f"{tenant}/{previews.binding}"
    others = [
        await declared(data, queue)
        for queue in (
            temporary_queue(f"{tenant}/*", "1"),
            temporary_queue(f"{tenant}/preview.*", "2"),
            temporary_queue(namesake, "3"),
            durable_queue(f"{tenant}/kept", f"{tenant}/*"),
            selection_queue(f"{tenant}/hook", Selection(pattern=f"{tenant}/*")),
        )
    ]
    keys = [routing_key(namesake), events_key(routing_key(namesake))]
    for body in (b"first", b"second"):
        await plane.publish(tenant, [previews.binding], body + b" picture", persistent=False)
        await plane.publish(tenant, keys, body + b" result", persistent=False)
    assert await read_all(plane, previews, 2) == [b"first picture", b"second picture"]
    for queue in others:
        assert await read_all(plane, queue, 2) == [b"first result", b"second result"]
    assert await data.topology.count_temporary_queues(tenant) == 3


async def test_a_preview_that_nobody_reads_is_shed_and_never_refused(data):
    plane, queue = data.client(), preview_queue(data.tenant, NONCE)
    await plane.publish(data.tenant, [queue.binding], b"for a gateway that is gone", persistent=False)
    await data.topology.declare(queue)
    for number in range(6):
        await plane.publish(data.tenant, [queue.binding], bytes([number]) * (queue.max_bytes // 3), persistent=False)
    assert [body[0] for body in await read_all(plane, queue, 3)] == [3, 4, 5]
