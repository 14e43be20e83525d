import contextlib
import shutil
from collections import Counter

import httpx
import pytest

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.gateway import wiring
from dualplane.gateway.outputs import courier, sink
from dualplane.runtime.data.brokers import close_all
from dualplane.schemas.api.bodies import CreatedToken, TokenRequest
from dualplane.schemas.api.status import Problem
from dualplane.schemas.codec import encode
from dualplane.schemas.names import routing_key, tenant_of
from dualplane.schemas.wire.results import Event, Result, ResultBatch
from tests.support.clusters.on_rabbit import OnRabbit
from tests.support.fakes.webhooks import receiving
from tests.support.sites import apply
from tests.support.waiting import eventually


@pytest.fixture
async def receiver():
    async with receiving() as started:
        yield started


def hook(receiver, more="", path="/in"):
    return f"outputs:\n  shop/hook: {{url: '{receiver.url}{path}', {more}}}\n"


def result(seq, *types, stream="shop/door", run="r1", **fields):
    events = [Event(type=each, zone="dock", label="person", track_id=7) for each in types]
    return Result(stream=stream, run=run, seq=seq, status="ok", captured_at=100.5, events=events, **fields)


class Site:
    def __init__(self, local, folder):
        self.local = local
        self.folder = folder
        self.data = local.data()
        self.plane = self.data["rabbitmq"]
        self.topology = local.topology(self.data)
        self.gateway = None

    async def apply(self, text, shop="{}", **options):
        tenants = f"tenants: {{shop: {shop}, yard: {{}}}}"
        return await apply(self.local, self.folder, f"version: 1\n{tenants}\n{text}", **options)

    async def start_gateway(self):
        self.gateway = await self.local.start("gateway", "gateway")
        await eventually(lambda: self.gateway._parts)  # It has mended the queues by then.

    async def restart_gateway(self):
        await self.local.stop("gateway")
        await self.start_gateway()

    async def emit(self, seq, *types, **fields):
        await self.publish(result(seq, *types, **fields))

    async def publish(self, *outcomes):
        """As a worker would."""
        stream = outcomes[0].stream if outcomes else "shop/door"
        has_events = any(getattr(each, "events", None) for each in outcomes)
        keys = [routing_key(stream), *([f"events.{routing_key(stream)}"] if has_events else [])]
        await self.plane.publish(tenant_of(stream), keys, encode(ResultBatch(outcomes=outcomes)), persistent=has_events)

    async def ask(self, method, path, token=None):
        headers = {"Authorization": f"Bearer {token or self.local.token}"}
        async with httpx.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=60) as http:
            return await http.request(method, f"{self.local.url}/v1/{path}")

    async def token(self, role, tenant):
        async with contextlib.aclosing(self.local.gateway()) as gateway:
            return (await gateway.ask(CreatedToken, "POST", "tokens", TokenRequest(role=role, tenant=tenant))).token

    async def problems(self, token=None):
        problems = [Problem(**each) for each in (await self.ask("GET", "status", token)).json()["problems"]]
        return "\n".join(str(each) for each in problems if each.subject.startswith("output"))

    async def has_problem(self, words):
        return words in await self.problems()

    def counts(self):
        """What is not 0 of `sent`, `rejected`, `shed`, `discarded`, `kept` and `gaps`, from the metrics."""
        names, counts = {"dualplane_output_kept": "kept", "dualplane_output_gaps_total": "gaps"}, Counter()
        for sample in (sample for metric in self.gateway.metrics() for sample in metric.samples if sample.value):
            if name := sample.labels.get("fate", names.get(sample.name)):
                counts[name] += sample.value
        return dict(counts)

    async def reaches(self, **counts):
        with contextlib.suppress(TimeoutError):
            await eventually(lambda: self.counts() == counts)
        assert self.counts() == counts


@pytest.fixture
def _hurried(monkeypatch):
    monkeypatch.setattr(sink, "_FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(sink, "_LONGEST_PAUSE_S", 0.1)
    monkeypatch.setattr(courier, "_POLL_S", 0.05)
    monkeypatch.setattr(wiring, "REPAIR_PERIOD_S", 0.3)


@contextlib.asynccontextmanager
async def with_gateway(local, folder):
    site = Site(local, folder)
    await site.start_gateway()
    try:
        yield site
    finally:
        await local.stop("gateway")
        for tenant in ("shop", "yard"):
            await site.topology.remove_tenant(tenant)
        await site.topology.close()
        await close_all(site.data)


@pytest.fixture
async def site(tmp_path, _hurried):
    async with with_gateway(MemoryCluster(tmp_path / "state"), tmp_path) as started:
        yield started


@pytest.fixture(params=[pytest.param("rabbitmq", marks=pytest.mark.brokers)])
async def real_site(brokers, tmp_path, _hurried):
    async with with_gateway(OnRabbit(tmp_path / "state", brokers), tmp_path) as started:
        yield started


@pytest.fixture
async def whole_site(tmp_path, models, _hurried):
    """With workers and the other services."""
    async with MemoryCluster(tmp_path / "state").running() as local:
        yield Site(local, shutil.copytree(models, tmp_path / "site"))
