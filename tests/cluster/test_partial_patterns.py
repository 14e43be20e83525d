"""A durable subscription or an output with a pattern such as `till-*` stores only what matches."""

import pytest

from dualplane.cli.local.ports import free_port
from dualplane.gateway import service
from dualplane.runtime.memory.broker import MemoryBroker
from dualplane.schemas.api import StreamOptions, Subscribe
from dualplane.schemas.outputs import Selection
from dualplane.schemas.queues import durable_queue, frame_queue, selection_queue
from tests.cluster.conftest import BASE
from tests.support.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import eventually, take

TILLS = durable_queue("shop/tills", "shop/till-*")
SUBSCRIPTION = "subscriptions: {shop/tills: {streams: till-*}}\n"
STREAMS = "streams: {shop/till-1.a: {model: colours}, shop/door: {model: colours}}\n"


@pytest.fixture(autouse=True)
def _no_repairs_but_those_asked_for(monkeypatch):
    monkeypatch.setattr(service, "_UPKEEP_S", 3600)


@pytest.fixture
async def desks(local):
    """Those of two gateways."""
    await local.stop("gateway")
    gateways = [await local.start("gateway", "gateway")]
    local._settings = local._settings.model_copy(update={"port": free_port()})
    gateways.append(await local.start("gateway", "second"))
    await eventually(lambda: all(each._desk for each in gateways))
    return [each._desk for each in gateways]


def keys(broker, queue=TILLS):
    return broker.find(queue).keys


async def send(cluster, stream, count):
    async with cluster.subscribe(stream) as results:
        async with cluster.publish(stream, model="colours", delivery="lossless") as opened:
            for _ in range(count):
                await opened.send(jpeg())
        await take(results, count)


@pytest.mark.parametrize("sites", [[SUBSCRIPTION, STREAMS], [STREAMS, SUBSCRIPTION]])
async def test_it_gets_each_matching_stream_from_its_first_frame(local, folder, cluster, sites):
    for site in sites:
        await apply(local, folder, BASE + site)
    assert keys(local.broker) == {"till-1%2Ea"}
    for stream in ("shop/other", "shop/till-2"):
        await send(cluster, stream, 2)
    assert keys(local.broker) == {"till-1%2Ea", "till-2"}
    async with cluster.subscribe("shop/till-*", durable="tills") as results:
        assert [(each.stream, each.seq) for each in await take(results, 2)] == [("shop/till-2", 0), ("shop/till-2", 1)]


@pytest.mark.parametrize("overtaken", ["stream", "subscription"])
async def test_two_gateways_that_make_the_stream_and_the_subscription_at_once(local, desks, monkeypatch, overtaken):
    make = {
        "stream": lambda desk: desk.streams.open("shop/till-1", StreamOptions(model="colours"), may_add_model=False),
        "subscription": lambda desk: desk.subscriptions.open(Subscribe(pattern="shop/till-*", durable="tills")),
    }
    first, (second,), put = make.pop(overtaken), make.values(), desks[0]._store.put

    async def put_too_late(record):
        await second(desks[1])
        await put(record)

    monkeypatch.setattr(desks[0]._store, "put", put_too_late)
    await first(desks[0])
    assert keys(local.broker) == {"till-1"}


async def test_an_output_follows_its_pattern_through_edits(local, folder):
    for pattern, wanted in [("till-*", "till-1%2Ea"), ("*", "*"), ("d*", "door"), ("t*a", "till-1%2Ea")]:
        output = f"outputs: {{shop/hook: {{url: '{local.url}/unused', streams: '{pattern}'}}}}\n"
        await apply(local, folder, BASE + STREAMS + output)
        queue = selection_queue("shop/hook", Selection(pattern=f"shop/{pattern}", number=0))
        assert keys(local.broker, queue) == {f"events.{wanted}"}


@pytest.mark.parametrize("mended_by", ["a repair", "a new stream"])
async def test_a_broker_that_lost_everything_takes_no_frame_before_it_keeps_the_result(
    local, desks, folder, monkeypatch, mended_by
):
    await apply(local, folder, BASE + SUBSCRIPTION + STREAMS)
    declare, bound = MemoryBroker.declare, {}

    async def watched(broker, queue, bindings=None):
        await declare(broker, queue, bindings)
        if queue.carries == "frames":
            bound[queue] = set(keys(broker))

    monkeypatch.setattr(MemoryBroker, "declare", watched)
    await local.broker.remove_tenant("shop")
    if mended_by == "a repair":
        await desks[0].editor.repair_queues()
        assert bound[frame_queue("shop/till-1.a", "live")] == {"till-1%2Ea"}
    else:
        await desks[0].streams.open("shop/till-2", StreamOptions(model="colours"), may_add_model=False)
        assert bound[frame_queue("shop/till-2", "live")] == {"till-1%2Ea", "till-2"}


async def test_a_deleted_stream_stays_bound_while_a_worker_has_it(local, desks, folder, cluster, monkeypatch):
    await apply(local, folder, BASE + SUBSCRIPTION)
    await send(cluster, "shop/till-2", 1)
    desk = desks[0]
    with monkeypatch.context() as patch:
        members = desk._roster.members()
        patch.setattr(desk._roster, "members", lambda: members)
        await cluster.delete_stream("shop/till-2", force=True)
        for _ in range(3):
            await desk.editor.repair_queues()
        assert keys(local.broker) == {"till-2"}
    await eventually(lambda: not any("shop/till-2" in each.streams for each in desk._roster.members()))
    await desk.editor.repair_queues()
    assert keys(local.broker) == {"till-2"}
    await desk.editor.repair_queues()
    assert keys(local.broker) == set()


async def test_a_repair_does_not_bring_back_a_subscription_that_another_gateway_deletes(local, desks, monkeypatch):
    await desks[1].subscriptions.open(Subscribe(pattern="shop/till-*", durable="tills"))
    await desks[0].editor.refresh()
    absent = MemoryBroker.absent

    async def absent_by_now(broker, tenant, queues):
        if tenant == "shop":
            await desks[1].subscriptions.delete("shop/tills", force=True)
        return await absent(broker, tenant, queues)

    monkeypatch.setattr(MemoryBroker, "absent", absent_by_now)
    await desks[0].editor.repair_queues()
    assert await absent(local.broker, "shop", [TILLS]) == [TILLS]
