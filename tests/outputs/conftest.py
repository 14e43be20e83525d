import contextlib
import shutil

import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.gateway.outputs import courier, sink
from dualplane.schemas.codec import encode
from dualplane.schemas.names import routing_key, tenant_of
from dualplane.schemas.results import Event, Result, ResultBatch
from tests.support.sites import apply
from tests.support.webhooks import receiving


@pytest.fixture
async def receiver():
    async with receiving() as started:
        yield started


class Site:
    def __init__(self, local, folder):
        self.local = local
        self.folder = folder

    async def apply(self, text, **options):
        return await apply(
            self.local, self.folder, f"version: 1\ntenants: {{shop: {{}}, yard: {{}}}}\n{text}", **options
        )

    async def emit(self, seq, *types, stream="shop/door"):
        """As a worker would."""
        events = [Event(type=each, zone="dock", label="person", track_id=7) for each in types]
        result = Result(stream=stream, run="r1", seq=seq, status="ok", captured_at=100.5, events=events)
        keys = [routing_key(stream), *([f"events.{routing_key(stream)}"] if events else [])]
        await self.local.data()["rabbitmq"].publish(
            tenant_of(stream), keys, encode(ResultBatch(outcomes=[result])), persistent=True
        )

    async def problems(self, token=None):
        async with contextlib.aclosing(self.local.client(token)) as cluster:
            problems = (await cluster.status()).problems
        return "\n".join(str(each) for each in problems if each.subject.startswith("output"))

    async def has_problem(self, words):
        return words in await self.problems()


@pytest.fixture
async def site(tmp_path, models, monkeypatch):
    monkeypatch.setattr(sink, "_FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(sink, "_LONGEST_PAUSE_S", 0.1)
    monkeypatch.setattr(courier, "_POLL_S", 0.05)
    async with MemoryCluster(tmp_path / "state").running() as local:
        yield Site(local, shutil.copytree(models, tmp_path / "site"))
