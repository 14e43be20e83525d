"""What a job copies of a stream."""

from dualplane.policy.videos.settings import job_settings
from dualplane.schemas.api.jobs import VideoRequest
from dualplane.schemas.site.spec import StreamSpec

SQUARE = {"points": [[0, 0], [1, 0], [1, 1]]}
DECIDING = {
    "model": "people",
    "track": True,
    "zones": {"till": SQUARE | {"dwell": "1m"}},
    "masks": {"street": SQUARE},
    "motion": {"sensitivity": 0.9},
    "max_side": 640,
    "min_area": {"person": "1%"},
    "thresholds": {"person": 0.7},
    "tiles": True,
    "embed": {"model": "faces"},
}
CAMERA = StreamSpec(**DECIDING, source="rtsp://ann:hunter2@10.0.0.9/x", transport="udp", decode_on="cuda", priority=9)


def test_all_but_the_camera_is_copied_with_the_rate_that_it_runs_at():
    assert job_settings(VideoRequest(file="0" * 32, like="door"), CAMERA) == StreamSpec(**DECIDING, fps=5)


def test_options_win():
    own = {"model": "cars", "fps": 2, "track": False}
    assert job_settings(VideoRequest(file="0" * 32, like="door", **own), CAMERA) == StreamSpec(**DECIDING | own)
