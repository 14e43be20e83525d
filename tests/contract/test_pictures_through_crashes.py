"""A worker dies around the moment at which it publishes an event's picture."""

import asyncio
import contextlib
import itertools

import pytest

from dualplane.schemas.wire.history import PICTURES_KEY, EventPicture
from dualplane.worker.pictures import PictureSender
from dualplane.worker.streams.publisher import ResultPublisher
from tests.support.clusters.on_rabbit import OnRabbit
from tests.support.samples.models import square_jpeg
from tests.support.services.history_messages import overheard
from tests.support.sites import apply
from tests.support.waiting import eventually, take

SITE = """\
version: 1
tenants: {%(tenant)s: {}}
models: {squares: {source: %(model)s}}
streams:
  %(tenant)s/cam: {model: squares, delivery: lossless, zones: {dock: {points: [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}}
"""
WALK = [square_jpeg(x, 32) for x in (*range(20, 80, 6), *range(79, 0, -6))]
"""Into the zone and out of it. No two frames are alike."""


@pytest.mark.brokers
@pytest.mark.parametrize("kind", ["real"])
async def test_each_event_has_its_own_frame_after_crashes_before_and_after_the_checkpoint(
    data, brokers, tmp_path, models, monkeypatch
):
    name, send, publish, stuck = f"{data.tenant}/cam", PictureSender.send, ResultPublisher._publish_to, asyncio.Queue()

    async def hang(where):
        stuck.put_nowait(where)
        await asyncio.Event().wait()

    async def hang_after_the_picture(*args):
        await send(*args)
        await hang("before the checkpoint")

    async def hang_before_the_leave(publisher, streams, outcomes):
        if any(event.type == "leave" for each in outcomes for event in each.events):
            await hang("after the checkpoint")
        await publish(publisher, streams, outcomes)

    async def crash(owner, method, original):
        where = await eventually(lambda: stuck.qsize() and stuck.get_nowait())
        _, running = local._running.pop("worker-1")
        running.cancel()
        await asyncio.wait([running])
        monkeypatch.setattr(owner, method, original)
        await local.start("worker", "worker-1")
        return where

    monkeypatch.setattr(PictureSender, "send", hang_after_the_picture)
    monkeypatch.setattr(ResultPublisher, "_publish_to", hang_before_the_leave)
    async with contextlib.AsyncExitStack() as stack:
        local = await stack.enter_async_context(OnRabbit(tmp_path / "state", brokers).running())
        await apply(local, tmp_path, SITE % {"tenant": data.tenant, "model": models / "squares.onnx"})
        cluster = await stack.enter_async_context(contextlib.aclosing(local.client()))
        listening = overheard(data.topology, data.client(), data.tenant, PICTURES_KEY, EventPicture)
        pictures = await stack.enter_async_context(listening)
        results = await stack.enter_async_context(cluster.subscribe(name))
        camera = await stack.enter_async_context(cluster.publish(name))
        for image, captured_at in zip(WALK, itertools.count(1000, 0.2), strict=False):
            await camera.send(image, captured_at=captured_at)
        assert await crash(PictureSender, "send", send) == "before the checkpoint"
        assert await crash(ResultPublisher, "_publish_to", publish) == "after the checkpoint"
        events = [(each.seq, event) for each in await take(results, len(WALK)) for event in each.events]
        await eventually(lambda: {each.id for each in pictures} >= {event.picture for _, event in events})
    assert [event.type for _, event in events] == ["enter", "leave"]
    assert {(each.id, each.image) for each in pictures} == {(event.picture, WALK[seq]) for seq, event in events}
    assert len(pictures) > len(events), "the picture that no checkpoint had named was sent again"
