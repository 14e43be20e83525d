"""A visit has one `enter` and one `leave`, however its footage ends or arrives."""

import contextlib

import av
import numpy as np
import pytest

from dualplane.cli.commands import publish
from dualplane.media.images.codec import decode_image
from dualplane.policy.streams.overload import Throttle
from dualplane.runtime.delivery.producer import Producer
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.results import WITHHELD
from tests.support.samples.models import jpeg, square_jpeg
from tests.support.sites import MODELS, apply
from tests.support.waiting import take

DOCK = "zones: {dock: {points: [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}"
ENDED = "the recording ended"


async def declare(local, folder, options):
    streams = f"streams:\n  cam: {{model: squares, {options}, {DOCK}}}\n"
    await apply(local, folder, f"{MODELS}{streams}subscriptions: {{all: {{streams: cam}}}}\n")


def visits(results):
    return [(event.type, event.reason) for result in results for event in result.events]


def write_cut_off(path, image):
    with av.open(path, "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mjpeg", rate=5, width=image.shape[1], height=image.shape[0])
        stream.pix_fmt = "yuvj420p"
        for _ in range(6):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")))
    path.write_bytes(path.read_bytes()[:-50])


@pytest.mark.parametrize("cut_off", [False, True])
async def test_the_last_frame_that_is_published_ends_the_visit(local, cluster, folder, monkeypatch, cut_off):
    (stills := folder / "stills").mkdir()
    for number in range(5):
        (stills / f"{number}.jpg").write_bytes(square_jpeg(64, 32))
    write_cut_off(video := folder / "cut.mp4", decode_image(square_jpeg(64, 32)))
    await declare(local, folder, "delivery: lossless")
    monkeypatch.setattr(publish, "connect", lambda: contextlib.aclosing(local.client()))
    sources, damage = [stills, video] if cut_off else [stills, folder / "stills"], []
    async with cluster.subscribe("cam", durable="all") as results:
        summary = await publish._publish("cam", sources, None, None, {}, damage)
        assert (summary["frames"], len(damage)) == (10, cut_off)
        seen = await take(results, 10)
    assert visits(seen[:-1]) == [("enter", None)]
    assert visits(seen[-1:]) == [("leave", ENDED)]


async def test_a_live_last_frame_ends_the_visit_though_it_is_withheld_and_the_broker_restarts(
    local, cluster, folder, monkeypatch
):
    await declare(local, folder, "deadline: 30s")
    async with cluster.subscribe("cam", durable="all") as results:
        async with cluster.publish("cam") as stream:
            for number in range(10):
                await stream.send(square_jpeg(64, 32), captured_at=number / 5)
            assert visits(await take(results, 10)) == [("enter", None)]
            for worker in ("worker-1", "worker-2"):
                await local.stop(worker)
            monkeypatch.setattr(Throttle, "admits", lambda *_: False)
            stream.skip_to(12)
            await stream.send(square_jpeg(64, 32), captured_at=2.4, last=True)
        local.broker.restart()
        await local.start("worker", "worker-1")
        seen = await take(results, 3)
    assert (seen[-1].reason, visits(seen)) == (WITHHELD, [("leave", ENDED)])


async def test_a_run_that_was_spooled_whole_and_comes_late_does_not_repeat_a_visit(local, cluster, folder, monkeypatch):
    await declare(local, folder, "delivery: lossless")
    send = Producer.send

    async def as_ingest_would(self, image, meta, captured_at, origin):
        return await send(self, image, meta, captured_at, Origin(left_over=captured_at < 2000))

    monkeypatch.setattr(Producer, "send", as_ingest_would)
    async with cluster.subscribe("cam", durable="all") as results:
        for start_s, image in ((2000, square_jpeg(64, 32)), (1000, jpeg()), (2004, square_jpeg(64, 32))):
            async with cluster.publish("cam") as stream:
                for number in range(20):
                    await stream.send(image, captured_at=start_s + number / 5)
        assert visits(await take(results, 60)) == [("enter", None)]
