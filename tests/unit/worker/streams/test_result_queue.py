"""What one owner saves, and what the next makes of it."""

import pytest

from dualplane.schemas.codec import encode
from dualplane.schemas.wire.checkpoint import Checkpoint, HandoverState, PoisonFrameRecord, Scene, read_checkpoint
from dualplane.schemas.wire.results import SKIPPED, Detection, Gap
from dualplane.worker.stages.base import TrackerInput
from tests.support.services.reorder_buffers import buffer_of, deliver, publishable

ZONES = {"door": {"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}
INSIDE, OUTSIDE = 520, 380


def see(buffer, seq, x, **fields):
    deliver(buffer, seq, captured_at=seq / 5, **fields)
    for frame in list(buffer.stream.waiting):
        found = [Detection(label="car", score=0.9, box=(x - 150, 100, x + 150, 400))]
        frame.finish(frame.stream.result_for(frame.message, "ok", width=1000, height=500))
        frame.delivery.to_track = TrackerInput(found, 0.5)
    buffer.stream.waiting.clear()


def save(buffer, **how):
    publishable(buffer)
    buffer.results.note_saved(checkpoint := buffer.results.checkpoint(**how))
    return read_checkpoint(encode(checkpoint))


def publish(buffer):
    deliveries = publishable(buffer)
    buffer.results.note_published(len(deliveries))
    return [outcome for delivery in deliveries for outcome in delivery.outcomes]


def events(outcomes):
    return [(each.seq, event.type) for each in outcomes if not isinstance(each, Gap) for event in each.events]


def running(delivery, x=INSIDE):
    """Its car has been seen once."""
    buffer = buffer_of(delivery=delivery, zones=ZONES)
    see(buffer, 0, x)
    save(buffer)
    assert [each.seq for each in publish(buffer)] == [0]
    return buffer


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_an_event_is_published_only_once_it_is_saved(delivery):
    buffer = running(delivery)
    see(buffer, 1, INSIDE)
    assert (publish(buffer), bool(buffer.results.unsaved)) == ([], True)
    save(buffer)
    assert events(publish(buffer)) == [(1, "enter")]


def test_a_live_result_without_events_waits_for_nothing():
    buffer = running("live", OUTSIDE)
    see(buffer, 1, OUTSIDE)
    assert [each.seq for each in publish(buffer)] == [1]


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_the_next_owner_sends_a_saved_event_as_it_was_and_ends_its_visit(delivery):
    dying = running(delivery)
    see(dying, 1, INSIDE)
    successor = buffer_of(delivery=delivery, zones=ZONES, saved=save(dying))
    deliver(successor, 1, returns=1)
    assert not successor.stream.waiting
    assert publish(successor) == publish(dying)
    for seq, x in enumerate([INSIDE, INSIDE, OUTSIDE, OUTSIDE], start=2):
        see(successor, seq, x)
    save(successor)
    assert events(publish(successor)) == [(4, "leave")]


def test_no_event_rides_on_a_live_frame_that_the_dead_owner_may_have_answered():
    saved = save(running("live"))
    successor = buffer_of(delivery="live", zones=ZONES, saved=saved)
    see(successor, 1, INSIDE, returns=1)
    see(successor, 2, INSIDE)  # It may be a producer's retry.
    see(successor, 3, INSIDE)
    save(successor)
    assert events(publish(successor)) == [(3, "enter")]


def test_a_lossless_recordings_frames_that_are_sent_again_after_a_crash_are_not_run_again():
    dying = buffer_of(delivery="lossless", source="clip.mp4")
    for seq in range(3):
        see(dying, seq, INSIDE)
        assert publish(dying) == []
        saved = save(dying)
        publish(dying)
    successor = deliver(buffer_of(delivery="lossless", source="clip.mp4", saved=saved), 1, 2, 3)
    assert [frame.message.seq for frame in successor.stream.waiting] == [3]


def test_visits_follow_a_producer_to_another_broker():
    first = running("lossless")
    see(first, 1, INSIDE)
    second = buffer_of(delivery="lossless", zones=ZONES)
    assert second.results.catch_up(save(first).tracking)
    for seq, x in enumerate([INSIDE, INSIDE, OUTSIDE, OUTSIDE], start=2):
        see(second, seq, x, leg=2)
    save(second)
    assert events(publish(second)) == [(4, "leave")]


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_frames_that_ingest_skipped_are_a_gap(delivery):
    buffer = buffer_of(delivery=delivery)
    see(buffer, 0, INSIDE)
    see(buffer, 4, INSIDE, skipped=3)
    gaps = [each for each in publish(buffer) if isinstance(each, Gap)]
    assert [(gap.first, gap.before, gap.reason) for gap in gaps] == [(1, 4, SKIPPED)]


@pytest.mark.parametrize(("released", "first"), [(True, 1), (False, None)], ids=["move", "crash"])
def test_a_gap_between_two_owners_says_where_it_starts_if_that_is_known(released, first):
    buffer = buffer_of()
    see(buffer, 0, INSIDE)
    publish(buffer)
    successor = buffer_of(saved=save(buffer, released=released))
    see(successor, 7, INSIDE)
    assert [(each.first, each.before) for each in publish(successor) if isinstance(each, Gap)] == [(first, 7)]


def test_the_checkpoints_of_the_first_release_are_read():
    buffer = running("lossless")
    see(buffer, 1, INSIDE)
    tracking = save(buffer).tracking
    scene = Scene(detections=[], threshold=0.5, width=1000, height=500)
    handover = HandoverState(run="r", next_seq=2, tracker=tracking.tracker, scene=scene, watching=tracking.watching)
    successor = buffer_of(delivery="lossless", zones=ZONES, saved=read_checkpoint(encode(handover)))
    for seq, x in enumerate([INSIDE, INSIDE, OUTSIDE, OUTSIDE], start=1):
        see(successor, seq, x)
    save(successor)
    outcomes = publish(successor)
    assert events(outcomes) == [(3, "leave")]
    assert {each.detections[0].track_id for each in outcomes} == {0}
    suspicion = PoisonFrameRecord(run="r", seq=3, deaths=1)
    assert read_checkpoint(encode(suspicion)) == Checkpoint(suspicion=suspicion, complete=False)
