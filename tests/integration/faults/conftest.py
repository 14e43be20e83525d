"""One cluster on real brokers, with no supervisor: each test breaks it, and it is mended before the next."""

import asyncio
import contextlib

import pytest

from dualplane.cli.local.cluster import LocalCluster
from dualplane.client import Cluster
from dualplane.schemas.api import causes
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.faults import mend
from tests.support.clusters.traffic import Mover, Traffic
from tests.support.samples.models import square_jpeg
from tests.support.sites import MODELS, apply
from tests.support.waiting import eventually

FPS = 15
OF_A_BUSY_MACHINE = (causes.LATE, causes.SLOWED, causes.OVERLOAD, causes.IDLE)
# Never slowed, so that on a busy machine too a dropped frame means a gap.
STREAMS = {
    f"default/{delivery}-{number}": {"model": "squares", "delivery": delivery, "track": True, "min_fps": 2 * FPS}
    for delivery in ("lossless", "live")
    for number in range(2)
}


@pytest.fixture(scope="package")
def local(tmp_path_factory, models):
    with LocalCluster(tmp_path_factory.mktemp("faults"), workers=2, disposable=True).running(restart=False) as running:
        asyncio.run(apply(running, models, MODELS))
        yield running
    # These tests take every service through its features, so this keeps the table of permissions true.
    assert [line for line in running.brokers.nats.log.read_text().splitlines() if "Violation" in line] == []


@pytest.fixture
async def cluster(local):
    async with contextlib.aclosing(Cluster(local.gateway())) as client:
        await mend(local, client)
        yield client


@pytest.fixture
async def mover(local):
    async with Mover(local.brokers.nats_url) as connected:
        yield connected


@pytest.fixture
def flowing(local, cluster):
    """Two lossless and two live streams. At the end the cluster is mended, and the checker must find no fault."""

    async def has_no_fault():
        return not [each for each in (await cluster.status()).problems if each.cause not in OF_A_BUSY_MACHINE]

    @contextlib.asynccontextmanager
    async def flow():
        images = [square_jpeg(x, 40) for x in (*range(0, 90, 2), *range(90, 0, -2))]
        async with Traffic(cluster, images, fps=FPS).flowing(STREAMS) as traffic:
            yield traffic
            await mend(local, cluster)
            await traffic.progress()
            await eventually(has_no_fault)
        assert judge(traffic.history).faults == []

    return flow
