"""Webhooks, from the site file to a server on loopback."""

import base64
import contextlib
import hashlib
import hmac
import logging

import httpx
import numpy as np
import pytest

from dualplane.gateway import editor
from dualplane.gateway.outputs import sink, webhook
from dualplane.schemas.queues import output_queue
from tests.support.waiting import eventually, take

KEY = b"0123456789abcdef01234567"


def hook(receiver, more="", path="/in"):
    return f"outputs:\n  shop/hook: {{url: '{receiver.url}{path}', {more}}}\n"


async def test_an_event_arrives_signed_with_its_frame(site, receiver, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", f"whsec_{base64.b64encode(KEY).decode()}")
    await site.apply(hook(receiver, "secret: {env: HOOK_SECRET}, username: me, password: '#007'"))
    await site.emit(4, "enter")
    [request] = await eventually(lambda: receiver.requests)
    headers = request.headers
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + request.body
    assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(KEY, signed, hashlib.sha256)).decode()
    assert base64.b64decode(headers["authorization"].removeprefix("Basic ")) == b"me:#007"
    frame = {"stream": "shop/door", "run": "r1", "seq": 4, "captured_at": 100.5}
    event = {"type": "enter", "zone": "dock", "label": "person", "track_id": 7}
    assert receiver.bodies == [{"id": headers["webhook-id"], **frame, **event}]


async def test_only_what_was_asked_for_is_sent_and_only_once(site, receiver):
    await site.apply(
        hook(receiver, "streams: 'do*', events: [enter]")
        + f"  shop/all: {{url: '{receiver.url}/all', streams: door, send: results}}"
    )
    await site.emit(1, "enter", stream="shop/till")
    await site.emit(1, "enter", stream="yard/door")
    for seq, types in [(2, ["leave"]), (3, []), (9, ["enter", "dwell", "enter"]), (9, ["enter"]), (40, ["enter"])]:
        await site.emit(seq, *types)
    await eventually(lambda: receiver.seqs.count(40) == 2)
    sent = sorted(zip(receiver.requests, receiver.bodies, strict=True), key=lambda pair: pair[0].path)
    assert [(body["type"], body["seq"]) for _, body in sent] == [
        *(("result", seq) for seq in (2, 3, 9, 40)),
        *(("enter", seq) for seq in (9, 9, 40)),
    ]
    assert len({body["id"] for body in receiver.bodies}) == 7


async def test_failures_are_retried_in_order_and_refusals_are_not_for_ever(site, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "CALL_TIMEOUT_S", 1.0)
    receiver.replies = ["503 Busy", None, "429 Slow\r\nRetry-After: 1", "200 endless", *["400 No"] * 6]
    await site.apply(hook(receiver))
    for seq in range(4):
        await site.emit(seq, "enter")
    await eventually(lambda: 3 in receiver.seqs)
    assert receiver.seqs == [0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3]
    assert receiver.requests[3].at_s - receiver.requests[2].at_s >= 0.99
    assert {request.path for request in receiver.requests} == {"/in"}
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 4
    assert "0 shed from a full backlog, 2 rejected" in await site.problems()


async def test_a_dead_endpoint_sheds_its_oldest_and_says_so_without_its_url(site, receiver, monkeypatch, caplog):
    def small_queue(*arguments, **options):
        return output_queue(*arguments, **options).model_copy(update={"max_messages": 100})

    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(editor, "output_queue", small_queue)
    await site.local.stop("gateway")
    gateway = await site.local.start("gateway", "gateway")
    receiver.usual = "503 Busy"
    await site.apply(hook(receiver, "secret: hunter2", "/hunter2?key=hunter2"))
    for seq in range(80):
        await site.emit(seq, "enter")
    for seq in range(80, 1080):
        await site.emit(seq)
    await eventually(lambda: site.has_problem("30 shed"))
    await eventually(lambda: site.has_problem("output shop/hook: it answers 503"))

    headers = {"Authorization": f"Bearer {site.local.token}"}
    async with httpx.AsyncClient(base_url=site.local.url, headers=headers, trust_env=False) as http:
        for tenant in ("shop", "yard"):
            token = (await http.post("/v1/tokens", json={"role": "subscriber", "tenant": tenant})).json()["token"]
            assert ("shop/hook" in await site.problems(token)) == (tenant == "shop")
        status = (await http.get("/v1/status")).text
    samples = [sample for metric in gateway.metrics() for sample in metric.samples]
    assert [sample.value for sample in samples if sample.labels.get("fate") == "shed"] == [30]
    assert "hunter2" not in f"{status}{samples}{caplog.text}"

    receiver.usual = "204 Fine"
    await eventually(lambda: 79 in receiver.seqs)
    assert receiver.seqs[-50:] == list(range(30, 80))
    assert "503" not in await site.problems()


async def test_the_backlog_outlives_the_gateway_and_a_change_of_url(site, receiver):
    receiver.usual = "503 Busy"
    await site.apply(hook(receiver))
    await site.emit(1, "enter")
    await eventually(lambda: receiver.requests)
    await site.local.stop("gateway")
    await site.emit(2, "leave")
    await site.local.start("gateway", "gateway")
    assert [change.action for change in (await site.apply(hook(receiver, path="/new"))).changes] == ["change"]
    await eventually(lambda: receiver.requests[-1].path == "/new")
    receiver.usual = "200 OK"
    await eventually(lambda: 2 in receiver.seqs)
    assert receiver.seqs[-2:] == [1, 2]
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 2


async def test_a_gateway_sends_only_while_it_holds_the_lease(site, receiver):
    await site.apply(hook(receiver))
    await site.local.stop("gateway")
    queue = output_queue("shop/hook", "shop/*", every_result=False)
    rival = await site.local.data()["rabbitmq"].consume(queue, lambda _: None)
    await site.local.start("gateway", "gateway")
    for seq in range(40):
        await site.emit(seq, "enter")
    await eventually(lambda: site.has_problem("another gateway sends it"))
    assert receiver.requests == []
    await rival.close()
    await eventually(lambda: 39 in receiver.seqs)
    assert receiver.seqs == list(range(40))


async def test_a_zone_on_a_lossless_stream_alerts_while_another_endpoint_hangs(site, receiver):
    receiver.replies = [None]
    await site.apply(
        "models: {squares: {source: squares.onnx}}\n"
        "streams:\n"
        "  shop/door: {model: squares, delivery: lossless, zones: {all: {points: [[0,0], [1,0], [1,1], [0,1]]}}}\n"
        + hook(receiver)
        + f"  shop/other: {{url: '{receiver.url}/other'}}"
    )
    picture = np.zeros((64, 64, 3), np.uint8)
    picture[16:24, 16:24] = 255
    async with contextlib.aclosing(site.local.client()) as cluster, cluster.subscribe("shop/door") as results:
        async with cluster.publish("shop/door") as stream:
            for seq in range(40):
                await stream.send(picture, captured_at=1000 + seq / 5)
        assert [result.status for result in await take(results, 40)] == ["ok"] * 40
    await eventually(lambda: len({request.path for request in receiver.requests}) == 2)
    assert (receiver.bodies[0]["type"], receiver.bodies[0]["zone"]) == ("enter", "all")


@pytest.mark.parametrize(
    ("header", "wait_s"),
    [("7", 7), ("Thu, 01 Jan 1970 00:02:00 GMT", 20), ("9" * 400, 3600), ("-5", 0), ("soon", 0), ("nan", 0), ("", 0)],
)
def test_retry_after_is_seconds_or_a_date(header, wait_s):
    assert webhook.retry_after_s(header, 100.0) == wait_s


def test_pauses_double_up_to_a_limit_with_jitter():
    assert [sink.pause_s(failures, 1.0) for failures in (1, 2, 3, 10**6)] == [0.5, 1, 2, 30]
    assert sink.pause_s(3, 0.0) == 1
