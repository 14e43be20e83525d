"""A cluster in memory. The folders whose tests need real brokers have a `local` and a `cluster` of their own."""

import asyncio
import contextlib
import math
import shutil

import httpx
import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.policy.profiles import profiling_plan
from dualplane.worker import service as worker_service
from tests.support.sites import BASE, apply


@pytest.fixture(autouse=True)
def _no_idle_profiling(monkeypatch):
    """A cluster in this process would time its models whenever a test is slow, and make the others slower still."""
    monkeypatch.setattr(profiling_plan, "IDLE_S", math.inf)


@pytest.fixture
def folder(tmp_path, models):
    return shutil.copytree(models, tmp_path / "site")


@pytest.fixture
def keep_history():
    """A test module that needs the history service overrides this."""
    return False


@pytest.fixture
async def local(tmp_path, folder, keep_history):
    """Every service in this event loop, on the in-memory planes, with the model `colours` and the tenant `shop`."""
    async with MemoryCluster(tmp_path / "state", workers=2, history=keep_history).running() as running:
        await apply(running, folder, BASE)
        yield running
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worker_service, "_NO_MOVES_S", 0.01)  # No worker is left to take a stream over.
            await asyncio.gather(*map(running.stop, list(running._running)))


@pytest.fixture
async def cluster(local):
    async with contextlib.aclosing(local.client()) as client:
        yield client


@pytest.fixture
async def http(local):
    headers = {"Authorization": f"Bearer {local.token}"}
    async with httpx.AsyncClient(base_url=local.url, headers=headers, timeout=60, trust_env=False) as client:
        yield client
