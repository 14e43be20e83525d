"""Every service, with all three addresses of each broker and no supervisor."""

import asyncio
import contextlib

import pytest

from dualplane.cli.local.cluster import LocalCluster
from dualplane.client import Cluster
from tests.support.brokers.three_nodes import ThreeNodes
from tests.support.sites import MODELS, apply


@pytest.fixture
def local(tmp_path, models):
    local = LocalCluster(tmp_path, workers=2)
    local.brokers = ThreeNodes(tmp_path / "brokers")
    with local.running(restart=False):
        asyncio.run(apply(local, models, MODELS))
        yield local


@pytest.fixture
async def cluster(local):
    async with contextlib.aclosing(Cluster(local.gateway())) as client:
        yield client
