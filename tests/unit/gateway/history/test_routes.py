"""The history's routes, on a gateway that asks a stand-in for the history service."""

import asyncio
import base64
import logging
from collections import Counter
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from dualplane.gateway.auth.access import digest
from dualplane.gateway.history import service
from dualplane.gateway.http.app import create_app
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.store import Store
from dualplane.runtime.http.server import HttpServer
from dualplane.schemas.api.picture_links import picture_link
from dualplane.schemas.records.cluster import SiteRecord, StreamRecord, TenantRecord, TokenRecord
from dualplane.schemas.site.spec import StreamSpec, TenantSpec
from tests.support.services.gateways import FIRST_TOKEN, Gateways

KEY, PICTURE, NOW = "k" * 32, "a" * 32, 1_779_262_200  # 09:30 in Berlin.
TOPICS = ("events", "counts", "uptime", "outcomes")


class FakeHistory:
    """Notes what it is asked, and has nothing but one picture and the uptime of one deleted stream."""

    def __init__(self):
        self.asked, self.failure, self.app = [], None, FastAPI()
        self.app.post("/{topic}")(self.answer)
        self.app.get("/pictures/{tenant}/{picture}")(self.picture)

    async def answer(self, topic: str, request: Request):
        self.asked.append(query := await request.json())
        was_up = {"stream": "shop/old", "start": NOW, "end": NOW, "up_s": 1, "down_s": 0, "share": 1, "spells": []}
        streams = [was_up] if query["streams"] == "shop/old" else []
        return self.failure or {"timezone": "UTC", "events": [], "next": "-there", "streams": streams}

    async def picture(self, tenant: str, picture: str, wait_s: float):
        self.asked.append((tenant, picture, wait_s))
        return self.failure or Response(b"jpeg")


@pytest.fixture
async def site(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=NOW)
    monkeypatch.setattr(service, "wall_s", lambda: clock.now)
    history, servers = FakeHistory(), [HttpServer("127.0.0.1", 0) for _ in range(2)]
    gateway = await Gateways(tmp_path).start("one", history_url=servers[0].url, history_key=KEY)
    [store] = (each for each in gateway.for_routes if isinstance(each, Store))
    await store.put(SiteRecord(timezone="Europe/Berlin"))
    for tenant in ("shop", "bank"):
        await store.put(TenantRecord(name=tenant))
        await store.put(StreamRecord(name=f"{tenant}/{tenant}-door", spec=StreamSpec(model="model")))
    for role in ("subscriber", "producer"):
        sha256 = digest(f"dp_{role}_1")
        await store.put(TokenRecord(name=role, role=role, tenant="shop", sha256=sha256, label="", created_at=NOW))
    apps = history.app, create_app(gateway.for_routes, gateway.authenticator, gateway.disks, Counter())
    tasks = [asyncio.create_task(server.serve(app)) for server, app in zip(servers, apps, strict=True)]
    async with httpx.AsyncClient(base_url=servers[1].url, trust_env=False) as http:

        async def get(path, by="subscriber"):
            token = {"admin": FIRST_TOKEN, "files": "files"}.get(by, f"dp_{by}_1")
            return await http.get(path, headers={"Authorization": f"Bearer {token}"} if by else {})

        yield SimpleNamespace(get=get, http=http, history=history, clock=clock, store=store)
    await gateway.history.close()
    await asyncio.gather(*(server.stop() for server in servers), *tasks)


def link(tenant="shop", key=KEY, expires=NOW + 60):
    return picture_link("", Keys({"history": key}).link_key(), tenant, PICTURE, expires)


async def test_a_tenants_question_is_kept_to_its_tenant(site):
    for topic in TOPICS:
        for typed, asked in {"": "*", "*": "*", "*/*": "*", "*/b*": "b*", "shop-door": "shop-door"}.items():
            assert (await site.get(f"/v1/{topic}?stream={typed}")).is_success
            assert site.history.asked.pop()["streams"] == f"shop/{asked}"
        for theirs in ("bank/*", "bank/bank-door", "bank/none", "default/*"):
            assert (await site.get(f"/v1/{topic}?stream={theirs}")).status_code == 403
    assert (await site.get(f"/v1/pictures/bank/{PICTURE}")).status_code == 403
    assert (await site.get(f"/v1/pictures/shop/{PICTURE}%3F")).status_code == 400
    assert site.history.asked == []
    await site.get("/v1/events", by="admin")
    assert site.history.asked.pop()["streams"] == "*/*"


async def test_only_those_who_may_subscribe_get_events_counts_and_pictures(site):
    paths = (*TOPICS, f"pictures/shop/{PICTURE}")
    statuses = {
        by: [(await site.get(f"/v1/{path}", by)).status_code for path in paths] for by in ("producer", "files", None)
    }
    assert statuses == {"producer": [403, 403, 200, 200, 403], "files": [403] * 5, None: [401] * 5}


async def test_filters_and_times_reach_the_history_as_they_were_meant(site):
    await site.get(
        "/v1/events?since=03:10&until=2026-05-20T09:00+02:00&type=Enter,leave&zone=a&zone=&label=tench,+fish"
    )
    asked = site.history.asked.pop()
    assert (asked["since"], asked["until"], asked["timezone"]) == (NOW - 380 * 60, NOW - 1800, "Europe/Berlin")
    assert (asked["types"], asked["zones"], asked["labels"]) == (["enter", "leave"], ["a"], ["tench, fish"])


async def test_uptime_until_now_is_open_so_that_a_spell_can_be_ongoing(site):
    for query in ("", "until=now"):
        await site.get(f"/v1/uptime?{query}")
    assert [(each["since"], each["until"] > NOW + 3600) for each in site.history.asked] == [(NOW - 34_200, True)] * 2


async def test_an_age_does_not_shift_from_page_to_page(site):
    cursor = (await site.get("/v1/events?since=2h")).json()["next"]
    site.clock.now += 600
    await site.get(f"/v1/events?since=2h&cursor={cursor}")
    assert [(each["since"], each["cursor"]) for each in site.history.asked] == [
        (NOW - 7200, None),
        (NOW - 7200, "-there"),
    ]


async def test_a_cursor_tells_nothing_and_serves_no_other_tenant(site):
    cursor = (await site.get("/v1/events?stream=bank/*", by="admin")).json()["next"]
    assert b"there" not in base64.urlsafe_b64decode(f"{cursor[1:]}==")
    for typed in (cursor, "c", "c1", "é", cursor[:9]):
        assert (await site.get(f"/v1/events?cursor={typed}")).status_code == 400


async def test_mistakes_are_named_with_their_fix(site):
    for query, said in {
        "streams=a": "did you mean 'stream'?",
        "type=entre": "did you mean 'enter'?",
        "since=soon": "since: 'soon' is not a time; write",
        "limit=0": "limit: ",
        "cursor=nonsense": "give the `next` of the page before",
        "label=%00": "cannot be printed",
    }.items():
        reply = await site.get(f"/v1/events?{query}")
        assert (reply.status_code, said in reply.json()["error"]) == (400, True), reply.text


async def test_a_stream_that_never_was_gets_a_suggestion_from_the_callers_own(site):
    reply = await site.get("/v1/counts?stream=bank-door")
    assert (reply.status_code, reply.json()["error"].split("; ")[1]) == (404, "did you mean 'shop/shop-door'?")
    assert (await site.get("/v1/counts?stream=old")).is_success
    assert (await site.get("/v1/counts?stream=shopp/*", by="admin")).status_code == 404


async def test_a_link_opens_its_picture_without_a_token_and_is_not_logged(site, caplog):
    caplog.set_level(logging.DEBUG)
    reply = await site.get(link(), by=None)
    assert (reply.content, reply.headers["content-type"]) == (b"jpeg", "image/jpeg")
    assert (reply.headers["x-content-type-options"], reply.headers["cache-control"][:7]) == ("nosniff", "private")
    assert site.history.asked == [("shop", PICTURE, service.PICTURE_WAIT_S)]
    assert (await site.http.head(link())).is_success
    # pytest also listens to loggers that are cut off from the log.
    logged = {each.name for each in caplog.records if link()[-60:] in each.getMessage()}
    assert {name for name in logged if logging.getLogger(name).propagate} <= {"httpx"}  # This test's own client.


async def test_a_link_that_was_changed_or_has_ended_opens_nothing(site):
    changed = [
        link().replace(*each) for each in (("shop", "bank"), (PICTURE, "b" * 32), (str(NOW + 60), str(NOW + 61)))
    ]
    for path in (*changed, link(key="x" * 32), link(expires=NOW), link("gone"), link().replace("/a", "é/a")):
        assert (await site.get(path, by=None)).is_client_error, path
    await site.store.put(TenantRecord(name="shop", spec=TenantSpec(pictures=False)))
    assert "turned off" in (await site.get(link(), by=None)).text
    assert site.history.asked == []


@pytest.mark.parametrize(
    ("status", "line", "told"),
    [
        (400, "refused a value: column db.series.label", "cannot look for such a value; check the filters"),
        (503, "did not answer in 18 s; ask for a shorter period or fewer streams", "ask for a shorter period"),
    ],
)
async def test_a_tenant_is_told_how_to_mend_a_question_but_nothing_of_the_database(site, status, line, told):
    site.history.failure = JSONResponse({"error": f"the history's database {line}"}, status)
    text = (await site.get("/v1/events")).text
    assert (told in text, "database" in text, "db." in text) == (True, False, False)


async def test_only_the_clusters_admin_is_told_what_is_wrong_with_the_history(site):
    site.history.failure = JSONResponse({"error": "cannot reach db.internal:5432; start it"}, 503)
    replies = [await site.get("/v1/events", "admin"), await site.get("/v1/events"), await site.get(link(), None)]
    assert [(each.status_code, "db.internal" in each.text) for each in replies] == [
        (503, True),
        (503, False),
        (503, False),
    ]
