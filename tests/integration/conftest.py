"""A cluster in memory. The folders whose tests need real brokers have a `local` and a `cluster` of their own."""

import contextlib
import shutil

import httpx
import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from tests.support.sites import BASE, apply


@pytest.fixture
def folder(tmp_path, models):
    return shutil.copytree(models, tmp_path / "site")


@pytest.fixture
async def local(tmp_path, folder):
    """Every service in this event loop, on the in-memory planes, with the model `colours` and the tenant `shop`."""
    async with MemoryCluster(tmp_path / "state", workers=2).running() as running:
        await apply(running, folder, BASE)
        yield running


@pytest.fixture
async def cluster(local):
    async with contextlib.aclosing(local.client()) as client:
        yield client


@pytest.fixture
async def http(local):
    headers = {"Authorization": f"Bearer {local.token}"}
    async with httpx.AsyncClient(base_url=local.url, headers=headers, timeout=60, trust_env=False) as client:
        yield client
