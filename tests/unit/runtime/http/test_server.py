"""What every HTTP server of ours does with clients that stall, on the event loop that services run on."""

import asyncio
import contextlib
import ssl

import httpx
import pytest
import trustme
import uvloop
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocketDisconnect
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from dualplane.runtime.http import budget as http_budget
from dualplane.runtime.http import server as http_server
from dualplane.runtime.http.budget import Budget
from dualplane.runtime.http.server import CONNECTION, HttpServer, next_timeout_s
from dualplane.schemas.errors import TooMany, TooSlow, Unavailable
from tests.support.raw_http import UPGRADE, RawClients, head, until_closed
from tests.support.waiting import eventually

LARGE = bytes(16 << 20)
TIMEOUT_S = 2.0


class Site:
    """Routes that note when they have ended."""

    def __init__(self):
        self.ended = set()
        routes = [Route("/{what}", self.answer, methods=["GET", "POST"]), WebSocketRoute("/{what}", self.talk)]
        self.routes = Starlette(routes=routes)

    async def __call__(self, scope, receive, send):
        await self.routes(scope, receive, send)
        self.ended.add(scope["path"])

    async def answer(self, request):
        match request.path_params["what"]:
            case "large" | "large-unread":
                return Response(LARGE)
            case "events":
                return StreamingResponse(LARGE[:9000] for _ in range(2000))
            case "known":
                request.scope["state"][CONNECTION].belongs_to("tenant shop")
                return Response(status_code=409)
            case "unknown":
                return Response(status_code=401)
        try:
            return PlainTextResponse(f"got {len(await request.body())}", headers={"Connection": "close"})
        except TooSlow as error:
            return PlainTextResponse(str(error), 408, {"Connection": "close"})

    async def talk(self, socket):
        await socket.accept()
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                await (
                    socket.send_bytes(LARGE[:9000]) if socket.path_params["what"] == "feed" else socket.receive_text()
                )


@contextlib.asynccontextmanager
async def serving(tls=None):
    server, site = HttpServer("127.0.0.1", 0, tls), Site()
    task = asyncio.create_task(server.serve(site))
    try:
        with RawClients() as clients:
            yield server.url, site, clients
    finally:
        await server.stop()
        await task


async def test_an_idle_connection_stays_open_for_longer_than_the_sdk_would_reuse_it():
    server = HttpServer("127.0.0.1", 0)
    task = asyncio.create_task(server.serve(Site()))
    config = (await eventually(lambda: server._server)).config
    await server.stop()
    await task
    assert min(config.timeout_keep_alive, http_server.HEAD_TIMEOUT_S) >= 2 * httpx.Limits().keepalive_expiry


async def stall_in_every_way(server_tls, tls):
    async with serving(server_tls) as (url, site, clients):

        async def reply_to(data, trickle=b"", times=10_000, tls=tls):
            reader, writer = await clients.send(url, data, tls)
            reply = asyncio.create_task(until_closed(reader))
            for _ in range(times if trickle else 0):
                if (await asyncio.wait([reply], timeout=0.05))[0] or writer.is_closing():
                    break
                writer.write(trickle)
            return await reply

        async def ends_unread(path, data=b"", **headers):
            _, writer = await clients.send(url, head(f"GET {path}", **headers), tls)
            await asyncio.sleep(0.1)
            writer.transport.pause_reading()
            writer.write(data)
            await eventually(lambda: path in site.ended)

        async def too_large_a_message():
            async with connect(f"{url.replace('http', 'ws')}/large", ssl=tls, proxy=None) as socket:
                await socket.send("x" * 5000)
                with pytest.raises(ConnectionClosed, match="1009"):
                    await socket.recv()

        async def reads_slowly():
            reader, _ = await clients.send(url, head("GET /large", Connection="close"), tls)
            await reader.readuntil(b"\r\n\r\n")
            for _ in range(64):
                await reader.readexactly(len(LARGE) // 64)
                await asyncio.sleep(0.04)

        late, slow = b"headers did not arrive", b"body stopped for"
        cases = [
            (reply_to(b"", tls=None), b"", b""),
            (reply_to(b"\x16\x03\x01\x02\x00" if tls else b"", tls=None), b"", b""),
            (reply_to(b"GET /x HTTP/1.1\r\nHost"), b"408", late),
            (reply_to(b"GET /x HTTP/1.1\r\nHost: ", b"x"), b"408", late),
            (reply_to(head("GET /unknown"), b"G"), b"401", late),
            (reply_to(head("POST /x", length=10**6) + bytes(500_000)), b"408", slow),
            (reply_to(head("POST /x", length=10**6), b"x"), b"408", slow),
            (reply_to(head("POST /x", **{"Transfer-Encoding": "chunked"}), b"1\r\nx\r\n"), b"408", slow),
            (reply_to(head("POST /unknown", length=10**9), bytes(1000)), b"401", b""),
            # These outlast the timeouts, and are not cut off.
            (reply_to(head("POST /x", length=50_000), bytes(1000), times=50), b"200", b"got 50000"),
            (reply_to(head("POST /known", length=60_000), bytes(1000), times=60), b"409", b""),
        ]
        ping, empty_fragment = b"\x89\xfd" + bytes(4 + 125), b"\x00\x80" + bytes(4)
        replies, *_ = await asyncio.gather(
            asyncio.gather(*(reply for reply, *_ in cases)),
            ends_unread("/events"),
            ends_unread("/large-unread"),
            ends_unread("/feed", **UPGRADE),
            ends_unread("/pings", ping * 100_000, **UPGRADE),
            ends_unread("/fragments", b"\x01\x80" + bytes(4) + empty_fragment * 5000, **UPGRADE),
            too_large_a_message(),
            reads_slowly(),
        )
        for reply, (_, status, words) in zip(replies, cases, strict=True):
            assert (reply[9:12], words in reply) == (status, True), reply


def test_clients_that_stall_are_cut_off_and_slow_ones_are_served(monkeypatch, caplog):
    monkeypatch.setattr(http_server, "HEAD_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr(http_server, "STALL_TIMEOUT_S", TIMEOUT_S)
    authority = trustme.CA()
    server_tls, client_tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(server_tls)
    authority.configure_trust(client_tls)

    async def both():
        await asyncio.gather(stall_in_every_way(None, None), stall_in_every_way(server_tls, client_tls))

    uvloop.run(both())
    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []


async def test_idle_connections_make_way_and_those_of_the_busiest_address_go_first(monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(http_server, "HEAD_TIMEOUT_S", 1000)
    async with serving() as (url, _, clients):
        patient, request = await clients.send(url, source="127.0.0.2")
        idle = [(await clients.send(url))[0] for _ in range(30)]
        assert [await until_closed(reader) for reader in idle[:23]] == [b""] * 23
        request.write(head("GET /x"))
        newcomer, _ = await clients.send(url, head("GET /x"))
        assert [(await until_closed(reader))[-5:] for reader in (patient, newcomer)] == [b"got 0"] * 2


async def test_connections_that_have_shown_a_token_are_kept_between_requests_up_to_a_limit_of_their_own(monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 2)
    async with serving() as (url, _, clients):
        cameras = []
        for _ in range(9):
            cameras.append(await clients.send(url, head("GET /known")))
            await cameras[-1][0].readuntil(b"\r\n\r\n")
        for _, writer in cameras[1:]:
            writer.write(head("GET /x"))
        assert [(await until_closed(reader))[-5:] for reader, _ in cameras] == [b"", *[b"got 0"] * 8]


def test_a_body_earns_time_by_its_bytes_but_cannot_save_it_up():
    assert next_timeout_s(30, waited_s=20, size_bytes=1) == pytest.approx(10, abs=0.01)
    assert next_timeout_s(10, waited_s=5, size_bytes=8 * 1024) == 13
    assert next_timeout_s(30, waited_s=0, size_bytes=10**9) == 30


async def test_a_budget_bounds_each_party_and_the_total_and_leaves_everyone_a_part(monkeypatch):
    budget = Budget(80, "80 things")
    with contextlib.ExitStack() as stack:
        a, b, c, d, e, more_of_a = (stack.enter_context(budget.claim(party)) for party in "abcdea")
        for claim in (a, b, c, d):
            budget.take(claim, 80)
        with pytest.raises(TooMany, match="a may have 80 things at once"):
            budget.take(a, 1)
        for _ in range(10):
            budget.take(e, 1)
        with pytest.raises(Unavailable, match="too busy"):
            budget.take(e, 1)

        waiting = asyncio.create_task(budget.wait_to_take(more_of_a, 30))
        await asyncio.sleep(0)
        assert more_of_a.amount == 0
        budget.shrink(a, 40)
        await waiting
        assert more_of_a.amount == 30
        monkeypatch.setattr(http_budget, "WAIT_TIMEOUT_S", 0)
        with pytest.raises(TooMany):
            await budget.wait_to_take(a, 30)
    with budget.claim("a") as claim:
        for _ in range(80):
            budget.take(claim, 1)
