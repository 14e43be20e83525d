"""Two real RabbitMQs that know nothing of each other. The services run in the test's own event loop."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import SecretStr

from dualplane.cli.assembly import RealPlanes
from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.client import Refused, Unavailable, connect
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.traffic import Mover, Traffic
from tests.support.samples.models import jpeg
from tests.support.sites import MODELS, apply
from tests.support.waiting import eventually, take

pytestmark = [pytest.mark.brokers, pytest.mark.slow]

STREAMS = {
    f"default/{delivery}-{name}": {"model": "colours", "delivery": delivery}
    for delivery in ("lossless", "live")
    for name in "ad"  # Names that go to different brokers.
}


class OnTwoBrokers(MemoryCluster):
    def __init__(self, folder, brokers):
        super().__init__(folder, workers=2)
        addresses = {
            "nats_url": SecretStr(brokers["a"].nats_url),
            "amqp_url": SecretStr(",".join(f"{each.amqp_url}?broker={name}" for name, each in brokers.items())),
            "amqp_admin_url": ",".join(f"{each.amqp_admin_url}?broker={name}" for name, each in brokers.items()),
        }
        self._settings = self._settings.model_copy(update=addresses)
        real = RealPlanes(self._settings)
        self.control, self.data, self.topology = real.control, real.data, real.topology


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    brokers = {name: Brokers(tmp_path_factory.mktemp(name), disposable=True) for name in "ab"}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        list(threads.map(stack.enter_context, brokers.values()))
        yield brokers


async def test_frames_take_the_other_broker_and_those_that_were_queued_arrive_when_it_returns(both, tmp_path, models):
    async with (
        OnTwoBrokers(tmp_path, both).running() as local,
        connect(local.url, local.token) as cluster,
        connect(local.url, local.token) as rival,
        Mover(both["a"].nats_url) as mover,
    ):
        await apply(local, models, MODELS)
        async with Traffic(cluster, [jpeg()], fps=5).flowing(STREAMS) as traffic:
            for worker in ("worker-1", "worker-2"):
                await local.stop(worker)
            owed = len(traffic.history.owed())
            await eventually(lambda: len(traffic.history.owed()) > owed + 20)
            both["a"].rabbitmq.kill()
            for worker in ("worker-1", "worker-2"):
                await local.start("worker", worker)
            await traffic.progress()
            assert len({name.stream for name in traffic.history.owed() if name.stream in traffic.history.lossless})

            for worker in ("worker-1", "worker-2"):
                await mover.move("default/lossless-a", worker)
            assert (await cluster.infer(jpeg(), model="colours")).status == "ok"
            async with cluster.subscribe("new") as results, cluster.publish("new", model="colours") as stream:
                await stream.send(jpeg())
                assert [each.status for each in await take(results, 1)] == ["ok"]
            with pytest.raises(Unavailable):
                await cluster.subscribe("new", durable="new").__aenter__()
            assert any("cannot reach RabbitMQ" in each.message for each in (await cluster.status()).problems)

            await asyncio.to_thread(both["a"].rabbitmq.start)
            for name in STREAMS:
                with pytest.raises(Refused, match="another producer"):
                    await rival.publish(name).__aenter__()
    verdict = judge(traffic.history)
    assert (verdict.lost, verdict.repeated, verdict.wrong) == ([], [], [])
    [stranded] = {name.stream for name in verdict.reordered}
    results = [each.result for each in traffic.arrivals[stranded]]
    assert stranded in traffic.history.lossless
    legs = {result.leg for result in results}
    assert len(legs) == 2
    for leg in legs:
        seqs = [result.seq for result in results if result.leg == leg]
        assert seqs == list(range(leg, leg + len(seqs)))
