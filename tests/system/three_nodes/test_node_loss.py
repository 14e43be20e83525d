"""The loss of a node of each broker, its return, and then the loss of another. `-s` prints the pauses."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter

import pytest

from dualplane.runtime.data.plane import Locked
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.data.rabbit.plane import RabbitDataPlane
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.data.rabbit.topology import RabbitTopology
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.wire.queues import frame_queue
from dualplane.simulator.cluster.checker import judge
from tests.support.brokers.three_nodes import RABBIT_NODES, kill
from tests.support.clusters.traffic import Mover, Traffic
from tests.support.samples.models import square_jpeg
from tests.support.waiting import eventually, take, until

pytestmark = [pytest.mark.three_nodes, pytest.mark.timeout(600)]

STREAMS = {
    "default/lossless-1": {"model": "squares", "delivery": "lossless", "track": True},
    "default/lossless-2": {"model": "squares", "delivery": "lossless"},
    "default/live": {"model": "squares", "delivery": "live"},
}
IMAGES = [square_jpeg(x, 40) for x in range(0, 90, 2)]
NEWCOMER = "default/newcomer"


def leading_nodes(brokers):
    """The RabbitMQ node that leads most queues, and the leader of the records. Every node has a copy of every lock."""
    leaders = Counter(queue["leader"] for queue in brokers.queues().values() if queue.get("leader"))
    return brokers.rabbitmq[leaders.most_common(1)[0][0]], brokers.nats[until(brokers.store)["leader"]]


def bring_back(brokers, nodes):
    for node in nodes:
        node.launch()
    for node in nodes:
        node.wait_until_ready()
    until(brokers.is_whole)


def lock_queue_nodes(brokers, stream):
    queues = brokers.queues()
    locks = layout.locks(frame_queue(stream, "lossless"))
    return [{queues[copy]["node"] for copy in layout.copies(lock) if copy in queues} for lock in locks]


@contextlib.asynccontextmanager
async def plane_at(node):
    plane = RabbitDataPlane(ConnectionPool(node.url, heartbeat_s=30))
    try:
        yield plane
    finally:
        await plane.close()


@contextlib.asynccontextmanager
async def bystanders(brokers, doomed):
    """A producer and an owner on another node. They keep their leases, and the one still hears the other."""
    queue, topology = frame_queue("default/bystander", "live"), RabbitTopology(brokers.amqp_url, brokers.amqp_admin_url)
    await topology.declare(queue)
    await topology.close()
    async with plane_at(next(node for node in brokers.rabbitmq.values() if node is not doomed)) as plane:
        producer, owner = await plane.produce(queue), await plane.consume(queue, lambda _: None)
        yield

        async def heard():
            await owner.send_feedback(b"slower")
            return producer.take_feedback()

        assert not producer.lost.is_set()
        assert not owner.lost.is_set()
        assert await eventually(heard) == b"slower"


async def expect_rivals_refused(brokers):
    for node in (node for node in brokers.rabbitmq.values() if node.poll() is None):
        async with plane_at(node) as rival:
            for name, options in STREAMS.items():
                queue = frame_queue(name, options["delivery"])
                with pytest.raises(Locked):
                    await rival.produce(queue)
                with pytest.raises(Locked):
                    await rival.consume(queue, lambda _: None)


async def expect_a_frame_answered(cluster, stream):
    """Once the records have a leader again. The subscription is a passing one, and new as well."""

    async def answer():
        with contextlib.suppress(Unavailable):
            async with (
                cluster.subscribe(stream) as results,
                cluster.publish(stream, model="squares", delivery="lossless") as producer,
            ):
                await producer.send(IMAGES[0])
                return await take(results, 1)

    assert [result.status for result in await eventually(answer)] == ["ok"]


async def move_away(brokers, traffic, stream):
    async with Mover(brokers.nats_url) as mover:
        target = "worker-2" if await mover.settled(stream) == "worker-1" else "worker-1"
        await mover.move(stream, target)
    await eventually(lambda: traffic.workers()[stream] == target)


def longest_pauses_s(traffic, since_s):
    pauses_s = {}
    for stream, arrivals in traffic.arrivals.items():
        gaps_s = [b.seen_s - a.seen_s for a, b in itertools.pairwise(arrivals) if b.seen_s > since_s]
        pauses_s[stream] = round(max(gaps_s), 1)
    return pauses_s


async def test_streams_run_on_and_lose_nothing_while_a_node_of_each_broker_is_down(local, cluster):
    brokers = local.brokers

    async def lose_the_leaders():
        nodes = await asyncio.to_thread(leading_nodes, brokers)
        async with bystanders(brokers, doomed=nodes[0]):
            since_s = time.monotonic()
            await asyncio.gather(*(asyncio.to_thread(kill, node) for node in nodes))
            await traffic.progress()
        print("longest pauses after a loss, in seconds:", longest_pauses_s(traffic, since_s))
        await expect_rivals_refused(brokers)
        await expect_a_frame_answered(cluster, NEWCOMER)
        print(f"a stream was opened and answered {time.monotonic() - since_s:.1f} s after the loss")
        return nodes

    async with Traffic(cluster, IMAGES, fps=10).flowing(STREAMS) as traffic:
        await expect_rivals_refused(brokers)
        dead = await lose_the_leaders()
        await move_away(brokers, traffic, "default/lossless-1")

        since_s = time.monotonic()
        await asyncio.to_thread(bring_back, brokers, dead)
        await asyncio.to_thread(until, lambda: lock_queue_nodes(brokers, NEWCOMER) == [set(RABBIT_NODES)] * 2)
        await traffic.progress()
        print("longest pauses around the return, in seconds:", longest_pauses_s(traffic, since_s))
        await expect_rivals_refused(brokers)

        # Only if the nodes that returned do their part can the others now spare one.
        await lose_the_leaders()

    assert judge(traffic.history).faults == []
    deleted = {layout.checkpoints(frame_queue(name, options["delivery"])) for name, options in STREAMS.items()}
    assert deleted.isdisjoint(brokers.queues())
    assert all(service.running for service in local.services.values())
