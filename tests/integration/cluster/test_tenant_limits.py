"""`max_streams` and `max_queued` in a cluster. tests/contract/test_caps.py has the broker's side."""

import asyncio

import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.client import Refused
from dualplane.policy.tenancy.limits import QueueLimits, check_limits, check_not_overtaken
from dualplane.schemas.limits import KIB, MIB
from dualplane.schemas.records.cluster import BrokerCapacityRecord, StreamRecord, TenantRecord
from dualplane.schemas.site.spec import StreamSpec, TenantSpec
from dualplane.schemas.wire.queues import Queue, frame_queue
from tests.support.fakes.cluster import FakeCluster
from tests.support.samples.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import eventually, take


@pytest.fixture
async def local(tmp_path):
    """Only a gateway, until a test starts more."""
    cluster = MemoryCluster(tmp_path / "state")
    await cluster.start("gateway", "gateway")
    yield cluster
    await cluster.stop("gateway")


def site(limits, *streams, model="colours"):
    listed = "".join(f"  shop/{name}: {{model: {model}}}\n" for name in streams)
    return (
        f"version: 1\ntenants:\n  shop: {{{limits}}}\nmodels: {{colours: {{source: colours.onnx}}}}\nstreams:\n{listed}"
    )


async def names(cluster):
    return [stream.name for stream in (await cluster.status()).streams]


async def test_a_stream_past_max_streams_is_refused_however_it_is_made(local, cluster, http, folder):
    await apply(local, folder, site("max_streams: 2", "a"))
    opened = await asyncio.gather(*(http.put(f"/v1/streams/shop/{n}", json={"model": "colours"}) for n in "bcd"))
    assert sorted(reply.status_code for reply in opened) == [200, 409, 409]
    before = await names(cluster)
    advice = "shop/x is past its tenant's max_streams of 2; delete another stream, or raise max_streams to 3"

    # With a model of the catalog, which must not be downloaded first.
    for dry_run in (True, False):
        with pytest.raises(Refused, match=f"site.yaml:7: {advice}"):
            await apply(local, folder, site("max_streams: 2", "a", "x", model="resnet-18"), dry_run=dry_run)
    with pytest.raises(Refused, match=advice):
        async with cluster.publish("shop/x", model="resnet-18"):
            pass
    reply = await http.post("/v1/streams/shop/x/frames?model=colours", content=jpeg())
    assert (reply.status_code, advice in reply.json()["error"]) == (409, True)
    assert await names(cluster) == before

    await apply(local, folder, site("max_streams: 2", "x"), prune=True)
    swapped = await names(cluster)
    assert swapped == [before[1], "shop/x"]

    await apply(local, folder, site("max_streams: 0", "x"), prune=True)
    async with cluster.publish(before[1], deadline=5) as stream:
        assert await stream.send(jpeg()) == 0
    assert await names(cluster) == swapped


def test_the_stream_behind_infer_takes_no_place():
    internal = StreamRecord(name="shop/~m", spec=StreamSpec(model="m"))
    fake = FakeCluster()
    fake.put(TenantRecord(name="shop", spec=TenantSpec(max_streams=0)))
    check_limits(fake.records, [internal])
    with pytest.raises(Refused):
        check_limits(fake.records, [internal.model_copy(update={"name": "shop/m"})])


def test_of_two_gateways_that_fill_the_last_place_the_later_one_gives_way():
    fake = FakeCluster()
    fake.put(TenantRecord(name="shop", spec=TenantSpec(max_streams=1)))
    for name in ("other/a", "shop/~m", "shop/first", "shop/second"):
        fake.stream(name)
    check_not_overtaken(fake.records, "shop/first")
    with pytest.raises(Refused, match="shop/second is past"):
        check_not_overtaken(fake.records, "shop/second")


def test_queues_are_refused_before_their_parts_get_too_small_and_the_advice_is_enough():
    fake = FakeCluster()
    streams = [StreamRecord(name=f"shop/{number}", spec=StreamSpec(model="m")) for number in range(7)]
    with pytest.raises(Refused, match=r"too small for 7 streams.* raise max_queued to 4MiB"):
        check_limits(fake.records, [TenantRecord(name="shop", spec=TenantSpec(max_queued=4 * MIB - 1)), *streams])
    allowed = [TenantRecord(name="shop", spec=TenantSpec(max_queued=4 * MIB)), *streams]
    check_limits(fake.records, allowed)
    for record in allowed:
        fake.put(record)
    assert QueueLimits(fake.records).permanent_caps("shop")["standing"].max_bytes == 512 * KIB
    assert QueueLimits(fake.records).permanent_caps("default")["standing"] is None


async def test_a_tenants_queues_stay_within_max_queued_and_every_frame_gets_its_outcome(local, cluster, folder):
    await apply(local, folder, site("max_queued: 2MiB"))
    image = jpeg() + bytes(100 * KIB)
    queues = [frame_queue("shop/live", "live"), frame_queue("shop/kept", "lossless")]
    async with (
        cluster.subscribe("shop/*") as results,
        cluster.publish("shop/live", model="colours", deadline=60) as live,
        cluster.publish("shop/kept", model="colours", delivery="lossless") as kept,
    ):

        async def send_all(stream):
            for _ in range(30):
                await stream.send(image)

        await send_all(live)
        lossless, accepted = local.broker.find(queues[1]), []
        offer = lossless.offer
        lossless.offer = lambda message: accepted.append(offer(message)) or accepted[-1]
        waiting = asyncio.create_task(send_all(kept))
        await eventually(lambda: False in accepted)
        assert len(lossless.ready) >= 9
        assert not waiting.done()
        assert sum(local.broker.find(queue).ready_bytes for queue in queues) <= 2 * MIB

        await apply(local, folder, site("max_queued: 1MiB"))
        for role in ("scheduler", "worker"):
            await local.start(role, role)
        outcomes = await take(results, 60)
        await waiting
    await asyncio.gather(local.stop("scheduler"), local.stop("worker"))

    def fates(stream):
        return [(result.seq, result.status) for result in outcomes if result.stream == stream]

    assert fates("shop/kept") == [(seq, "ok") for seq in range(30)]
    assert fates("shop/live") == [(seq, "dropped" if seq < 26 else "ok") for seq in range(30)]


async def test_subscribers_share_their_part_and_caps_are_mended_and_lifted(local, http, folder):
    async def subscribe(**options):
        return await http.post("/v1/subscriptions", json={"pattern": "shop/*", **options})

    await apply(local, folder, site("max_queued: 1MiB", "a"))
    *admitted, refused = [await subscribe() for _ in range(9)]
    assert "no room for more than 8 subscribers" in refused.json()["error"]
    assert "raise max_queued to 2MiB" in (await subscribe(durable="d")).json()["error"]
    queues = [local.broker.find(Queue(**reply.json()["feeds"][0]["queue"])) for reply in admitted]
    queues.append(local.broker.find(frame_queue("shop/a", "live")))
    assert sum(queue.max_bytes for queue in queues) == MIB

    await local.stop("gateway")
    for group in ("standing", "passing"):
        await local.broker.cap("shop", group, None)
    await local.start("gateway", "gateway")
    await eventually(lambda: all(queue.cap for queue in queues))
    assert sum(queue.max_bytes for queue in queues) == MIB

    await apply(local, folder, site("", "a"))
    assert [queue.max_bytes for queue in queues] == [queue.spec.max_bytes for queue in queues]


async def test_the_default_follows_the_broker_and_the_tenants_and_shows_in_the_status(local, cluster, http, folder):
    async def limits():
        return {each.name: (each.max_queued, each.max_queued_on_disk) for each in (await cluster.status()).tenants}

    await apply(local, folder, site("", "a"))
    local.broker.capacity = BrokerCapacityRecord(memory_bytes=64 * MIB, disk_bytes=400 * MIB)
    await local.stop("gateway")
    await local.start("gateway", "gateway")
    found = await limits()
    assert sum(memory for memory, _ in found.values()) == pytest.approx(4 * MIB, abs=10)
    assert sum(disk for _, disk in found.values()) == pytest.approx(200 * MIB, abs=10)
    assert local.broker.find(frame_queue("shop/a", "live")).max_bytes <= found["shop"][0] / 2
    replies = [await http.post("/v1/subscriptions", json={"pattern": "shop/*"}) for _ in range(5)]
    assert "the default max_queued of tenant shop" in replies[-1].json()["error"]

    await apply(local, folder, site("max_queued: 1GiB", "a"))
    assert (await limits())["shop"] == (1024 * MIB, None)
    assert local.broker.find(frame_queue("shop/a", "live")).max_bytes == 32 * MIB


async def test_a_live_frame_above_its_queues_equal_part_outlasts_a_change_of_worker(local, cluster, folder):
    local.broker.capacity = BrokerCapacityRecord(memory_bytes=256 * MIB, disk_bytes=400 * MIB)
    await local.stop("gateway")
    for role in ("gateway", "scheduler", "worker"):
        await local.start(role, role)
    await apply(local, folder, site("", *"abcdefghijkl", model="colours, deadline: 60s"))
    large, small = (local.broker.find(frame_queue(f"shop/{name}", "live")) for name in "ab")
    image = jpeg() + bytes(600 * KIB)
    assert large.max_bytes < len(image)
    async with cluster.subscribe("shop/a") as results, cluster.publish("shop/a") as stream:

        async def has_room():
            await stream.send(image)
            await take(results, 1)
            return large.max_bytes > len(image)

        await eventually(has_room)
        await local.stop("worker")
        seq = await stream.send(image)
        await local.start("worker", "worker")
        assert [(each.seq, each.status) for each in await take(results, 1)] == [(seq, "ok")]
    assert small.max_bytes < len(image)
    await asyncio.gather(local.stop("scheduler"), local.stop("worker"))
