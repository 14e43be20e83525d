"""Nothing that is marked as another tenant's or the server's reaches a tenant's token, by any route."""

import re

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from dualplane.runtime.control.store import Store
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.errors import Unauthorized, Unavailable
from dualplane.schemas.records.cluster import Move
from dualplane.schemas.records.jobs import JobRecord, PastJob
from dualplane.worker.executor import BatchExecutor
from tests.support.samples.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import eventually

SITE = """\
version: 1
tenants: {shop: {}, marked-team: {}}
models:
  colours: {source: colours.onnx}
streams:
  shop/tape: {model: colours, source: marked-folder/tape.mp4}
  shop/usb: {model: colours, source: /dev/v4l/by-id/marked-camera}
  shop/till: {model: colours}
  marked-team/marked-door: {model: colours, source: marked-folder/tape.mp4}
subscriptions:
  marked-team/marked-reader: {streams: marked-team/*}
"""
LEAK = re.compile(r"marked|had \d+ streams|was at \d+%|room for [\d.]|DUALPLANE_|/dev/")
OLD_MOVES = (
    "worker-1 had 17 streams and worker-2 had 3",
    "worker-2's compute was at 93% and worker-1's at 20%; moving saves about 4.0 s of waiting a minute",
)
JOB = "a" * 12


async def store_as_the_last_release_did(local):
    store = Store(control := local.control())
    await control.connect()
    await store.refresh()
    moves = tuple(Move(source="worker-1", target="worker-2", reason=reason, at=1.0) for reason in OLD_MOVES)
    assignment = store.records.assignment("shop/till")
    moves += (moves[0].model_copy(update={"target": assignment.worker}),)
    await store.put(assignment.model_copy(update={"moves": moves}))
    reason = "cannot start its container (no space on /var/marked/docker); check its image and command"
    for name, tenant in ((JOB, "shop"), ("b" * 12, "marked-team")):
        job = JobRecord(name=name, tenant=tenant, user="ann", work=ContainerWork(image="busybox"), submitted_at=1.0)
        await store.put(PastJob(name=name, job=job, state="failed", reason=reason, ended_at=2.0))
    await store.announce()
    await control.close()


async def test_no_route_tells_a_tenant_of_others_or_of_the_server(local, http, folder, monkeypatch):
    await local.stop("migrator")  # The only moves are to be ours.
    (folder / "marked-folder").mkdir()
    (folder / "marked-folder" / "tape.mp4").write_bytes(b"no video")
    await apply(local, folder, SITE)
    await http.post("/v1/tokens", json={"role": "admin", "tenant": "marked-team", "name": "marked-token"})
    token = (await http.post("/v1/tokens", json={"role": "admin", "tenant": "shop"})).json()["token"]
    as_shop = {"Authorization": f"Bearer {token}"}

    async def admin_reads(*words):
        text = (await http.get("/v1/status")).text
        return all(word in text for word in words)

    async def told(method, path, **options):
        reply = await http.request(method, path, headers=as_shop, **options)
        assert not LEAK.search(reply.text), (method, path, reply.text)
        return reply

    async def ask_every_route(methods, names):
        routes = (await http.get("/openapi.json")).json()["paths"]
        routes |= {"/dashboard/api/session": ["get"], "/dashboard/api/cameras/{tenant}/{name}": ["get"]}
        for path, name in ((path, name) for path in routes for name in names):
            for method in methods & set(routes[path]):
                url = re.sub(r"\{\w+\}", name, path.replace("{tenant}", "shop").replace("{job}", JOB))
                await told(method, url, json={"pattern": "*", "role": "producer"} if method == "post" else None)

    await http.put("/v1/streams/shop/till", json={})
    await eventually(lambda: admin_reads("marked-folder/tape.mp4 is not a video", "no such device"))
    await store_as_the_last_release_did(local)
    await eventually(lambda: admin_reads(*OLD_MOVES))

    status = (await told("GET", "/v1/status")).json()
    assert "its recording is not a video" in str(status["problems"])
    explanation = (await told("GET", "/v1/streams/shop/till/explanation")).json()
    assert explanation["placement"].endswith("because the load had to be evened out")
    job = (await told("GET", f"/v1/jobs/{JOB}")).json()
    assert job["reason"] == "cannot start its container; check its image and command"
    assert "/var/marked/docker" in (await http.get(f"/v1/jobs/{JOB}")).text
    await ask_every_route({"get"}, ("tape", "usb", "till", "mark"))
    await ask_every_route({"post", "put", "delete"}, ("mark",))

    await apply(local, folder, "version: 1\nmodels: {slow: {source: slow.onnx}}")
    refusal = await told("PUT", "/v1/streams/shop/flood", json={"model": "slow", "fps": 1000})
    assert "the cluster has no room for the 1000 frames/s asked of slow; lower fps" in refusal.json()["error"]

    def fail_in_a_library(*_):
        raise OSError("cannot open /srv/marked/labels.txt")

    monkeypatch.setattr(BatchExecutor, "_succeed", fail_in_a_library)
    result = (await told("POST", "/v1/infer?model=colours", content=jpeg((0, 250, 0)))).json()
    assert (result["status"], "OSError" in result["reason"]) == ("failed", True)

    for fault in (
        Unavailable("cannot reach RabbitMQ at marked-host:5672 (no answer); check DUALPLANE_AMQP_URL"),
        Unauthorized("RabbitMQ at marked-host:5672 refused the credentials; check or renew them"),
    ):

        async def fail(*_, fault=fault):
            raise fault

        monkeypatch.setattr(local.broker, "declare", fail)
        assert (await told("POST", "/v1/subscriptions", json={"pattern": "*"})).status_code == 503
        assert "marked-host" in (await http.post("/v1/subscriptions", json={"pattern": "*"})).text
        with pytest.raises(InvalidStatus, match="503") as refusal:
            await connect(f"{local.url.replace('http', 'ws')}/v1/results", additional_headers=as_shop, proxy=None)
        assert not LEAK.search(refusal.value.response.body.decode())
