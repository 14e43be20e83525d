"""One cluster on the testbed. Each test runs on the client's host, and the links are mended before the next."""

import asyncio
import contextlib

import pytest

from dualplane.client import connect
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.traffic import Mover, Traffic
from tests.support.testbed import Testbed, WorkerHost
from tests.support.testbed.two_workers import MBPS, NARROW, WIDE, on_worker
from tests.support.testbed.workload import MODEL, apply_model, noise_jpeg
from tests.support.waiting import eventually

WORKERS = {WIDE: WorkerHost(data_mbps=(MBPS, MBPS), declare_mbps=True), NARROW: WorkerHost(data_mbps=(MBPS,))}


@pytest.fixture(scope="package")
def shared_testbed(tmp_path_factory):
    with Testbed(tmp_path_factory.mktemp("netns"), WORKERS).running() as running:
        with running.client.entered():
            asyncio.run(apply_model(running))
        yield running


def mend(testbed):
    testbed.network.use_planes(2)
    for host in testbed.hosts.values():
        for port in host.ports:
            port.mend()


@pytest.fixture
def testbed(shared_testbed):
    with shared_testbed.client.entered():
        yield shared_testbed
    mend(shared_testbed)


@pytest.fixture
async def cluster(testbed):
    async with connect(testbed.url, testbed.token, lanes=testbed.lanes(testbed.client)) as client:

        async def whole():
            workers = (await client.status()).workers
            return all(each.state == "up" and all(lane.up for lane in each.lanes) for each in workers)

        await eventually(whole)
        yield client


@pytest.fixture
async def mover(testbed, cluster):
    async with Mover(testbed.nats_url) as connected:
        yield connected


@pytest.fixture
def flowing(testbed, cluster, mover):
    """A lossless and a live stream on each worker. At the end the checker must find no fault."""

    @contextlib.asynccontextmanager
    async def flow(frame_bytes=20_000, fps=5):
        homes = {name: worker for worker in WORKERS for name in on_worker(worker)}
        streams = {name: {"model": MODEL, "delivery": name.rpartition("-")[2], "min_fps": 2 * fps} for name in homes}
        async with Traffic(cluster, [noise_jpeg(frame_bytes)], fps).flowing(streams) as traffic:
            await asyncio.gather(*(mover.move(name, worker) for name, worker in homes.items()))
            await traffic.progress()
            yield traffic
            mend(testbed)
            await traffic.progress()
        assert judge(traffic.history).faults == []

    return flow


@pytest.fixture
def loading(testbed, cluster):
    """Lossless streams at the given Mbit/s each, with every worker but one drained."""

    @contextlib.asynccontextmanager
    async def load(worker, *rates_mbps):
        image = noise_jpeg(50_000)
        [other] = set(WORKERS) - {worker}
        async with contextlib.AsyncExitStack() as stack:
            gateway = await stack.enter_async_context(contextlib.aclosing(testbed.gateway()))
            await gateway.call("PUT", f"workers/{other}/drain")
            stack.push_async_callback(gateway.call, "DELETE", f"workers/{other}/drain")
            flows = [Traffic(cluster, [image], mbps * 1e6 / 8 / len(image)) for mbps in rates_mbps]
            for number, traffic in enumerate(flows):
                streams = {f"default/load-{number}": {"model": MODEL, "delivery": "lossless"}}
                await stack.enter_async_context(traffic.flowing(streams))
            yield
        assert [fault for traffic in flows for fault in judge(traffic.history).faults] == []

    return load
