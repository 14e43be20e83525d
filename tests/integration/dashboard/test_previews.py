"""Previews from a worker to a page's socket, on the in-memory planes."""

import asyncio
import contextlib
import itertools
import json
import struct

import numpy as np
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from dualplane.gateway.dashboard.previews import MAX_WATCHED
from dualplane.media.images.codec import decode_image
from dualplane.runtime.memory.data import MemoryDataPlane
from dualplane.schemas.codec import decode
from dualplane.schemas.wire.previews import Preview
from dualplane.schemas.wire.results import ResultBatch, RunNotice
from tests.support.api import create
from tests.support.samples.models import square_jpeg
from tests.support.sites import MODELS, apply, stream_status
from tests.support.waiting import PATIENCE_S, eventually, take

IMAGES = [square_jpeg(x, 200, side=128, size=(768, 512)) for x in (*range(0, 640, 20), *range(640, 0, -20))]


@pytest.fixture
async def pushing(local, folder, cluster):
    """A square that moves to and fro, on `shop/cam` and on `default/cam`."""

    async def push(stream):
        for image in itertools.cycle(IMAGES):
            await stream.send(image)
            await asyncio.sleep(0.05)

    await apply(local, folder, MODELS)
    async with contextlib.AsyncExitStack() as stack:
        for name in ("shop/cam", "default/cam"):
            stream = cluster.publish(name, model="squares", delivery="lossless", track=True)
            stack.callback(asyncio.create_task(push(await stack.enter_async_context(stream))).cancel)
        yield


@pytest.fixture
def sent(monkeypatch):
    """The tenant and the stream of each preview that any worker has published."""
    previews, publish = [], MemoryDataPlane.publish

    async def note_and_publish(plane, tenant, keys, body, *, persistent):
        if isinstance(message := decode(body, Preview, ResultBatch, RunNotice), Preview):
            previews.append((tenant, message.stream))
        await publish(plane, tenant, keys, body, persistent=persistent)

    monkeypatch.setattr(MemoryDataPlane, "publish", note_and_publish)
    return previews


def page(local, token=None):
    url = f"{local.url.replace('http', 'ws')}/dashboard/api/previews"
    return connect(url, proxy=None, subprotocols=["dualplane", token or local.token])


async def watch(socket, stream, size="large"):
    await socket.send(json.dumps({"stream": stream, "size": size}))


async def next_preview(socket):
    await socket.send("{}")
    data = await asyncio.wait_for(socket.recv(), PATIENCE_S)
    end = 4 + struct.unpack_from("!I", data)[0]
    return json.loads(data[4:end]), decode_image(data[end:])


async def test_previews_flow_only_while_someone_watches_and_only_of_what_is_watched(local, cluster, pushing, sent):
    async def none_in_20_frames():
        before = len(sent)
        await take(results, 20)
        return len(sent) == before

    async with cluster.subscribe("shop/cam") as results, page(local) as socket:
        await take(results, 10)
        assert sent == []
        await watch(socket, "shop/cam")
        await next_preview(socket)
    async with cluster.subscribe("shop/cam") as results:
        await eventually(none_in_20_frames)
    assert set(sent) == {("shop", "shop/cam")}


async def test_each_new_viewer_gets_the_last_frame_without_waiting_for_another(local, cluster):
    async with cluster.subscribe("cam") as results, cluster.publish("cam", model="colours", deadline=60) as stream:
        await stream.send(IMAGES[0])
        await take(results, 1)
        for _ in range(2):
            async with page(local) as socket:
                await watch(socket, "default/cam")
                assert (await next_preview(socket))[0]["seq"] == 0


async def test_boxes_belong_to_their_own_frame_before_and_after_a_move(local, http, cluster, pushing):
    source = (await stream_status(cluster, "shop/cam")).worker
    async with page(local) as socket:
        await watch(socket, "shop/cam", "small")
        seen = [await next_preview(socket)]
        assert (await http.put(f"/v1/workers/{source}/drain")).status_code == 200
        while seen[-1][0]["worker"] == source or not seen[-1][0]["detections"]:
            seen.append(await next_preview(socket))
    assert seen[0][0]["worker"] == source
    assert [seen[0][0][key] for key in ("zones", "lines", "masks")] == [{}, {}, {}]
    for header, pixels in seen:
        assert pixels.shape == (256, 384, 3)
        assert 2 * np.flatnonzero(pixels[132, :, 0] > 128)[0] == pytest.approx(left_edge(header["seq"]), abs=3)
        for found in header["detections"]:
            assert found["box"][0] == pytest.approx(left_edge(header["seq"]), abs=9)
    assert seen[-1][0]["detections"][0]["track_id"] is not None


def left_edge(seq):
    return 640 - abs(640 - 20 * (seq % len(IMAGES)))


async def test_a_token_sees_only_its_tenants_pictures_and_only_while_it_is_valid(local, http, pushing):
    producer, subscriber = [await create(http, role, "shop") for role in ("producer", "subscriber")]
    for token, status in ((producer["token"], "403"), ("wrong", "401")):
        with pytest.raises(InvalidStatus, match=status):
            await page(local, token)

    async with page(local) as admin, page(local, subscriber["token"]) as own, page(local, subscriber["token"]) as nosy:
        await watch(admin, "default/cam")
        await next_preview(admin)
        await watch(nosy, "default/cam")
        with pytest.raises(ConnectionClosedError, match="may not subscribe in tenant default"):
            await nosy.recv()

        await watch(own, "shop/cam")
        assert {(await next_preview(own))[0]["stream"] for _ in range(3)} == {"shop/cam"}
        await http.delete(f"/v1/tokens/{subscriber['id']}")
        await asyncio.wait_for(own.wait_closed(), PATIENCE_S)
        assert (own.close_code, "revoked" in own.close_reason) == (1008, True)


async def test_a_page_that_asks_for_too_much_or_for_nonsense_is_told_so(local):
    too_many = [json.dumps({"stream": f"cam-{number}", "size": "small"}) for number in range(MAX_WATCHED + 1)]
    for messages, words in (
        (too_many, "watch fewer"),
        (["{"], "JSON"),
        (['{"stream": "shop/~job:1"}'], "cannot start with"),
    ):
        async with page(local) as socket:
            for message in messages:
                await socket.send(message)
            with pytest.raises(ConnectionClosedError, match=words):
                await socket.recv()
