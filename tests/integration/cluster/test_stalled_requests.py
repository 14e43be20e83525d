"""One tenant's stalled requests cost the gateway little, and shut out nobody else."""

import asyncio
import json
import shutil
from types import SimpleNamespace

import pytest

from dualplane.gateway.http import middleware
from dualplane.gateway.jobs.files import JobFiles
from dualplane.runtime.http import budget, server
from dualplane.schemas.errors import Refused
from dualplane.schemas.limits import MAX_FRAME_BYTES, MIB
from tests.support.raw_http import UPGRADE, RawClients, head, until_closed
from tests.support.samples.models import jpeg

INFER = "/v1/infer?model=colours"


@pytest.fixture
def _small_limits(monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(budget, "WAIT_TIMEOUT_S", 0.1)
    monkeypatch.setattr(middleware, "MAX_BUFFERED_BYTES", 2 * MAX_FRAME_BYTES)
    monkeypatch.setattr(server, "STALL_TIMEOUT_S", 1000)


async def answer(reader):
    lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
    length = next((int(line.split(":")[1]) for line in lines if line.startswith("content-length")), 0)
    body = await reader.readexactly(length)
    return int(lines[0].split()[1]), json.loads(body)["error"] if body else None


@pytest.mark.usefixtures("_small_limits")
async def test_a_tenant_at_every_limit_is_told_so_and_others_are_served(local, http, monkeypatch):
    async def token(tenant):
        return (await http.post("/v1/tokens", json={"role": "admin", "tenant": tenant})).json()["token"]

    shop, shop_too, other = await token("shop"), await token("shop"), await token("default")
    with RawClients() as clients:

        async def ask(line, token, length=None, **headers):
            reader, _ = await clients.send(local.url, head(line, token, length, **headers))
            return await answer(reader)

        async def upload(token, length):
            """The gateway says 100 when it starts to read."""
            return await ask(f"POST {INFER}", token, length, Expect="100-continue")

        assert (await upload("wrong", MIB))[0] == 401
        assert [await upload(shop, MAX_FRAME_BYTES) for _ in range(2)] == [(100, None)] * 2
        status, why = await upload(shop_too, MIB)
        assert (status, "tenant shop may have 16 MiB of request bodies" in why) == (429, True)
        assert [await upload(shop, 1000) for _ in range(6)] == [(100, None)] * 6
        status, why = await upload(shop_too, 1000)
        assert (status, "8 requests with a body" in why) == (429, True)
        assert [await ask("GET /v1/results", shop, **UPGRADE) for _ in range(8)] == [(101, None)] * 8
        status, why = await ask("GET /v1/results", shop, **UPGRADE)
        assert (status, "8 WebSockets" in why) == (429, True)
        for _ in range(20):
            await clients.send(local.url, b"GET /v1/sta", source="127.0.0.2")

        for caller in (local.token, shop, other):
            assert (await http.get("/v1/status", headers={"Authorization": f"Bearer {caller}"})).status_code == 200
        padded = jpeg((0, 250, 0)) + bytes(4 * MIB)
        result = await http.post(INFER, content=padded, headers={"Authorization": f"Bearer {other}"})
        assert result.json()["status"] == "ok"

        monkeypatch.setattr(server, "STALL_TIMEOUT_S", 0.1)
        for line in (f"POST {INFER}", "PUT /v1/site", "POST /v1/job-videos", "PUT /v1/model-files/" + "0" * 64):
            reader, _ = await clients.send(local.url, head(line, local.token, 1000) + b"{")
            reply = await until_closed(reader)
            assert (reply[9:12], b"body stopped" in reply) == (b"408", True), reply


async def test_replies_that_nobody_reads_are_bounded(monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BUFFERED_BYTES", 2 * MIB)
    limits, statuses, read = middleware.RequestLimits(), [], asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(MIB)})

    async def send(message):
        if "status" in message:
            statuses.append(message["status"])
        await read.wait()

    scope = {"type": "http", "method": "GET", "path": "/v1/jobs/1/log", "headers": []}
    serving = asyncio.gather(*(limits.serve(app, party, scope, None, send) for party in "aaab"))
    await asyncio.sleep(0)
    read.set()
    await serving
    assert statuses == [200, 200, 429, 200]


def test_an_upload_that_never_ends_keeps_the_disk_from_no_other_tenant(tmp_path, monkeypatch):
    disk = SimpleNamespace(total=2**40, free=4096 * MIB + 3 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    files = JobFiles(tmp_path)
    with files.new_video("shop", 2 * MIB) as (_, stalled):
        with pytest.raises(Refused, match="no room"), files.new_video("shop", 2 * MIB):
            pass
        with files.new_video("yard", 3 * MIB):
            disk.free -= 3 * MIB
        with pytest.raises(Refused, match="no room"):
            files.write_video(stalled, b"more")
