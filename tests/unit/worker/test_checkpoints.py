"""What one owner saves, and what the next makes of it."""

import pytest

from dualplane.schemas.codec import encode
from dualplane.schemas.wire.checkpoint import Checkpoint, HandoverState, PoisonFrameRecord, read_checkpoint
from dualplane.schemas.wire.results import SKIPPED, Detection, Gap
from dualplane.worker.streams.active_stream import result_for
from tests.support.services.reorder_buffers import deliver, flow_of

ZONES = {"door": {"points": [[0.5, 0], [1, 0], [1, 1], [0.5, 1]]}}
INSIDE, OUTSIDE = 520, 380


def see(flow, seq, x, **fields):
    deliver(flow, seq, captured_at=seq / 5, **fields)
    for job in list(flow.waiting):
        found = [Detection(label="car", score=0.9, box=(x - 150, 100, x + 150, 400))]
        job.finish(result_for(flow, job.frame, "ok", detections=found, width=1000, height=500), track_above=0.5)
    flow.waiting.clear()


def save(flow, **how):
    flow.note_saved(checkpoint := flow.checkpoint(**how))
    return read_checkpoint(encode(checkpoint))


def publish(flow):
    slots = flow.finished()
    flow.forget(len(slots))
    return [outcome for slot in slots for outcome in slot.outcomes]


def events(outcomes):
    return [(each.seq, event.type) for each in outcomes if not isinstance(each, Gap) for event in each.events]


def running(delivery):
    """Its car has been seen inside once."""
    flow = flow_of(delivery=delivery, zones=ZONES)
    see(flow, 0, INSIDE)
    save(flow)
    assert [each.seq for each in publish(flow)] == [0]
    return flow


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_an_event_is_published_only_once_it_is_saved(delivery):
    flow = running(delivery)
    see(flow, 1, INSIDE)
    assert (publish(flow), flow.awaits_saving) == ([], True)
    save(flow)
    assert events(publish(flow)) == [(1, "enter")]


def test_a_live_result_without_events_waits_for_nothing():
    flow = running("live")
    see(flow, 1, OUTSIDE)
    assert [each.seq for each in publish(flow)] == [1]


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_the_next_owner_sends_a_saved_event_as_it_was_and_ends_its_visit(delivery):
    dying = running(delivery)
    see(dying, 1, INSIDE)
    heir = flow_of(delivery=delivery, zones=ZONES, saved=save(dying))
    deliver(heir, 1, returns=1)
    assert not heir.waiting
    assert publish(heir) == publish(dying)
    for seq, x in enumerate([INSIDE, INSIDE, OUTSIDE, OUTSIDE], start=2):
        see(heir, seq, x)
    save(heir)
    assert events(publish(heir)) == [(5, "leave")]


def test_no_event_rides_on_a_live_frame_that_the_dead_owner_may_have_answered():
    saved = save(running("live"))
    heir = flow_of(delivery="live", zones=ZONES, saved=saved)
    see(heir, 1, INSIDE, returns=1)
    see(heir, 2, INSIDE)  # It may be a producer's retry.
    see(heir, 3, INSIDE)
    save(heir)
    assert events(publish(heir)) == [(3, "enter")]


def test_a_lossless_recordings_frames_that_are_sent_again_after_a_crash_are_not_run_again():
    dying = flow_of(delivery="lossless", source="clip.mp4")
    for seq in range(3):
        see(dying, seq, INSIDE)
        assert publish(dying) == []
        saved = save(dying)
        publish(dying)
    heir = deliver(flow_of(delivery="lossless", source="clip.mp4", saved=saved), 1, 2, 3)
    assert [job.frame.seq for job in heir.waiting] == [3]


def test_visits_follow_a_producer_to_another_broker():
    first = running("lossless")
    see(first, 1, INSIDE)
    second = flow_of(delivery="lossless", zones=ZONES)
    assert second.progress.catch_up(save(first).tracking)
    for seq, x in enumerate([INSIDE, INSIDE, OUTSIDE, OUTSIDE], start=2):
        see(second, seq, x, leg=2)
    save(second)
    assert events(publish(second)) == [(5, "leave")]


@pytest.mark.parametrize("delivery", ["live", "lossless"])
def test_frames_that_ingest_skipped_are_a_gap(delivery):
    flow = flow_of(delivery=delivery)
    see(flow, 0, INSIDE)
    see(flow, 4, INSIDE, skipped=3)
    gaps = [each for each in publish(flow) if isinstance(each, Gap)]
    assert [(gap.first, gap.before, gap.reason) for gap in gaps] == [(1, 4, SKIPPED)]


@pytest.mark.parametrize(("released", "first"), [(True, 1), (False, None)], ids=["move", "crash"])
def test_a_gap_between_two_owners_says_where_it_starts_if_that_is_known(released, first):
    flow = flow_of()
    see(flow, 0, INSIDE)
    publish(flow)
    heir = flow_of(saved=save(flow, released=released))
    see(heir, 7, INSIDE)
    assert [(each.first, each.before) for each in publish(heir) if isinstance(each, Gap)] == [(first, 7)]


def test_the_notes_of_the_first_release_are_read():
    flow = running("lossless")
    see(flow, 1, INSIDE)
    tracking = save(flow).tracking
    baton = HandoverState(
        run="r", next_seq=2, tracker=tracking.tracker, scene=tracking.scene, watching=tracking.watching
    )
    heir = flow_of(delivery="lossless", zones=ZONES, saved=read_checkpoint(encode(baton)))
    for seq, x in enumerate([INSIDE, INSIDE, OUTSIDE, OUTSIDE], start=1):
        see(heir, seq, x)
    save(heir)
    outcomes = publish(heir)
    assert events(outcomes) == [(4, "leave")]
    assert {each.detections[0].track_id for each in outcomes} == {0}
    suspicion = PoisonFrameRecord(run="r", seq=3, deaths=1)
    assert read_checkpoint(encode(suspicion)) == Checkpoint(suspicion=suspicion, complete=False)
