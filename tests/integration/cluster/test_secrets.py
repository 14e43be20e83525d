import contextlib
import shutil

import pytest

from dualplane.gateway import wiring
from dualplane.media.cameras.camera import Camera
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.cluster import StreamRecord
from tests.support.fakes.cameras import PASSWORD, HttpCamera
from tests.support.fakes.webhooks import receiving
from tests.support.secrets import found_in, leaks, opened_records
from tests.support.sites import apply, stream_status
from tests.support.waiting import eventually

MARKS = [PASSWORD, "marked-query", "marked-path", "marked-secret", "marked-variable", "marked-next"]


def told(applied):
    return [f"{change.action} {change.kind}" for change in applied.changes]


async def test_secrets_reach_their_readers_alone_through_an_upgrade_and_the_loss_of_the_keys(
    local, cluster, http, folder, tmp_path, monkeypatch, caplog
):
    heard, connections = [], []
    publish, connect = MemoryControlPlane.publish, Camera._stay_connected
    monkeypatch.setattr(MemoryControlPlane, "publish", lambda *call: (heard.append(call[2]), publish(*call))[1])
    monkeypatch.setattr(Camera, "_stay_connected", lambda camera: (connections.append(camera), connect(camera))[1])
    monkeypatch.setattr(wiring, "REPAIR_PERIOD_S", 0.1)
    caplog.set_level("DEBUG", "dualplane")

    async def restart(*roles):
        for role in roles:
            await local.stop(role)
        for role in roles:
            started = await local.start(role, role)
        await eventually(lambda: started._parts)

    async def is_online():
        return (await stream_status(cluster, "shop/door")).camera == "online"

    async def key_problems():
        return {each.subject for each in (await cluster.status()).problems if "apply the site file again" in each.fix}

    async def is_one_problem():
        told_why = "another key" in ((await stream_status(tenant, "shop/door")).reason or "")
        felt = [each.cause for each in (await tenant.status()).problems]
        return told_why and (await key_problems(), felt) == ({"secrets"}, ["key_lost"])

    async def all_is_well():
        return await is_online() and not await key_problems()

    token = (await http.post("/v1/tokens", json={"role": "admin", "tenant": "shop"})).json()["token"]
    with HttpCamera("Basic") as camera:
        async with receiving() as hook, contextlib.aclosing(local.client(token)) as tenant:
            site = f"""
                version: 1
                images: [train]
                streams:
                  shop/door: {{model: colours, source: '{camera.url("snapshot")}?key=marked-query', deadline: 30s,
                               username: admin, password: '{PASSWORD}'}}
                outputs:
                  shop/hook: {{url: '{hook.url}/marked-path', secret: marked-secret, send: results}}
                """
            await apply(local, folder, site)
            await cluster.jobs.submit_container("train", env={"TOKEN": "marked-variable"})
            await eventually(is_online)
            assert (await eventually(lambda: hook.requests))[0].path == "/marked-path"
            assert told(await apply(local, folder, site)) == []
            changed = site.replace(PASSWORD, "marked-next")
            assert told(await apply(local, folder, changed, dry_run=True)) == ["change stream"]
            stored = b"".join(entry.value or b"" for entry in local.nats.entries.values())
            assert found_in(stored + b"".join(heard) + caplog.text.encode(), MARKS) == set()

            await local.stop("gateway")
            await (control := local.control()).connect()
            await (version_1 := Store(control)).refresh()
            await version_1.put((await opened_records(local)).of(StreamRecord)["shop/door"])
            gateway = await local.start("gateway", "gateway")
            await eventually(
                lambda: gateway._parts and PASSWORD.encode() not in local.nats.entries["stream/shop/door"].value
            )
            hook.requests.clear()
            await eventually(lambda: len(hook.requests) > 3)
            assert (len(connections), told(await apply(local, folder, site))) == (1, [])

            shutil.rmtree(tmp_path / "state/keys")
            await restart("ingest", "gateway")
            await eventually(is_one_problem)
            hook.requests.clear()
            await local.stop("scheduler")  # So that ingest's last report is of the secrets that were lost.
            assert told(await apply(local, folder, site)) == ["change output", "change stream"]
            assert "another key" not in ((await stream_status(cluster, "shop/door")).reason or "")
            await local.start("scheduler", "scheduler")
            await eventually(all_is_well)
            assert (await eventually(lambda: hook.requests))[0].path == "/marked-path"
    assert leaks(tmp_path / "state", MARKS) == {}


async def test_a_models_url_is_refused_without_its_login(local, folder):
    with pytest.raises(InvalidInput, match="cannot be a URL") as refusal:
        await apply(local, folder, "version: 1\nmodels: {m: {source: 'https://me:hunter2@models.example/m.onnx'}}")
    assert "hunter2" not in str(refusal.value)
