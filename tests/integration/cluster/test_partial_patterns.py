"""A durable subscription or an output with a pattern such as `till-*` stores only what matches."""

import asyncio

import pytest

from dualplane.gateway.wiring import Wiring
from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.control.store import Store
from dualplane.runtime.files.disks import DiskMeter
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.runtime.service.pace import Pace
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import StreamOptions, Subscribe
from dualplane.schemas.control.heartbeat import Heartbeat, StreamReport
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.site.spec import Site
from dualplane.schemas.wire.queues import durable_queue, frame_queue, selection_queue
from tests.support.fakes.cluster import MODEL
from tests.support.samples.models import jpeg
from tests.support.sites import BASE, apply
from tests.support.waiting import take

TILLS = durable_queue("shop/tills", "shop/till-*")
SUBSCRIPTION = {"subscriptions": {"shop/tills": {"streams": "till-*"}}}
STREAMS = {"streams": {"shop/till-1.a": {"model": "m"}, "shop/door": {"model": "m"}}}
OPTIONS = StreamOptions(model="m")


@pytest.fixture
def broker():
    return MemoryBroker()


@pytest.fixture
async def gateways(broker, tmp_path):
    """Two gateways that serve nobody and repair nothing unasked."""
    nats, made = MemoryNats(), []
    settings = Settings(dir=tmp_path, amqp_url="memory://", admin_token="admin", files_token="files")
    for name in ("first", "second"):
        control, data = MemoryControlPlane(nats), {"rabbitmq": MemoryDataPlane(broker)}
        await control.connect()
        made.append(
            Wiring(
                settings,
                control,
                Store(control),
                Membership("gateway", name),
                data,
                broker,
                DiskMeter({}),
                asyncio.create_task,
                Pace(),
            )
        )
    await made[0].writer._store.put(MODEL)
    await made[0].repair_queues()
    await change(made[0], {})
    return made


async def change(gateway, site):
    await gateway.site.apply(Site.model_validate({"tenants": {"shop": {}}, **site}), dry_run=False, prune=False)


def keys(broker, queue=TILLS):
    return broker.find(queue).keys


async def send(cluster, stream, count):
    async with cluster.subscribe(stream) as results:
        async with cluster.publish(stream, model="colours", delivery="lossless") as opened:
            for _ in range(count):
                await opened.send(jpeg())
        await take(results, count)


async def test_it_gets_each_matching_stream_from_its_first_frame(local, folder, cluster):
    await apply(local, folder, BASE + "subscriptions: {shop/tills: {streams: till-*}}")
    for stream in ("shop/other", "shop/till-2"):
        await send(cluster, stream, 2)
    assert keys(local.broker) == {"till-2"}
    async with cluster.subscribe("shop/till-*", durable="tills") as results:
        assert [(each.stream, each.seq) for each in await take(results, 2)] == [("shop/till-2", 0), ("shop/till-2", 1)]


@pytest.mark.parametrize("sites", [[SUBSCRIPTION, STREAMS], [STREAMS, SUBSCRIPTION], [SUBSCRIPTION | STREAMS]])
async def test_it_does_not_matter_which_is_made_first(broker, gateways, sites):
    for site in sites:
        await change(gateways[0], site)
    assert keys(broker) == {"till-1%2Ea"}


@pytest.mark.parametrize("overtaken", ["stream", "subscription"])
async def test_two_gateways_that_make_the_stream_and_the_subscription_at_once(broker, gateways, monkeypatch, overtaken):
    make = {
        "stream": lambda gateway: gateway.streams.open("shop/till-1", OPTIONS, may_add_model=False),
        "subscription": lambda gateway: gateway.subscriptions.open(Subscribe(pattern="shop/till-*", durable="tills")),
    }
    first, (second,), put = make.pop(overtaken), make.values(), gateways[0].writer._store.put

    async def put_too_late(record):
        await second(gateways[1])
        await put(record)

    monkeypatch.setattr(gateways[0].writer._store, "put", put_too_late)
    await first(gateways[0])
    assert keys(broker) == {"till-1"}


async def test_an_output_follows_its_pattern_through_edits(broker, gateways):
    for pattern, wanted in [("till-*", "till-1%2Ea"), ("*", "*"), ("d*", "door"), ("t*a", "till-1%2Ea")]:
        await change(
            gateways[0], STREAMS | {"outputs": {"shop/hook": {"url": "http://127.0.0.1/", "streams": pattern}}}
        )
        queue = selection_queue("shop/hook", Selection(pattern=f"shop/{pattern}", number=0))
        assert keys(broker, queue) == {f"events.{wanted}"}


@pytest.mark.parametrize("mended_by", ["a repair", "a new stream"])
async def test_a_broker_that_lost_everything_takes_no_frame_before_it_keeps_the_result(
    broker, gateways, monkeypatch, mended_by
):
    await change(gateways[0], SUBSCRIPTION | STREAMS)
    declare, bound = MemoryBroker.declare, {}

    async def watched(broker, queue, bindings=None):
        await declare(broker, queue, bindings)
        if queue.carries == "frames":
            bound[queue] = set(keys(broker))

    monkeypatch.setattr(MemoryBroker, "declare", watched)
    await broker.remove_tenant("shop")
    if mended_by == "a repair":
        await gateways[0].repair_queues()
        assert bound[frame_queue("shop/till-1.a", "live")] == {"till-1%2Ea"}
    else:
        await gateways[0].streams.open("shop/till-2", OPTIONS, may_add_model=False)
        assert bound[frame_queue("shop/till-2", "live")] == {"till-1%2Ea", "till-2"}


async def test_a_deleted_stream_stays_bound_while_a_worker_has_it(broker, gateways):
    gateway = gateways[0]
    await change(gateway, SUBSCRIPTION)
    await gateway.streams.open("shop/till-2", OPTIONS, may_add_model=False)
    report = StreamReport(stream="shop/till-2", epoch=1, state="running")
    worker = Heartbeat(role="worker", name="a", host="h", pid=1, streams=[report])
    gateway.writer._membership.hear(worker, now_s())
    await gateway.streams.delete("shop/till-2", force=True)
    for _ in range(3):
        await gateway.repair_queues()
    gateway.writer._membership.hear(worker.model_copy(update={"streams": []}), now_s())
    await gateway.repair_queues()
    assert keys(broker) == {"till-2"}
    await gateway.repair_queues()
    assert keys(broker) == set()


async def test_a_repair_does_not_bring_back_a_subscription_that_another_gateway_deletes(broker, gateways, monkeypatch):
    await gateways[1].subscriptions.open(Subscribe(pattern="shop/till-*", durable="tills"))
    await gateways[0].writer.refresh()
    absent = MemoryBroker.missing_queues

    async def absent_by_now(broker, tenant, queues):
        if tenant == "shop":
            await gateways[1].subscriptions.delete("shop/tills", gateways[1].authenticator.first_admin, force=True)
        return await absent(broker, tenant, queues)

    monkeypatch.setattr(MemoryBroker, "missing_queues", absent_by_now)
    await gateways[0].repair_queues()
    assert await absent(broker, "shop", [TILLS]) == [TILLS]
