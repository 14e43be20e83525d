"""Which picture each event gets, and that the broker has it first."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from dualplane.media.errors import BadFrame
from dualplane.runtime.data.plane import Full
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Checkpoint, read_checkpoint
from dualplane.schemas.wire.frames import FrameHeader, Origin
from dualplane.schemas.wire.history import PICTURES_KEY, EventPicture
from dualplane.schemas.wire.results import picture_id
from dualplane.worker import pictures
from dualplane.worker.pictures import PictureSender
from dualplane.worker.stages.base import TrackerInput
from dualplane.worker.streams.active_stream import PendingDelivery, PendingFrame, SenderClock
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.result_queue import ResultQueue
from tests.support.samples.walks import at
from tests.support.services.reorder_buffers import buffer_of

DOCK = {"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}
INSIDE = [at(0.7)]


class Owner:
    """One worker's part in a stream of five frames a second. The image of frame 3 is `image 3`."""

    def __init__(self, saved=None, seq=0, name="t/cam", **spec):
        self.results = buffer_of(name, saved=saved, **{"zones": {"dock": DOCK}} | spec).results
        self.results.stream.allow_pictures(by_tenant=True)
        self.seq, self.pictures, self.checkpoints, self.failure = seq, {}, [], None
        self.make_jpeg = AsyncMock(side_effect=lambda _, picture: picture.image)
        self.sender = PictureSender(self.make_jpeg)
        self.consumer = AsyncMock(lost=asyncio.Event(), save_checkpoint=self._save_checkpoint)

    async def publish(self, tenant, keys, body, *, persistent):
        if self.failure:
            raise self.failure
        assert (tenant, keys, persistent) == ("t", [PICTURES_KEY], True)
        picture = decode(body, EventPicture)
        self.pictures[picture.id] = picture.image

    async def _save_checkpoint(self, body):
        assert b"image" not in body
        self.checkpoints.append(read_checkpoint(body))

    def film(self, *frames, redelivered=False, **origin):
        """A frame is its detections, or a status."""
        stream = self.results.stream
        for frame in frames:
            header = FrameHeader(run="r", seq=self.seq, sent_at=0, captured_at=self.seq / 5, origin=Origin(**origin))
            status = frame if isinstance(frame, str) else "ok"
            delivery = PendingDelivery(1, redelivered=redelivered, is_last=header.origin.last)
            result = stream.result_for(header, status, width=1000, height=1000)
            if status in ("still", "offline"):
                delivery.outcomes.append(result)
            else:
                PendingFrame(stream, delivery, header, b"image %d" % self.seq, 0, SenderClock(0)).finish(result)
                delivery.to_track = TrackerInput(frame, 0.3) if status == "ok" else None
            self.results.finalize(delivery)
            self.seq += 1

    async def save(self, **how):
        saver = Checkpointer(self.results, self.consumer, lambda _: None, send_pictures=self._send)
        return await saver.save(**how)

    async def _send(self):
        await self.sender.send(self, self.results)

    async def shown(self):
        """Each event that can be published now, as its result's `seq`, its type and its picture."""
        await self.save()
        deliveries = self.results.publishable()
        self.results.note_published(len(deliveries))
        results = [result for delivery in deliveries for result in delivery.outcomes]
        return [(each.seq, e.type, e.picture and self.pictures[e.picture]) for each in results for e in each.events]

    def successor(self):
        """From the last checkpoint, on the same broker."""
        other = Owner(self.checkpoints[-1], self.seq)
        other.results.stream.spec, other.pictures = self.results.stream.spec, self.pictures
        return other


async def test_an_event_waits_for_its_picture_and_then_for_its_checkpoint():
    owner = Owner()
    owner.film(INSIDE, INSIDE)
    owner.failure = Unavailable("RabbitMQ is down")
    assert (await owner.shown(), owner.checkpoints) == ([], [])
    owner.failure = None
    assert await owner.shown() == [(1, "enter", b"image 1")]
    [result] = [each for each in owner.checkpoints[0].unsent if each.events]
    assert result.events[0].picture == picture_id(result)
    assert owner.make_jpeg.await_count == 1


async def test_no_checkpoint_is_saved_if_the_lease_ended_while_the_picture_was_made():
    owner = Owner()
    owner.make_jpeg.side_effect = lambda *_: owner.consumer.lost.set() or b"late"
    owner.film(INSIDE, INSIDE)
    assert (await owner.save(), owner.checkpoints) == (False, [])


async def test_frames_without_events_make_nothing_and_only_the_last_image_is_held():
    owner = Owner()
    owner.film(*[[at(0.2)]] * 20, "still", "late")
    assert [each.own_image for each in owner.results.unpublished] == [None] * 22
    assert (await owner.shown(), owner.pictures, owner.make_jpeg.await_count) == ([], {}, 0)
    assert owner.results.stream.last_image.image == b"image 19"


async def test_one_picture_serves_all_events_of_a_frame():
    owner = Owner(zones={"dock": DOCK, "yard": DOCK})
    owner.film(INSIDE, INSIDE)
    assert await owner.shown() == [(1, "enter", b"image 1")] * 2
    assert owner.make_jpeg.await_count == 1


async def test_a_muted_event_has_no_picture_and_is_saved_before_it_is_published():
    owner = Owner(zones={"dock": DOCK | {"cooldown": "1h"}})
    owner.film(INSIDE, INSIDE)
    await owner.shown()
    owner.film(*[[at(0.7), at(0.9)]] * 3)
    [muting] = [each for each in owner.results.unpublished if each.outcomes[0].muted]
    [muted] = muting.outcomes[0].muted
    assert (muting.unsaved, muted.picture, bool(muted.id), owner.results.pictures.waiting) == (True, None, True, [])


async def test_a_postponed_event_keeps_the_picture_of_its_own_frame_through_another_crash():
    owner = Owner(Checkpoint(complete=False))
    owner.film(INSIDE, INSIDE, INSIDE, redelivered=True)
    assert await owner.shown() == []
    successor = owner.successor()
    successor.film(INSIDE, INSIDE)
    assert await successor.shown() == [(4, "enter", b"image 1")]


async def test_a_frame_without_an_image_gets_the_last_that_ran():
    owner = Owner(zones={"dock": DOCK | {"dwell": "1s"}})
    owner.film(INSIDE, INSIDE, INSIDE, "late", *["still"] * 4)
    owner.film("offline", camera_state="silent")
    owner.film("still", last=True)
    shown = [each[1:] for each in await owner.shown()]
    assert shown == [("enter", b"image 1"), *((each, b"image 2") for each in ("dwell", "camera", "leave"))]


@pytest.mark.parametrize(("status", "image"), [("late", b"image 2"), ("bad_frame", b"image 1")])
async def test_a_frame_that_did_not_run_gives_its_own_image_unless_that_is_broken(status, image):
    owner = Owner()
    owner.film(INSIDE, INSIDE)
    owner.results.stream.spec = StreamSpec(model="m")
    owner.film(status)
    assert (await owner.shown())[-1] == (2, "leave", image)
    assert owner.make_jpeg.await_args.args[1].has_run == (status != "late")


async def test_a_camera_that_comes_back_is_not_shown_as_it_was_before():
    owner = Owner()
    owner.film([], "offline")
    owner.film("dropped", camera_state="online")
    assert await owner.shown() == [(2, "camera", None)]


@pytest.mark.parametrize(("dwell", "is_planned"), [("8s", True), ("3s", False)])
async def test_a_dwell_on_a_still_scene_has_a_picture_at_an_owner_that_has_seen_no_image(dwell, is_planned):
    owner = Owner(zones={"dock": DOCK | {"dwell": dwell}}, motion=True)
    owner.film(INSIDE, INSIDE, INSIDE, "still", "still")
    await owner.shown()
    assert len(owner.pictures) == (1 if is_planned else 2), "only a dwell that is near is prepared for"
    if is_planned:
        owner.results.prepare_release()
        await owner.save(released=True)
    successor = owner.successor()
    successor.film(*["still"] * 40)
    assert (await successor.shown())[-1][1:] == ("dwell", b"image 2")


async def test_an_image_outlasts_a_lost_lease_unless_another_worker_went_on_meanwhile():
    for frames_elsewhere, image in ((0, b"image 2"), (2, None)):
        owner = Owner()
        owner.film(INSIDE, INSIDE, INSIDE)
        await owner.shown()
        await owner.save(released=True)
        other = owner.successor()
        other.film(*[INSIDE] * frames_elsewhere)
        await other.shown()
        await other.save(released=True)
        owner.results, owner.seq = ResultQueue(owner.results.stream, other.checkpoints[-1]), other.seq
        owner.film("still", last=True)
        assert await owner.shown() == [(other.seq, "leave", image)]


@pytest.mark.parametrize("error", [BadFrame("cut off"), MemoryError()])
@pytest.mark.parametrize("is_postponed", [False, True])
async def test_an_image_that_cannot_be_made_a_picture_costs_no_event(error, is_postponed):
    owner = Owner(Checkpoint(complete=not is_postponed))
    owner.make_jpeg.side_effect = error
    owner.film(INSIDE, INSIDE, redelivered=True)
    shown = await owner.shown()
    owner.film(INSIDE, INSIDE)
    assert [each[1:] for each in shown + await owner.shown()] == [("enter", None)]
    assert owner.sender.counts == {("t", "failed"): 1}


async def test_a_queue_that_goes_on_refusing_pictures_holds_back_no_event(monkeypatch):
    owner = Owner()
    owner.failure = Full("no leader")
    owner.film(INSIDE, INSIDE)
    assert await owner.shown() == []
    monkeypatch.setattr(pictures, "_MOST_REFUSED_S", 0)
    assert await owner.shown() == [(1, "enter", None)]


@pytest.mark.parametrize("settings", [{"pictures": False}, {"name": "t/~job:1"}, {"name": "t/~infer:m"}])
async def test_some_streams_have_no_pictures_and_hold_no_image(settings):
    owner = Owner(**settings)
    owner.film(INSIDE, INSIDE)
    assert (await owner.shown(), owner.results.stream.last_image.image) == ([(1, "enter", None)], None)


async def test_a_tenant_that_turns_pictures_off_also_stops_those_that_wait():
    owner = Owner()
    owner.film(INSIDE, INSIDE)
    owner.results.stream.allow_pictures(by_tenant=False)
    assert (await owner.shown(), owner.pictures) == ([(1, "enter", None)], {})
    assert b"image" not in encode(owner.results.checkpoint())
