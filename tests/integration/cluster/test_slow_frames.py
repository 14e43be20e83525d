"""Frames that are decoded in a process of their own, through the SDK and every service."""

import io

from PIL import Image

from tests.support.samples.models import square_jpeg
from tests.support.samples.worst_images import blank_png, saved
from tests.support.sites import apply
from tests.support.waiting import take

SITE = """\
version: 1
models:
  colours: {source: colours.onnx}
  squares: {source: squares.onnx}
streams:
  cam: {model: squares, delivery: lossless, classify: {model: colours}}
"""


async def test_slow_frames_keep_their_place_and_get_the_same_answers_from_both_stages(local, folder, cluster):
    await apply(local, folder, SITE)
    quick = square_jpeg(64, 32)
    picture = Image.open(io.BytesIO(quick))
    slow, large = saved(picture, "TIFF"), saved(picture.resize((1536, 1536)), "JPEG")
    quirky, huge = large[:-2] + bytes(40) + large[-2:], saved(picture.resize((4096, 4096), 0), "JPEG")
    async with cluster.subscribe("cam") as results, cluster.publish("cam") as stream:
        for image in (slow, quick, slow[:-100], blank_png(1, 40_000), quirky, huge, quick):
            await stream.send(image)
        answers = await take(results, 7)
    assert [(each.seq, each.width or each.status) for each in answers] == list(
        enumerate([128, 128, "bad_frame", "bad_frame", 1536, 4096, 128])
    )
    assert answers[0].detections == answers[1].detections
    assert "a side may have 32768 pixels at most" in answers[3].reason
    assert all(answers[n].detections[0].classes for n in (0, 4, 5))
    assert (await cluster.infer(slow, model="squares")).detections[0].box == answers[1].detections[0].box
