"""A gateway and a history service. The test stands in for the workers."""

import contextlib
import time

import httpx

from dualplane.runtime.control.keys import HISTORY_BROKER_USER, OUTPUTS_BROKER_USER
from dualplane.runtime.data.brokers import close_all
from dualplane.schemas.codec import encode
from dualplane.schemas.names import events_key, routing_key
from dualplane.schemas.wire.history import PICTURES_KEY, EventPicture
from dualplane.schemas.wire.queues import history_queue, history_queues
from dualplane.schemas.wire.results import Event, Result, ResultBatch
from tests.support.sites import apply
from tests.support.waiting import eventually

SITE = """\
version: 1
tenants: {shop: {}, yard: {}}
models:
  squares: {source: squares.onnx}
streams:
  shop/door:
    model: squares
    zones: {dock: {points: [[0, 0], [1, 0], [1, 1]]}}
    lines: {gate: {points: [[0, 0], [1, 1]]}}
"""


def eventful(seq, stream="shop/door", **fields):
    event = Event(**{"type": "enter", "zone": "dock", "label": "person", "track_id": seq, "occupancy": 1} | fields)
    return Result(stream=stream, run="r1", seq=seq, status="ok", captured_at=time.time() - 60, events=[event])


class HistorySite:
    def __init__(self, local, folder):
        self.local, self.folder = local, folder
        self.data = local.data()
        self.topology = local.topology(self.data)
        self.services = {}
        headers = {"Authorization": f"Bearer {local.token}"}
        self.http = httpx.AsyncClient(base_url=f"{local.url}/v1", headers=headers, trust_env=False, timeout=60)

    async def start(self, name):
        self.services[name] = await self.local.start(name.partition("-")[0], name)
        if name == "gateway":
            await eventually(lambda: self.services[name]._parts)

    async def stop(self, name):
        del self.services[name]
        await self.local.stop(name)

    async def apply(self, text=SITE, **options):
        await apply(self.local, self.folder, text, **options)

    async def send(self, key, body, tenant="shop", broker=None):
        await self.data[broker or next(iter(self.data))].publish(tenant, [key], body, persistent=True)

    async def emit(self, *results, **where):
        await self.send(events_key(routing_key(results[0].stream)), encode(ResultBatch(outcomes=results)), **where)

    async def send_picture(self, picture, image):
        await self.send(PICTURES_KEY, encode(EventPicture(id=picture, stream="shop/door", image=image)))

    async def stored(self, stream="shop/*"):
        """The frames that have a stored event, or None while there is no answer or the history is behind."""
        page = (await self.http.get("/events", params={"stream": stream, "limit": 1000})).json()
        return None if page.get("behind", True) else sorted(event["seq"] for event in page["events"])

    async def stores(self, seqs, stream="shop/*"):
        async def has_them():
            return await self.stored(stream) == list(seqs)

        with contextlib.suppress(TimeoutError):
            await eventually(has_them)
        assert await self.stored(stream) == list(seqs)

    async def depth(self, kind="events"):
        return await next(iter(self.data.values())).backlog(history_queue("shop", kind))

    async def problems(self):
        """The history's."""
        problems = (await self.http.get("/status")).json()["problems"]
        lines = (f"{each['subject']}: {each['message']}; {each['fix']}" for each in problems)
        return "\n".join(line for line in lines if line.startswith("history"))

    async def has_problem(self, words):
        async def is_shown():
            return words in await self.problems()

        return await eventually(is_shown)

    async def has_no_problem(self):
        async def is_clear():
            return not await self.problems()

        return await eventually(is_clear)


@contextlib.asynccontextmanager
async def running_history_site(local, folder):
    """With the gateway alone started. It leaves a shared broker as it found it."""
    site = HistorySite(local, folder)
    try:
        await site.start("gateway")
        await site.apply()
        yield site
    finally:
        for name in reversed(list(site.services)):
            await site.stop(name)
        for user in (HISTORY_BROKER_USER, OUTPUTS_BROKER_USER):
            await site.topology.revoke(user)
        for tenant in ("shop", "yard"):
            await site.topology.remove_tenant(tenant)
        for queue in history_queues("default"):
            await site.topology.delete(queue)
        await site.http.aclose()
        await site.topology.close()
        await close_all(site.data)
