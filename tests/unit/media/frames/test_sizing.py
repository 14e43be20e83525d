import pytest

from dualplane.media.frames.sizing import sizing_for
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.records.cluster import ModelInput, ModelRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec

PADDED, COVERED = ModelInput(width=416, height=416, is_padded=True), ModelInput(width=224, height=224)
CROPS, FILE = {"classify": {"model": "m"}}, {"source": "/clip.mp4"}


@pytest.mark.parametrize(
    ("needed", "options", "preview_px", "size"),
    [
        (PADDED, {}, 0, (416, 234)),
        (PADDED, FILE, 0, (416, 234)),
        (COVERED, {}, 0, (398, 224)),
        (ModelInput(width=4096, height=4096), {}, 0, (1920, 1080)),
        (PADDED, {}, 384, (416, 234)),
        (PADDED, {}, 960, (960, 540)),
        (PADDED, FILE, 960, (960, 540)),
        (PADDED, FILE | {"delivery": "lossless"}, 960, (416, 234)),
        (PADDED, CROPS, 0, (1280, 720)),
        (ModelInput(width=1600, height=1600, is_padded=True), CROPS, 0, (1600, 900)),
        (PADDED, CROPS | FILE, 0, (1920, 1080)),
        (PADDED, {"max_side": 320}, 960, (320, 180)),
        (PADDED, {"max_side": 640}, 0, (640, 360)),
        (PADDED, {"tiles": True}, 0, (1920, 1080)),
        (PADDED, CROPS | {"tiles": True}, 960, (1920, 1080)),
        (PADDED, {"tiles": True, "max_side": 960}, 0, (960, 540)),
        (None, {}, 0, (1280, 720)),
        (None, FILE, 0, (1920, 1080)),
    ],
)
def test_a_frame_is_as_large_as_the_stream_needs(needed, options, preview_px, size):
    model = ModelRecord(name="m", source="", sha256="", options=ModelOptions(), input=needed)
    spec = StreamSpec(model="m", **({"source": "rtsp://camera/1"} | options))
    assignment = StreamAssignment(stream="t/s", epoch=1, spec=spec, models={"m": model})
    assert sizing_for(assignment, preview_px).of((1920, 1080)) == size
