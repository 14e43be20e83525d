import subprocess
import sys
from collections import Counter
from typing import ClassVar

import numpy as np
import pytest
from pydantic import ValidationError

from dualplane.schemas.codec import Message, decode, encode
from dualplane.schemas.wire.checkpoint import MAX_TRACKED_SEQ, MAX_TRACKS, TrackerState
from dualplane.schemas.wire.results import Detection
from dualplane.vision.tracking.history import MAX_MISSES
from dualplane.vision.tracking.tracker import Selection, Tracker
from tests.support.samples.scenes import HEIGHT, THRESHOLD, WIDTH, film, sample


class StateMessage(Message):
    kind: ClassVar[str] = "tracker_state"
    state: TrackerState


def moved(tracker):
    return Tracker(decode(encode(StateMessage(state=tracker.state())), StateMessage).state)


def seen(x, y=200, *, label="person", score=0.9, size=(40, 100)):
    return Detection(label=label, score=score, box=(x + 200, y, x + 200 + size[0], y + size[1]))


def car(x, label="car", score=0.9):
    return seen(x, label=label, score=score, size=(160, 70))


def update(tracker, seq, detections, *, fps=5, threshold=THRESHOLD, by_label=None, size=(4000, 4000)):
    return tracker.update(seq, detections, Selection(threshold, by_label or {}), size, 1 / fps)


def ids(tracker, seq, *detections, **options):
    return [each.track_id for each in update(tracker, seq, detections, **options).detections]


def ids_in(frames, fps):
    tracker = Tracker()
    return [ids(tracker, each.seq, *each.detections, fps=fps, size=(WIDTH, HEIGHT)) for each in frames]


def tracking(detection_at, frames=10, fps=5):
    tracker = Tracker()
    for seq in range(frames):
        assert ids(tracker, seq, detection_at(seq), fps=fps) == [0]
    return tracker


def test_the_answer_is_the_strong_detections_in_order_with_ids_from_seq_and_index():
    given = [seen(0, score=0.2), seen(200, score=THRESHOLD), seen(400, score=0.05), car(600)]
    assert update(Tracker(), 7, given).detections == [
        given[1].model_copy(update={"track_id": 7000}),
        given[3].model_copy(update={"track_id": 7001}),
    ]


def test_a_threshold_below_the_weak_score_still_reports_all_that_reach_it():
    assert ids(Tracker(), 0, seen(0, score=0.06), threshold=0.05) == [0]


def test_a_label_may_have_its_own_threshold():
    given = [seen(0, score=0.5), car(400, score=0.2), car(900, "bus", score=0.2)]
    answer = update(Tracker(), 0, given, by_label={"person": 0.6, "car": 0.15}).detections
    assert [each.label for each in answer] == ["car"]


def test_an_object_must_reach_the_threshold_of_its_tracks_label():
    tracker, by_label = tracking(lambda _: car(0)), {"car": 0.7, "truck": 0.3}
    assert ids(tracker, 10, car(0, "truck", 0.5), by_label=by_label) == []
    assert ids(tracker, 11, car(0, "truck", 0.8), by_label=by_label) == [0]


def test_a_newcomer_is_numbered_by_its_place_in_the_answer():
    assert ids(tracking(lambda _: seen(0)), 10, seen(0), seen(900)) == [0, 10001]


def test_still_frames_keep_the_last_frames_tracks_at_rest_and_forget_the_others():
    tracker = tracking(lambda seq: seen(10 * seq))
    assert ids(tracker, 10, seen(100), car(900)) == [0, 10001]
    assert ids(tracker, 11, seen(110)) == [0]
    for seq in range(12, 100):
        assert [each.track_id for each in tracker.rest(seq, 0.2)] == [0]
        tracker = moved(tracker)
    assert [(each.id, each.seen_seq, any(each.velocity)) for each in tracker.state().tracks] == [(0, 99, False)]
    assert ids(tracker, 100, seen(130), car(900)) == [0, 100001]


def test_people_who_cross_keep_their_ids():
    tracker = Tracker()
    for seq in range(30):
        assert ids(tracker, seq, seen(10 * seq), seen(295 - 10 * seq)) == [0, 1]


@pytest.mark.parametrize(("weak_score", "kept"), [(0.15, True), (0.05, False)])
def test_weak_detections_carry_a_track_through_a_long_occlusion(weak_score, kept):
    tracker, end = tracking(lambda seq: seen(5 * seq)), 20 + MAX_MISSES
    for seq in range(10, end):
        assert ids(tracker, seq, seen(5 * seq, score=weak_score)) == []
    assert ids(tracker, end, seen(5 * end)) == [0 if kept else end * 1000]


def test_a_weak_detection_gets_no_id_and_takes_none_from_a_strong_one():
    tracker = Tracker()
    assert ids(tracker, 0, seen(0, score=0.2)) == []
    assert ids(tracker, 1, seen(0)) == [1000]
    assert ids(tracker, 2, seen(0, score=0.2), seen(8)) == [1000]


def test_motion_goes_on_while_frames_are_shed():
    tracker = tracking(lambda seq: seen(20 * seq))
    assert ids(tracker, 17, seen(200), seen(340)) == [17000, 0]


@pytest.mark.parametrize(("misses", "kept"), [(MAX_MISSES - 1, True), (MAX_MISSES, False)])
def test_a_lost_track_is_found_again_in_its_place_for_a_while(misses, kept):
    tracker, back = tracking(lambda _: seen(0)), 10 + misses
    for seq in range(10, back):
        assert ids(tracker, seq) == []
    assert (ids(tracker, back, seen(0)) == [0]) == kept


def test_an_object_is_followed_even_if_its_boxes_never_overlap():
    tracking(lambda seq: seen(55 * seq))


@pytest.mark.parametrize("fps", [1, 2, 5, 25])
@pytest.mark.parametrize("heights_per_s", [0.5, 0.8, 1.2])
def test_someone_who_stood_still_keeps_their_id_when_they_set_off(fps, heights_per_s):
    tracking(lambda seq: seen(100 * heights_per_s * max(seq - 60, 0) / fps), frames=80, fps=fps)


def test_someone_whose_head_comes_in_first_keeps_its_id():
    tracker = Tracker()
    for seq, box in enumerate([(300, 640, 400, 720), (330, 450, 560, 720), (380, 330, 620, 720)]):
        assert ids(tracker, seq, Detection(label="person", score=0.9, box=box), size=(1280, 720)) == [0]


def test_tracks_follow_a_change_of_resolution():
    tracker = Tracker()
    for seq in range(20):
        scale = 1 if seq < 10 else 0.5
        box = [scale * each for each in seen(30 * seq).box]
        assert ids(tracker, seq, Detection(label="person", score=0.9, box=box), size=(int(2000 * scale),) * 2) == [0]


def test_label_flicker_does_not_break_a_track():
    tracking(lambda seq: car(40 * seq, ("car", "truck", "bus")[seq % 3]))


def test_an_object_with_two_labels_is_one_detection_with_the_label_of_its_history():
    tracker = tracking(lambda seq: car(10 * seq))
    both = [car(100, score=0.5), car(104, "truck")]
    assert update(tracker, 10, both).detections == [both[0].model_copy(update={"track_id": 0})]
    assert update(tracker, 11, both[1:]).detections == [both[1].model_copy(update={"label": "car", "track_id": 0})]


def test_a_first_wrong_label_is_outvoted():
    tracker = Tracker()
    labels = []
    for seq, label in enumerate(["truck", "car", "car", "truck", "car"]):
        tracker = moved(tracker)
        labels += [each.label for each in update(tracker, seq, [car(10 * seq, label)]).detections]
    assert labels == ["truck", "truck", "car", "car", "car"]


def test_a_rider_and_a_bicycle_are_two_objects():
    assert ids(Tracker(), 0, seen(0), seen(0, 220, label="bicycle", size=(40, 80))) == [0, 1]


@pytest.mark.parametrize("other", [car(0, "person"), seen(50, size=(40, 70)), seen(50, label="dog", size=(60, 50))])
def test_overlap_alone_does_not_pass_on_a_cars_id(other):
    tracker = tracking(lambda _: car(0))
    assert ids(tracker, 10, other) == [10000]
    assert ids(tracker, 11, car(0)) == [0]


@pytest.mark.parametrize("scene", ["crowd", "traffic"])
def test_a_move_after_every_frame_changes_nothing(scene):
    frames = sample(film(scene, seed=1, seconds=10), fps=10, shed=0.3)
    stayed, travelled = Tracker(), Tracker()
    for seq, detections, *_ in frames:
        travelled = moved(travelled)
        camera = {"fps": 10, "size": (WIDTH, HEIGHT)}
        assert update(travelled, seq, detections, **camera) == update(stayed, seq, detections, **camera)
        assert travelled.state() == stayed.state()


def test_no_id_is_used_again_after_a_crash_or_twice_in_a_frame():
    frames = sample(film("crowd", seed=2, seconds=10), fps=5)
    before, after = ids_in(frames[:25], 5), ids_in(frames[25:], 5)
    assert set().union(*before).isdisjoint(set().union(*after))
    assert all(len(set(answer)) == len(answer) for answer in before + after)


@pytest.mark.parametrize("scene", ["walkers", "traffic"])
def test_most_of_an_objects_detections_have_one_id_at_every_rate(scene):
    whole = film(scene, seed=0)
    for fps, least_share in ((30, 0.9), (5, 0.9), (2, 0.8)):
        frames, pairs = sample(whole, fps), Counter()
        tracker = Tracker()
        for each in frames:
            shown = {found.box: number for found, number in zip(each.detections, each.objects, strict=True)}
            answer = update(tracker, each.seq, each.detections, fps=fps, size=(WIDTH, HEIGHT)).detections
            pairs.update((shown[found.box], found.track_id) for found in answer if shown[found.box] is not None)
        by_object, by_id = ({pair[side]: n for pair, n in reversed(pairs.most_common())} for side in (0, 1))
        assert min(sum(by_object.values()), sum(by_id.values())) >= least_share * pairs.total(), f"{fps=}"


def test_an_earlier_frame_starts_afresh():
    assert ids(tracking(lambda seq: seen(5 * seq)), 4, seen(45)) == [4000]


def test_past_a_thousand_detections_the_rest_have_no_id_and_the_state_stays_bounded():
    tracker = Tracker()
    many = [seen(n % 40 * 100, n // 40 * 200) for n in range(1005)]
    assert ids(tracker, 3, *many) == [*range(3000, 4000), *[None] * 5]
    assert len(tracker.state().tracks) == MAX_TRACKS
    assert len(encode(StateMessage(state=tracker.state()))) < 260_000
    with pytest.raises(ValidationError):
        TrackerState(tracks=tracker.state().tracks * 2)


def test_a_full_tracker_forgets_lost_tracks_first():
    tracker = Tracker()
    for seq in range(5):
        passing = [seen(n * 100, 5000 * (seq + 1)) for n in range(200)]
        assert ids(tracker, seq, *passing, seen(0))[-1] == 200
    assert len(tracker.state().tracks) == MAX_TRACKS


def test_a_seq_too_large_for_an_id_gives_none():
    tracker = Tracker()
    assert ids(tracker, MAX_TRACKED_SEQ, seen(0))[0] < 2**53
    assert ids(moved(tracker), 2**63 - 1, seen(0)) == [None]


@pytest.mark.parametrize("seed", range(3))
def test_degenerate_boxes_and_changes_of_scale_leave_the_state_finite(seed):
    random, tracker, seq = np.random.default_rng(seed), Tracker(), 0
    with np.errstate(all="raise", under="ignore"):
        for _ in range(150):
            seq += int(random.choice([1, 1, 1, 7, 50]))
            boxes = random.integers(-1, 2, (random.integers(6), 4)) * random.choice([1e-300, 1, 640, 3840, 1.7e308])
            given = [Detection(label="x" * 300, score=random.choice([0.2, 0.9]), box=box) for box in boxes.tolist()]
            answer = update(tracker, seq, given).detections
            strong = {each.box for each in given if each.score >= THRESHOLD}
            assert {each.box for each in answer} <= strong
            assert bool(answer) == bool(strong)
            tracker = moved(tracker)  # The schema refuses NaN and infinity.


def test_importing_it_loads_neither_onnxruntime_nor_opencv():
    code = "import sys, dualplane.vision.tracking.tracker; sys.exit(bool({'onnxruntime', 'cv2'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
