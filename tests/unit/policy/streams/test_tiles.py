"""Where tiles lie, and what they cost the scheduler."""

import itertools

import pytest

from dualplane.policy.placement.dry_run import predict_fit
from dualplane.policy.placement.replacement import judge_replacements
from dualplane.policy.streams.tiles import expected_tiles, tiles_of
from dualplane.schemas.records.cluster import ModelInput, ModelRecord, StreamRecord
from dualplane.schemas.site.spec import StreamSpec, TileSettings
from tests.support.fakes.cluster import MODEL, FakeCluster, device, loaded

INPUT = ModelInput(width=400, height=400, is_padded=True)
NINE = {"max_tiles": 9}


@pytest.mark.parametrize("frame", [(3840, 2160), (1081, 1921), (8000, 300), (401, 90), (32768, 1500)])
@pytest.mark.parametrize("settings", [{}, {"max_tiles": 7, "overlap": 0.5}, {"size": 40, "overlap": 0}])
def test_tiles_cover_the_frame_with_their_overlap_and_are_bounded(frame, settings):
    settings = TileSettings(**settings)
    tiles = tiles_of(frame, (400, 320), settings)
    assert 2 <= len(tiles) <= settings.max_tiles
    for axis in (0, 1):
        spans = sorted({tile[axis::2] for tile in tiles})
        assert (spans[0][0], spans[-1][1]) == (0, frame[axis])
        assert all(a[1] - b[0] >= int(settings.overlap * (a[1] - a[0])) for a, b in itertools.pairwise(spans))


@pytest.mark.parametrize(
    ("spec", "size", "count"),
    [
        ({"tiles": False}, (1280, 720), 0),
        ({}, None, 50),
        ({}, (1280, 720), 8),
        ({}, (400, 300), 0),
        ({"tiles": {"size": 720}}, (1280, 720), 2),
        ({"source": "/a.mp4", "max_side": 1280}, (3840, 2160), 8),
        ({"source": "/a.mp4", "max_side": 720}, None, 4),
        ({"max_side": 720}, None, 50),
    ],
)
def test_tiles_are_counted_from_what_is_known(spec, size, count):
    assert expected_tiles(StreamSpec(model="m", **{"tiles": True} | spec), INPUT, size) == count


def one_worker():
    """It has room for 90 runs of the model a second."""
    cluster = FakeCluster()
    cluster.put(MODEL.model_copy(update={"input": INPUT}))
    cluster.worker("a", 0.01)
    return cluster


def test_admission_and_dry_runs_count_every_tile_until_frames_have_shown_fewer():
    cluster = one_worker()
    cluster.stream("t/0", fps=5, tiles=NINE)
    cluster.stream("t/1", fps=5, tiles=NINE)
    assert cluster.schedule() == {"t/0": "a", "t/1": None}
    assert cluster.records.assignment("t/1").reason == (
        "a has room for 4 of the 5 frames/s asked of m with up to 9 tiles; "
        "lower fps or max_tiles under tiles, or add a worker"
    )
    assert not predict_fit(cluster.records, cluster.membership).fits
    cluster.worker("a", 0.01, running=["t/0"], tile_runs=2.0, frame_size=(700, 400))
    assert cluster.schedule() == {"t/0": "a", "t/1": "a"}


@pytest.mark.parametrize(
    ("before", "measured", "after", "size", "is_refused"),
    [
        (False, None, True, (3840, 2160), True),
        (False, None, True, (1280, 720), False),
        (NINE, 8.0, True, (3840, 2160), True),
        ({"moving": True}, 2.0, True, (3840, 2160), True),
        ({"moving": True}, 2.0, {"moving": True, "max_tiles": 40}, (3840, 2160), False),
        (NINE, 30.0, False, (3840, 2160), False),
    ],
)
def test_a_change_of_tiles_on_a_running_stream_goes_through_admission(before, measured, after, size, is_refused):
    cluster = one_worker()
    cluster.stream("t/0", fps=5)
    cluster.schedule()
    cluster.stream("t/0", fps=5, tiles=before)
    cluster.worker("a", 0.01, running=["t/0"], tile_runs=measured, frame_size=size)
    cluster.wait(1)
    changed = cluster.records.copy()
    changed.assume(StreamRecord(name="t/0", spec=StreamSpec(model="m", fps=5, tiles=after)))
    assert bool(judge_replacements(cluster.records, changed, cluster.membership).refusals) == is_refused


CAMERA = {"source": "rtsp://camera.example/main", "tiles": True}


def on_trial(**spec):
    """Fifty tiles would not fit at its rate."""
    cluster = one_worker()
    cluster.member("ingest", "i")
    cluster.stream("t/0", **CAMERA | spec)
    cluster.wait(1)
    assert predict_fit(cluster.records, cluster.membership).fits is None
    assert cluster.schedule() == {"t/0": "a"}
    cluster.worker("a", 0.01, running=["t/0"])
    cluster.schedule()
    assert (cluster.records.assignment("t/0").on_trial, cluster.records.assignment("t/0").ingest) == (True, "i")
    return cluster


@pytest.mark.parametrize(
    ("spec", "size", "runs", "reserved_fps"),
    [
        ({"fps": 5}, (1280, 720), 8.0, 5),
        ({"fps": 5, "tiles": {"moving": True}}, (3840, 2160), 6.0, 5),
        ({"fps": 5, "tiles": {"moving": True}}, (3840, 2160), 40.0, 1),
        ({}, (3840, 2160), 50.0, 1),
    ],
)
def test_a_camera_is_admitted_for_the_tiles_that_its_first_frames_had(spec, size, runs, reserved_fps):
    cluster = on_trial(**spec)
    cluster.worker("a", 0.01, running=["t/0"], tile_runs=runs, frame_size=size)
    assert cluster.schedule() == cluster.schedule() == {"t/0": "a"}
    assignment = cluster.records.assignment("t/0")
    assert (assignment.on_trial, assignment.admitted_fps, assignment.refused) == (False, reserved_fps, reserved_fps < 5)


@pytest.mark.parametrize("remedy", ["a quicker worker", "an edit"])
def test_a_camera_whose_tiles_do_not_fit_is_stopped_and_stays_refused_until_something_changes(remedy):
    cluster = on_trial(fps=5)
    cluster.worker("a", 0.01, running=["t/0"], tile_runs=50.0, frame_size=(3840, 2160))
    assert cluster.schedule() == cluster.schedule() == {"t/0": None}
    cluster.worker("a", 0.01)
    assert cluster.schedule() == {"t/0": None}
    assignment = cluster.records.assignment("t/0")
    assert (assignment.refused, assignment.ingest) == (True, None)
    assert "of the 5 frames/s asked of m with 50 tiles" in assignment.reason
    assert predict_fit(cluster.records, cluster.membership).fits is False
    if remedy == "an edit":
        cluster.stream("t/0", **CAMERA | {"fps": 5, "source": "rtsp://camera.example/sub"})
    else:
        cluster.worker("b", 0.002, device="quick")
    assert cluster.schedule() == {"t/0": "a" if remedy == "an edit" else "b"}


def test_one_slow_timing_refuses_no_camera_whose_tiles_fit_by_their_number():
    cluster = on_trial(fps=5)
    cluster.worker("a", 0.01, running=["t/0"], tile_runs=30.0, frame_size=(1280, 720))
    assert cluster.schedule() == cluster.schedule() == {"t/0": "a"}


@pytest.mark.parametrize("stage", ["classify", "embed"])
def test_a_second_model_is_timed_and_counted_before_its_stream_is_admitted(stage):
    cluster, cpu = FakeCluster(), [device("cpu")]
    second = ModelRecord(name="second", source="second", sha256="1" * 64, options=MODEL.options)
    cluster.put(second)
    cluster.box("a", cpu, loaded(cpu, 0.01))
    for name in ("t/0", "t/1"):
        cluster.stream(name, fps=10, **{stage: {"model": "second"}})
    assert cluster.schedule() == {"t/0": None, "t/1": None}
    assert not cluster.records.assignment("t/0").refused
    assert cluster.orders()["a"].warm == [second]
    cluster.box("a", cpu, loaded(cpu, 0.01), loaded(cpu, 0.05, model=second))
    assert cluster.schedule() == {"t/0": "a", "t/1": None}
