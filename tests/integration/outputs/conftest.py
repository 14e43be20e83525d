import contextlib
import shutil

import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.gateway import wiring
from dualplane.outputs import sender, service, sink
from dualplane.runtime.control.keys import OUTPUTS_BROKER_USER
from dualplane.runtime.data.brokers import close_all
from tests.support.clusters.on_rabbit import OnRabbit
from tests.support.fakes.webhooks import receiving
from tests.support.services.outputs import OutputsSite


@pytest.fixture
async def receiver():
    async with receiving() as started:
        yield started


@pytest.fixture
def _short_pauses(monkeypatch):
    monkeypatch.setattr(sink, "_FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(sink, "_LONGEST_PAUSE_S", 0.1)
    monkeypatch.setattr(sender, "_POLL_S", 0.05)
    monkeypatch.setattr(service, "_SAVE_S", 0.2)
    monkeypatch.setattr(wiring, "REPAIR_PERIOD_S", 0.3)


@contextlib.asynccontextmanager
async def running_site(local, folder):
    site = OutputsSite(local, folder)
    await site.start()
    try:
        yield site
    finally:
        await site.stop()
        await site.topology.revoke(OUTPUTS_BROKER_USER)
        for tenant in ("shop", "yard"):
            await site.topology.remove_tenant(tenant)
        await site.topology.close()
        await close_all(site.data)


@pytest.fixture
async def site(tmp_path, _short_pauses):
    async with running_site(MemoryCluster(tmp_path / "state"), tmp_path) as started:
        yield started


@pytest.fixture(params=[pytest.param("rabbitmq", marks=pytest.mark.brokers)])
async def real_site(brokers, tmp_path, _short_pauses):
    async with running_site(OnRabbit(tmp_path / "state", brokers), tmp_path) as started:
        yield started


@pytest.fixture
async def whole_site(tmp_path, models, _short_pauses):
    """With workers and the other services."""
    async with MemoryCluster(tmp_path / "state").running() as local:
        yield OutputsSite(local, shutil.copytree(models, tmp_path / "site"))
