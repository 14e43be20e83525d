"""Zones, the classify stage and what ingest says of a frame, through the worker."""

import itertools

import numpy as np
import pytest
import simplejpeg

from dualplane.gateway.controllers import queue_repair
from dualplane.gateway.queues import manager
from dualplane.gateway.queues.retirement import finish_queue
from dualplane.schemas.errors import InvalidInput, Refused, Unavailable
from dualplane.schemas.wire.frames import Origin
from dualplane.schemas.wire.queues import durable_queue
from tests.support.samples.models import square_jpeg
from tests.support.sites import apply
from tests.support.waiting import take

SITE = """\
version: 1
models: {squares: {source: squares.onnx}}
streams:
  cam:
    model: squares
    delivery: lossless
    zones: {dock: {points: [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}
    classify: {model: colours, labels: [person]}
"""


async def test_events_come_with_the_results_and_boxes_refer_to_the_cameras_pixels(local, folder, cluster):
    await apply(local, folder, SITE)
    camera = (1280, 640)
    async with cluster.subscribe("cam") as results, cluster.publish("cam") as stream:
        send = stream._producer.send
        await send(square_jpeg(64, 32), captured_at=1.0, origin=Origin(size=camera, camera_state="online"))
        await send(square_jpeg(64, 32), captured_at=1.2, origin=Origin(size=camera))
        await send(b"", captured_at=1.4, origin=Origin(size=camera, status="still"))
        await send(b"", origin=Origin(status="offline", camera_state="silent", reason="no frame for 5 s"))
        seen, again, still, offline = await take(results, 4)
    assert (seen.width, seen.height, seen.detections[0].box) == (1280, 640, (640, 160, 960, 320))
    assert [
        (result.status, [(e.type, e.state or e.zone) for e in result.events])
        for result in (seen, again, still, offline)
    ] == [
        ("ok", [("camera", "online")]),
        ("ok", [("enter", "dock")]),
        ("still", []),
        ("offline", [("camera", "silent")]),
    ]
    assert (still.detections, offline.reason) == ([], "no frame for 5 s")


async def test_the_classify_stage_classifies_the_crop_and_not_the_frame(local, folder, cluster):
    pixels = np.full((128, 128, 3), (120, 0, 0), np.uint8)
    pixels[32:64, 32:64] = (190, 190, 255)
    image = simplejpeg.encode_jpeg(pixels, quality=98)
    labels = []
    for site in (SITE, SITE.replace("[person]", "[car]")):
        await apply(local, folder, site)
        async with cluster.subscribe("cam") as results, cluster.publish("cam") as stream:
            await stream.send(image)
            [result] = await take(results, 1)
        labels.append([each.label for each in result.detections[0].classes[:1]])
    assert labels == [["blue"], []]


@pytest.mark.parametrize(
    ("points", "words"),
    [("[[0, 0], [640, 0], [640, 480]]", "from 0 to 1"), ("[[0, 0], [0.5, 0.5], [1, 1]]", "one line")],
)
async def test_a_zone_in_pixels_or_without_area_is_refused(local, folder, points, words):
    with pytest.raises(InvalidInput, match=rf"site.yaml:7: .*{words}"):
        await apply(local, folder, SITE.replace("[[0.5, 0], [1, 0], [1, 1], [0.5, 1]]", points))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model: colours", "model: squares", "site.yaml:8: classify needs a model with the decoder classify"),
        ("[person]", "[Person]", "site.yaml:8: model squares has no label 'Person'; did you mean 'person'"),
        ("[0.5, 1]]", "[0.5, 1]], labels: [preson]", "site.yaml:7: .*did you mean 'person'"),
        ("model: squares", "model: colours", "site.yaml:7: model colours finds no objects"),
    ],
)
async def test_what_could_never_give_an_event_is_refused(local, folder, old, new, message):
    with pytest.raises(InvalidInput, match=message):
        await apply(local, folder, SITE.replace(old, new))


PARKED = square_jpeg(64, 32)
# An object is confirmed by time, which must not depend on how fast the test sends.
FRAME_TIMES = itertools.count(1000, 0.25)


async def film(cluster, results, *images):
    """In a run of its own."""
    async with cluster.publish("cam") as stream:
        for image in images:
            await stream.send(image, captured_at=next(FRAME_TIMES))
        return [event for result in await take(results, len(images)) for event in result.events]


@pytest.mark.parametrize(
    ("old", "new"),
    [("delivery: lossless", "delivery: lossless\n    fps: 3"), ("delivery: lossless", "deadline: 60s")],
    ids=["fps", "delivery"],
)
async def test_a_visit_outlives_an_edit_and_a_new_run(local, folder, cluster, old, new):
    await apply(local, folder, SITE)
    async with cluster.subscribe("cam") as results:
        [enter] = await film(cluster, results, PARKED, PARKED, PARKED)
        await apply(local, folder, SITE.replace(old, new))
        assert await film(cluster, results, PARKED, PARKED, PARKED) == []
        await cluster.delete_stream("cam", force=True)
        [closing] = await take(results, 1)
    [leave] = closing.events
    assert (enter.type, leave.type, leave.track_id) == ("enter", "leave", enter.track_id)
    assert (closing.status, leave.seen, leave.reason) == ("offline", False, "the stream was deleted")
    assert leave.id not in (None, enter.id)
    assert (enter.occupancy, leave.occupancy, closing.width) == (1, 0, 128)
    assert leave.box == pytest.approx(enter.box, abs=1)


async def test_a_stream_that_is_made_again_starts_with_empty_zones(local, folder, cluster):
    types = []
    async with cluster.subscribe("cam") as results:
        for _ in range(2):
            await apply(local, folder, SITE)
            types += [event.type for event in await film(cluster, results, PARKED, PARKED)]
            await cluster.delete_stream("cam", force=True)
            types += [event.type for event in (await take(results, 1))[0].events]
    assert types == ["enter", "leave", "enter", "leave"]


async def test_the_frames_that_a_deleted_stream_leaves_in_its_queue_are_dropped(local, cluster):
    async with cluster.subscribe("cam") as results:
        async with cluster.publish("cam", model="colours", delivery="lossless") as stream:
            await stream.send(PARKED)
            seen = await take(results, 1)
            for worker in ("worker-1", "worker-2"):
                await local.stop(worker)
            for _ in range(50):
                await stream.send(PARKED)
        await cluster.delete_stream("cam", force=True)
        seen += await take(results, 50)
    assert [(each.seq, each.status, each.reason) for each in seen] == [
        (0, "ok", None),
        *((seq, "dropped", "the stream was deleted") for seq in range(1, 51)),
    ]


async def test_a_deletion_that_fails_half_way_is_finished_later(local, folder, cluster, monkeypatch):
    async def fail_once(*_, **__):
        monkeypatch.setattr(manager, "finish_queue", finish_queue)
        raise Unavailable("RabbitMQ is down")

    monkeypatch.setattr(manager, "finish_queue", fail_once)
    monkeypatch.setattr(queue_repair, "_ABANDONED_S", 0)
    await apply(local, folder, SITE)
    async with cluster.subscribe("cam") as results:
        await film(cluster, results, PARKED, PARKED)
        with pytest.raises(Unavailable):
            await cluster.delete_stream("cam", force=True)
        [closing] = await take(results, 1)
    assert [event.type for event in closing.events] == ["leave"]


async def test_a_stream_is_not_deleted_while_a_full_subscription_would_miss_its_leave(local, folder, cluster):
    await apply(local, folder, SITE + "subscriptions: {all: {}}")
    async with cluster.subscribe("cam") as results:
        await film(cluster, results, PARKED, PARKED)
    queue = local.broker.find(durable_queue("default/all", "default/*"))
    queue.spec = queue.spec.model_copy(update={"max_bytes": -1})
    with pytest.raises(Refused, match="yet to be told that the visits of default/cam have ended"):
        await cluster.delete_stream("cam")
