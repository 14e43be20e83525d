"""Webhooks, from the site file to a server on loopback."""

import base64
import contextlib
import hashlib
import hmac
import json
import random

import numpy as np

from dualplane.outputs import webhook
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import selection_queue
from dualplane.schemas.wire.results import SUBSCRIPTION_FULL, Event, Gap, event_id, with_event_ids
from tests.support.services.outputs import hook, result
from tests.support.waiting import eventually, take

KEY = b"0123456789abcdef01234567"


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
        hook(receiver, "streams: door, events: [enter]")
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
    receiver.replies = [
        "503 Busy",
        None,
        "429 Slow\r\nRetry-After: 1",
        "200 endless",
        *["400 No"] * 3,
        *["500 Oh"] * 20,
    ]
    await site.apply(hook(receiver))
    for seq in range(4):
        await site.emit(seq, "enter")
    await eventually(lambda: 3 in receiver.seqs)
    assert receiver.seqs == [0, 0, 0, 0, 1, 1, 1, *[2] * 20, 3]
    assert receiver.requests[3].at_s - receiver.requests[2].at_s >= 0.99
    assert {request.path for request in receiver.requests} == {"/in"}
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 4
    await site.reaches(sent=2, rejected=2, kept=2)


async def test_an_alarm_waits_while_the_receiver_is_being_deployed(site, receiver):
    await site.apply(hook(receiver))
    receiver.usual = "503 Busy"
    await site.emit(1, "enter")
    await site.emit(2, "leave")
    fixes = {401: "the secret", 403: "the secret", 404: "deployed", 405: "deployed", 302: "redirects", 308: "redirects"}
    for status, fix in fixes.items():
        receiver.usual, enough = f"{status} No\r\nLocation: {receiver.url}/elsewhere", len(receiver.requests) + 5
        await eventually(lambda enough=enough: len(receiver.requests) >= enough)
        assert set(receiver.seqs) == {1}
        problems = await site.problems()
        assert f"it answers {status}" in problems
        assert fix in problems
    receiver.usual = "200 OK"
    await site.reaches(sent=2)
    assert receiver.seqs[-2:] == [1, 2]
    assert {request.path for request in receiver.requests} == {"/in"}
    assert not await site.problems()


async def test_no_order_of_results_loses_an_event_or_repeats_one_through_a_restart(site, receiver):
    await site.apply(hook(receiver) + f"  shop/all: {{url: '{receiver.url}/all', send: results}}")
    results = [result(seq, "enter", "dwell", run=run) for run in ("old", "new") for seq in range(10)]
    # A worker gives the ids, and a result that an earlier release queued has none.
    mixed = [*results, *map(with_event_ids, results)]
    random.Random(1).shuffle(mixed)
    await site.publish()
    await site.publish(Gap(stream="shop/door", run="new", before=8, reason=SUBSCRIPTION_FULL))
    for each in mixed:
        await site.publish(each)
    await site.reaches(sent=60)
    await site.restart()
    await site.publish(*results, result(10, "leave"))
    await site.reaches(sent=62)
    ids = sorted(event_id(each, index) for each in [*results, result(10, "leave")] for index in range(len(each.events)))
    assert sorted(body["id"] for body in receiver.bodies if body["type"] != "result") == ids
    assert sorted(event["id"] for body in receiver.bodies for event in body.get("events", ())) == ids


async def test_a_leave_says_that_its_end_was_not_seen_and_ids_are_those_of_earlier_releases(site, receiver):
    await site.apply(hook(receiver))
    leave = Event(type="leave", zone="dock", seen=False, reason="the stream was deleted")
    await site.emit(900, "enter")
    await site.publish(result(0, run="r1-end").model_copy(update={"status": "offline", "events": [leave]}))
    await site.reaches(sent=2)
    body = receiver.bodies[1]
    assert (body["seen"], body["reason"]) == (False, "the stream was deleted")
    assert body["id"] == hashlib.sha256(json.dumps(["shop/door", "r1-end", 0, 0, "leave"]).encode()).hexdigest()[:32]


async def test_the_backlog_outlives_the_service_and_a_change_of_url(site, receiver):
    receiver.usual = "503 Busy"
    await site.apply(hook(receiver))
    await site.emit(1, "enter")
    await eventually(lambda: receiver.requests)
    await site.stop()
    await site.emit(2, "leave")
    await site.start()
    assert [change.action for change in (await site.apply(hook(receiver, path="/new"))).changes] == ["change"]
    await eventually(lambda: receiver.requests[-1].path == "/new")
    receiver.usual = "200 OK"
    await eventually(lambda: 2 in receiver.seqs)
    assert receiver.seqs[-2:] == [1, 2]
    assert len({request.headers["webhook-id"] for request in receiver.requests}) == 2


async def test_a_service_sends_only_while_it_holds_the_lease(site, receiver):
    await site.apply(hook(receiver))
    await site.stop()
    queue = selection_queue("shop/hook", Selection(pattern="shop/*", number=0))
    rival = await site.local.data()["rabbitmq"].consume(queue, lambda _: None)
    await site.start()
    for seq in range(40):
        await site.emit(seq, "enter")
    await eventually(lambda: site.has_problem("the outputs service that sends it does not answer"))
    assert receiver.requests == []
    await rival.close()
    await eventually(lambda: 39 in receiver.seqs)
    assert receiver.seqs == list(range(40))


async def test_a_zone_alerts_until_its_stream_is_deleted_while_another_endpoint_hangs(whole_site, receiver):
    site = whole_site
    receiver.replies = [None]
    await site.apply(
        "models: {squares: {source: squares.onnx}}\n"
        "streams:\n"
        "  shop/door: {model: squares, delivery: lossless, zones: {all: {points: [[0,0], [1,0], [1,1], [0,1]]}}}\n"
        + hook(receiver, "streams: 'do*'")
        + f"  shop/other: {{url: '{receiver.url}/other', streams: 'do*'}}"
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

    assert (await site.ask("DELETE", "streams/shop/door?force=true")).is_success
    leave = (await eventually(lambda: [body for body in receiver.bodies if body["type"] == "leave"]))[0]
    assert (leave["seen"], leave["track_id"]) == (False, receiver.bodies[0]["track_id"])
