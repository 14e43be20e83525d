"""What each token may do at the gateway. tests/integration/cli/test_access.py has the broker's side."""

import contextlib

import pytest
from pydantic import SecretStr
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from dualplane.gateway.auth.broker_users import broker_url
from dualplane.runtime.service.settings import Settings
from tests.support.api import bearer, create
from tests.support.samples.models import jpeg
from tests.support.sites import apply
from tests.support.waiting import take


async def test_each_role_may_do_its_own_work_in_its_own_tenant_and_no_more(http):
    def requests(tenant):
        return {
            "open": ("PUT", f"/v1/streams/{tenant}/cam", {"model": "colours"}),
            "locate": ("GET", f"/v1/streams/{tenant}/cam", None),
            "run": ("POST", f"/v1/streams/{tenant}/cam/runs", None),
            "end": ("POST", f"/v1/streams/{tenant}/cam/runs/r/end", {"count": 0}),
            "frame": ("POST", f"/v1/streams/{tenant}/cam/frames", None),
            "infer": ("POST", f"/v1/infer?model=colours&tenant={tenant}", None),
            "delete": ("DELETE", f"/v1/streams/{tenant}/nothing", None),
            "subscribe": ("POST", "/v1/subscriptions", {"pattern": f"{tenant}/*", "durable": "d"}),
            "cursor": ("PUT", f"/v1/subscriptions/{tenant}/d/cursor", {"positions": []}),
            "unsubscribe": ("DELETE", f"/v1/subscriptions/{tenant}/d", None),
            "token": ("POST", "/v1/tokens", {"role": "subscriber", "tenant": tenant}),
            "site": ("PUT", "/v1/site", {"streams": {f"{tenant}/x": {"model": "colours", "source": "/etc"}}}),
            "upload": ("PUT", f"/v1/model-files/{'0' * 64}", None),
            "download": ("GET", f"/v1/model-files/{'0' * 64}", None),
        }

    async def allowed(token, tenant):
        return {
            name
            for name, (method, path, body) in requests(tenant).items()
            if (await http.request(method, path, json=body, headers=bearer(token))).status_code != 403
        }

    producing = {"open", "locate", "run", "end", "frame", "infer", "delete"}
    subscribing = {"subscribe", "cursor", "unsubscribe"}
    expected = {"producer": producing, "subscriber": subscribing, "admin": producing | subscribing | {"token"}}
    for role, own_work in expected.items():
        token = await create(http, role, "shop")
        assert (await allowed(token, "shop"), await allowed(token, "default")) == (own_work, set())

    for tenant in ("shop", "default"):
        await http.post("/v1/subscriptions", json={"pattern": f"{tenant}/*", "durable": "d"})
    for headers, names in ((bearer(token), ["shop/d"]), (None, ["default/d", "shop/d"])):
        listed = (await http.get("/v1/subscriptions", headers=headers)).json()["subscriptions"]
        assert [(each["name"], each["backlog"], each["has_reader"]) for each in listed] == [
            (n, 0, False) for n in names
        ]


async def test_a_tenant_cannot_make_the_cluster_fetch_a_model_or_open_a_source(http):
    admin = bearer(await create(http, "admin", "shop"))
    assert (await http.put("/v1/streams/shop/cam", json={"model": "resnet-18"}, headers=admin)).status_code == 404
    assert (await http.post("/v1/infer?model=resnet-18", headers=admin)).status_code == 404
    await http.put("/v1/streams/shop/cam", json={"model": "colours", "source": "/etc"}, headers=admin)
    status = (await http.get("/v1/status")).json()
    assert ([model["name"] for model in status["models"]], status["streams"][0]["ingest"]) == (["colours"], None)


async def test_a_tenant_sees_only_its_own_results_status_and_tokens(local, cluster, http):
    admin, other = await create(http, "admin", "shop", name="boss"), await create(http, "producer")
    async with contextlib.aclosing(local.client(admin["token"])) as tenant, tenant.subscribe("*") as results:
        for name in ("secret", "shop/cam"):
            async with cluster.publish(name, model="colours") as stream:
                await stream.send(jpeg())
        assert [result.stream for result in await take(results, 1)] == ["shop/cam"]
        status = await tenant.status()
    assert ([stream.name for stream in status.streams], status.workers) == (["shop/cam"], [])
    assert [each["name"] for each in (await http.get("/v1/tokens", headers=bearer(admin))).json()["tokens"]] == ["boss"]
    assert (await http.delete(f"/v1/tokens/{other['id']}", headers=bearer(admin))).status_code == 404
    assert (await create(http, "admin", by=bearer(admin)))["tenant"] == "shop"


async def test_only_a_tokens_hash_is_stored_or_listed(local, http):
    secret = (await create(http, "producer", "shop"))["token"].rpartition("_")[2]
    assert secret not in (await http.get("/v1/tokens")).text
    assert not any(secret.encode() in (entry.value or b"") for entry in local.nats.entries.values())


async def test_revoking_ends_a_websocket_and_refuses_the_next(local, http):
    token = await create(http, "subscriber", "shop", name="wall")
    url = f"{local.url.replace('http', 'ws')}/v1/results"
    async with connect(url, additional_headers=bearer(token), proxy=None) as socket:
        assert (await http.delete("/v1/tokens/wall")).json()["id"] == token["id"]
        with pytest.raises(ConnectionClosedError, match="revoked"):
            await socket.recv()
    with pytest.raises(InvalidStatus, match="401"):
        await connect(url, additional_headers=bearer(token), proxy=None)


async def test_rotating_the_admin_token_ends_its_websockets(local, http):
    url = f"{local.url.replace('http', 'ws')}/v1/results"
    async with connect(url, additional_headers=bearer({"token": local.token}), proxy=None) as socket:
        rotated = (await http.post("/v1/admin-token")).json()
        with pytest.raises(ConnectionClosedError, match="replaced"):
            await socket.recv()
    assert [(await http.get("/v1/status", headers=by)).status_code for by in (None, bearer(rotated))] == [401, 200]


async def test_a_pruned_tenants_tokens_do_not_work_for_its_successor(local, folder, http):
    token = await create(http, "producer", "shop")
    await apply(local, folder, "version: 1", prune=True)
    await apply(local, folder, "version: 1\ntenants: {shop: {}}")
    assert (await http.get("/v1/status", headers=bearer(token))).status_code == 401


@pytest.mark.parametrize(
    ("host", "url"),
    [("gateway", "amqp://rabbitmq:5672"), ("box.example", "amqp://box.example:15000"), ("::1", "amqp://[::1]:15000")],
)
def test_a_client_is_told_a_broker_address_that_it_can_reach(host, url):
    settings = Settings(
        amqp_url=SecretStr("amqp://me:secret@rabbitmq:5672"),
        client_amqp_url="amqp://{host}:15000",
        inner_hosts="other, Gateway",
    )
    assert broker_url(settings, host) == url
