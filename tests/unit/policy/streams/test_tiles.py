"""Where tiles lie, and what they cost the scheduler."""

import itertools

import pytest

from dualplane.policy.placement.dry_run import predict_fit
from dualplane.policy.placement.replacement import judge_replacements
from dualplane.policy.streams.tiles import expected_tiles, tiles_of
from dualplane.schemas.records.cluster import ModelInput, StreamRecord
from dualplane.schemas.site.spec import StreamSpec, TileSettings
from tests.support.fakes.cluster import MODEL, FakeCluster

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
    cluster.worker("a", 0.01, running=["t/0"], tile_runs=2.0)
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
