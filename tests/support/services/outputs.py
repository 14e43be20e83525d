"""A gateway and an outputs service. The test stands in for the workers."""

import contextlib
import sqlite3
from collections import Counter

import httpx

from dualplane.runtime.control.keys import OUTPUTS_BROKER_USER
from dualplane.runtime.data.plane import Missing
from dualplane.schemas.api.bodies import CreatedToken, TokenRequest
from dualplane.schemas.api.status import Problem
from dualplane.schemas.codec import encode
from dualplane.schemas.names import routing_key, tenant_of
from dualplane.schemas.wire.results import Event, Result, ResultBatch
from tests.support.paths import PROJECT
from tests.support.sites import apply
from tests.support.waiting import eventually


def hook(receiver, more="", path="/in"):
    return f"outputs:\n  shop/hook: {{url: '{receiver.url}{path}', {more}}}\n"


def event(kind="enter", **fields):
    return Event(**{"type": kind, "zone": "dock", "label": "person", "track_id": 7} | fields)


def result(seq, *types, stream="shop/door", run="r1", at=100.5, **fields):
    """Each of `types` may also be a whole event."""
    events = [event(each) if isinstance(each, str) else each for each in types]
    return Result(stream=stream, run=run, seq=seq, status="ok", captured_at=at, events=events, **fields)


class OutputsSite:
    def __init__(self, local, folder):
        self.local = local
        self.folder = folder
        self.data = local.data()
        self.plane = self.data["rabbitmq"]
        self.topology = local.topology(self.data)
        self.services = {}

    async def apply(self, text, shop="{}", **options):
        tenants = f"tenants: {{shop: {shop}, yard: {{}}}}"
        return await apply(self.local, self.folder, f"version: 1\n{tenants}\n{text}", **options)

    async def start(self, *names):
        """By default both. A name is a role, with or without a number."""
        for name in names or ("gateway", "outputs"):
            self.services[name] = await self.local.start(name.partition("-")[0], name)
            if name == "gateway":
                await eventually(self._has_made_the_login)
            elif "gateway" in self.services:
                await eventually(lambda name=name: name in self.services["gateway"]._parts.outputs.services)

    async def stop(self, *names):
        for name in names or reversed(list(self.services)):
            del self.services[name]
            await self.local.stop(name)

    async def restart(self):
        await self.stop()
        await self.start()

    async def listed(self, token=None):
        return {each["name"]: each for each in (await self.ask("GET", "outputs", token)).json()["outputs"]}

    async def has_state(self, state):
        return (await self.listed())["shop/hook"]["state"] == state

    async def _has_made_the_login(self):
        """It has mended the queues by then too."""
        permissions = await self.topology.permissions(OUTPUTS_BROKER_USER)
        return self.services["gateway"]._parts and all(permissions)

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
        await self.listed()  # The status has the outputs' last report, and this fetches one.
        problems = [Problem(**each) for each in (await self.ask("GET", "status", token)).json()["problems"]]
        return "\n".join(str(each) for each in problems if each.subject.startswith("output"))

    async def has_problem(self, words):
        return words in await self.problems()

    def counts(self):
        """What is not 0 of the messages' fates, `kept` and `gaps`, from the metrics."""
        names, counts = {"dualplane_output_kept": "kept", "dualplane_output_gaps_total": "gaps"}, Counter()
        for sample in (
            sample for metric in self.services["outputs"].metrics() for sample in metric.samples if sample.value
        ):
            if name := sample.labels.get("fate", names.get(sample.name)):
                counts[name] += sample.value
        return dict(counts)

    async def reaches(self, **counts):
        with contextlib.suppress(TimeoutError):
            await eventually(lambda: self.counts() == counts)
        assert self.counts() == counts, f"{self.counts()} is not {counts}"


async def is_gone(site, queue):
    with contextlib.suppress(Missing):
        await site.plane.backlog(queue)
        return False
    return True


def write_sample_database(folder):
    path = folder / "outputs" / "outputs.sqlite"
    path.parent.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript((PROJECT / "tests/compatibility/v1/outputs.sql").read_text())
    return path
