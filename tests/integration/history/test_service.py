import asyncio
import time

import httpx
import pytest
from pydantic import SecretStr

from dualplane.cli.local.in_memory import MemoryCluster
from dualplane.gateway import wiring
from dualplane.history import progress, reader, threads
from dualplane.history.store.history_store import HistoryStore
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.memory.data import MemoryBroker
from dualplane.runtime.service.base import Tick
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import Refused, Unavailable
from dualplane.schemas.records.cluster import TenantRecord
from dualplane.schemas.wire.history import REPORTS_KEY, OutcomeReport, OutcomeSpan, StreamOutcomes
from dualplane.schemas.wire.queues import history_queue
from tests.support.clusters.on_rabbit import OnRabbit
from tests.support.databases.postgresql import running_postgresql
from tests.support.services.history import SITE, eventful, running_history_site
from tests.support.waiting import eventually

PICTURE = "ab" * 16


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(wiring, "REPAIR_PERIOD_S", 0.3)
    monkeypatch.setattr(reader, "_SLOW_S", 0.3)
    monkeypatch.setattr(reader, "_MOST_PAUSE_S", 0.1)
    monkeypatch.setattr(threads, "_MOST_PAUSE_S", 0.1)
    monkeypatch.setattr(progress, "_PATIENCE_S", 0.5)


@pytest.fixture
async def site(tmp_path, folder):
    local = MemoryCluster(tmp_path / "state", history=True)
    local.brokers["second"] = MemoryBroker()
    async with running_history_site(local, folder) as running:
        await running.start("history")
        yield running


@pytest.mark.brokers
async def test_nothing_is_lost_while_the_service_or_its_database_is_down(brokers, tmp_path, folder, monkeypatch):
    monkeypatch.setitem(reader._PREFETCH, "events", 16)
    async with running_history_site(OnRabbit(tmp_path / "state", brokers, history=True), folder) as site:
        await asyncio.gather(*(site.emit(eventful(seq)) for seq in range(40)))
        await site.send_picture(PICTURE, b"a picture")
        await site.has_problem("none is running")
        assert (await site.http.get("/events")).status_code == 503

        await site.start("history")
        await site.stores(range(40))
        assert (await site.http.get(f"/pictures/shop/{PICTURE}", params={"wait_s": 5})).content == b"a picture"

        def refuse(*_):
            raise Unavailable("the database is full; make room")

        async def has_given_all_back():
            return await site.depth() == (20, False)

        with monkeypatch.context() as patch:
            patch.setattr(HistoryStore, "add_results", refuse)
            for seq in range(40, 60):
                await site.emit(eventful(seq))
            await site.has_problem("the database is full; make room")
            await eventually(has_given_all_back)  # Or the broker could not keep the queue within its bounds.
            assert (await site.http.get("/events")).json()["behind"]
        await site.stores(range(60))
        await site.has_no_problem()

        await site.stop("history")
        await site.topology.delete(history_queue("shop", "events"))
        await site.has_problem("history of tenant shop: RabbitMQ lost its queues")
        await site.start("history")

        async def stores_again():  # A repair that met the deletion halfway has reported it, and the next mends it.
            await site.emit(eventful(60))
            return await site.stored("shop/*") == list(range(61))

        await eventually(stores_again)


@pytest.mark.slow
@pytest.mark.brokers
async def test_it_catches_up_after_postgresql_was_killed_and_never_shows_its_password(brokers, tmp_path, folder):
    with running_postgresql(fsync="off") as server:
        local = OnRabbit(tmp_path / "state", brokers, history=True)
        local._settings = local._settings.model_copy(update={"history_database": SecretStr(server.new_database())})
        async with running_history_site(local, folder) as site:
            await site.start("history")
            await site.emit(eventful(0))
            await site.stores([0])
            await asyncio.to_thread(server.kill)
            for seq in range(1, 50):
                await site.emit(eventful(seq))
            await site.has_problem("PostgreSQL cannot be used")
            refusal = await site.http.get("/events")
            assert (refusal.status_code, "007" in refusal.text.replace(str(server.port), "")) == (503, False)
            await asyncio.to_thread(server.start)
            await site.stores(range(50))
            await site.has_no_problem()


async def test_it_stores_only_a_tenants_own_and_skips_what_it_cannot_read(site):
    await site.emit(eventful(0), eventful(1, "yard/gate"), eventful(2, "shop/~infer"))
    await site.send("events.door", b"not msgpack")
    await site.emit(eventful(0), eventful(3, type="cross", zone=None, line="gate", direction="left_to_right"))
    await site.emit(eventful(4), broker="second")
    await site.stores([0, 3, 4], "*")
    await site.has_problem("skipped messages that it could not read")

    async with httpx.AsyncClient(trust_env=False) as http:
        lines = (await http.get(site.services["history"].metrics_url)).text.splitlines()
    assert {
        'dualplane_visits_total{label="person",stream="door",tenant="shop",zone="dock"} 2.0',
        'dualplane_crossings_total{direction="left_to_right",label="person",line="gate",stream="door",tenant="shop"} 1.0',  # noqa: E501
        'dualplane_zone_occupancy{stream="door",tenant="shop",zone="dock"} 1.0',
        'dualplane_history_skipped_total{kind="events",tenant="shop"} 1.0',
        'dualplane_history_behind{kind="events",tenant="shop"} 0.0',
    } <= set(lines)


async def test_it_answers_only_to_its_token_and_waits_for_a_picture_that_is_on_its_way(site):
    token = Keys.of("gateway", site.local._settings).history_token()
    async with httpx.AsyncClient(base_url=site.services["history"].server.url, trust_env=False, timeout=60) as http:
        for headers in ({}, {"Authorization": f"Bearer {site.local.token}"}, {"Authorization": "Bearer é".encode()}):
            assert (await http.get(f"/pictures/shop/{PICTURE}", headers=headers)).status_code == 401
        http.headers["Authorization"] = f"Bearer {token}"
        assert (await http.get(f"/pictures/shop/{PICTURE}")).status_code == 404
        waiting = asyncio.create_task(http.get(f"/pictures/shop/{PICTURE}?wait_s=inf"))
        await site.send_picture(PICTURE, b"a picture")
        assert (await waiting).content == b"a picture"
        assert (await http.get(f"/pictures/yard/{PICTURE}")).status_code == 404

        for wait_s in ("soon", "nan", "-1"):
            assert "wait_s must be" in (await http.get(f"/pictures/shop/{PICTURE}?wait_s={wait_s}")).json()["error"]
        assert "streams" in (await http.post("/events", json={"since": 0, "until": 1})).json()["error"]
        assert "fewer filters" in (await http.post("/events", content=b" " * 300_000)).json()["error"]


async def test_a_tenant_does_not_inherit_from_one_that_was_deleted_while_the_service_was_down(site):
    await site.emit(eventful(0))
    await site.emit(eventful(1, "yard/gate"), tenant="yard")
    await site.stores([0, 1], "*")
    await site.stop("history")
    await site.apply(SITE.replace(", yard: {}", ""), prune=True, erase_history=True)
    await site.apply()
    await site.emit(eventful(2, "yard/gate"), tenant="yard")
    for _ in range(2):  # The deletion is carried out only once.
        await site.start("history")
        await site.stores([0, 2], "*")
        await site.stop("history")

    await site.start("history")
    await site.apply(SITE.replace(", yard: {}", ""), prune=True, erase_history=True)
    await site.stores([0], "*")
    await site.has_no_problem()


async def test_a_wrong_site_file_erases_no_history(site):
    await site.apply(SITE.replace("yard: {}", "yard: {history: {events: 2y}}, idle: {}"))
    old = eventful(0, "yard/gate").model_copy(update={"captured_at": time.time() - 200 * 86_400})
    await site.emit(old, tenant="yard")
    await site.stores([0], "*")
    without_yard = SITE.replace(", yard: {}", "")
    for dry_run in (False, True):
        with pytest.raises(Refused, match=r"pruning tenant yard would erase .* --erase-history"):
            await site.apply(without_yard, prune=True, dry_run=dry_run)
    with pytest.raises(Refused, match="tenant yard would keep its events for less time"):
        await site.apply(SITE)
    await site.apply(SITE.replace("yard: {}", "yard: {history: {events: 1y, max_size: 1TB}}"), prune=True)  # Safe.
    with pytest.raises(Refused, match="default size"):
        await site.apply(SITE.replace("yard: {}", "yard: {history: {events: 1y}}"))
    await site.stores([0], "*")

    await site.stop("history")
    with pytest.raises(Refused, match="cannot tell now"):
        await site.apply(without_yard, prune=True)
    await site.apply(without_yard.replace("shop: {}", "shop: {}, new: {history: {events: 1d}}"))


async def test_it_goes_on_when_the_store_is_lost(site):
    await site.emit(eventful(0))
    await site.stores([0])
    service = site.services["history"]
    site.local.nats.lose_store()
    await service.handle(Tick())
    assert "shop" not in service._store.records.of(TenantRecord)
    await site.emit(eventful(1))
    await site.stores([0, 1], "*")


async def test_time_that_it_has_not_read_is_not_downtime(site, monkeypatch):
    async def report(since, until):
        span = OutcomeSpan(run="r1", first=int(since), before=int(until), status="ok", captured=(since, until))
        streams = {"shop/door": StreamOutcomes(spans=[span], frame_s=1)}
        await site.send(REPORTS_KEY, encode(OutcomeReport(since=since, until=until, streams=streams)))

    async def uptime():
        return (await site.http.get("/uptime", params={"since": "2h"})).json()

    async def has_been_down():
        return any(each["down_s"] for each in (await uptime()).get("streams", ()))

    async def is_answering():
        return "streams" in await uptime()

    async def no_broker(*_, **__):
        raise Unavailable("cannot reach RabbitMQ; start it")

    began = time.time() - 3600
    await report(began, began + 5)
    await eventually(has_been_down)

    await site.stop("history")
    await report(began + 5, began + 10)
    monkeypatch.setattr("dualplane.runtime.memory.data.MemoryDataPlane.consume", no_broker)
    await site.start("history")
    await eventually(is_answering)
    answer = await uptime()
    assert answer["behind"]
    assert [(each["up_s"] > 0, each["down_s"]) for each in answer["streams"]] == [(True, 0)]
    await site.has_problem("cannot reach RabbitMQ; start it")


async def test_a_database_that_cannot_be_opened_is_a_problem_until_it_can(tmp_path, folder):
    async with running_history_site(MemoryCluster(tmp_path / "state", history=True), folder) as site:
        (in_the_way := tmp_path / "state" / "history").touch()
        await site.start("history")
        await site.emit(eventful(0))
        await site.has_problem("cannot be used")
        assert "cannot be used" in (await site.http.get("/events")).json()["error"]
        in_the_way.unlink()
        await site.stores([0])
        await site.has_no_problem()


async def test_a_second_service_on_sqlite_is_a_problem(site):
    await site.stores([])
    site.local._settings = site.local._settings.model_copy(update={"history_port": 0})
    await site.start("history-2")
    await site.has_problem("each has a database of its own; stop one")
