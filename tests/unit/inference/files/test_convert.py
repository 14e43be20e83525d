"""The expected numbers come from the same weights in PyTorch 2.13 and transformers 5.27, on `waves`."""

from itertools import islice

import numpy as np
import pytest

from dualplane.inference.devices import Device
from dualplane.inference.files.description import read_metadata
from dualplane.inference.model import Model
from dualplane.inference.sessions.session import Session
from dualplane.inference.sources import fetch_model, sha256_of
from dualplane.media.files.reader import demo_clip, read_frames
from dualplane.schemas.site.models import ModelOptions
from tests.support.samples.models import jpeg

pytestmark = pytest.mark.hub

CPU = Device("cpu", 0, "test")


@pytest.fixture(scope="module", autouse=True)
def _fresh_conversions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUALPLANE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def waves(height, width):
    c, y, x = np.ogrid[:3, :height, :width]
    return (np.sin(x / (5 + c) + y / 17) + np.cos(y / (7 + 2 * c) - x * y / 900)).astype(np.float32)[None]


def test_detr_matches_the_original():
    logits, boxes = Session(fetch_model("detr-resnet-50"), CPU, 1).run(waves(160, 213))[0]
    want_logits = [[-1.4455, -2.3927, 5.7848], [-1.578, -1.919, 5.9462], [-1.9094, -1.8733, 5.8735]]
    want_boxes = [
        [0.0662, 0.3132, 0.1324, 0.6104],
        [0.1438, 0.3141, 0.2878, 0.6179],
        [0.4997, 0.1776, 1, 0.3529],
    ]
    np.testing.assert_allclose(logits[[0, 37, 99]][:, [1, 3, 91]], want_logits, atol=1e-3)
    np.testing.assert_allclose(boxes[[0, 37, 99]], want_boxes, atol=1e-3)


def test_resnet_matches_the_original():
    session = Session(fetch_model("resnet-18"), CPU, 1)
    (logits,) = session.run(waves(224, 224))[0]
    np.testing.assert_allclose(logits[[0, 250, 500, 999]], [-8.1439, -8.8322, -9.1703, -7.8895], atol=1e-3)
    labels = read_metadata(session.properties).labels
    assert (labels[0], labels[281], labels[logits.argmax()]) == ("tench", "tabby", "broom")


@pytest.mark.parametrize(
    ("name", "sha256"),
    [
        ("detr-resnet-50", "277c44550b7f2bf98b96a3d61d2b53a1b1b83f224aaf295c0b055f9b7c4d021a"),
        ("resnet-18", "e4845cc5f0ed30ed8bc8db40f19888e9126e339253f77085da874b29b3834465"),
    ],
)
def test_every_machine_converts_to_the_same_bytes(name, sha256):
    assert sha256_of(fetch_model(name)) == sha256, "if the graph changed on purpose, raise the entry's edition"


def test_detr_finds_the_traffic_in_the_demo_clip():
    model = Model(fetch_model("detr-resnet-50"), ModelOptions(threshold=0.7), CPU)
    predictions = model.predict([frame.image for frame in read_frames(demo_clip(), fps=0.7)]).items
    assert {each.label for one in predictions for each in one.detections} >= {"person", "bicycle", "car"}


@pytest.mark.parametrize("name", ["detr-resnet-50", "resnet-18"])
def test_a_result_does_not_depend_on_its_batch(name):
    model = Model(fetch_model(name), ModelOptions(size=96, threshold=0), CPU)
    images = [*(frame.image for frame in islice(read_frames(demo_clip(), fps=1), 3)), jpeg(size=(30, 90))]
    assert model.predict(images).items == [model.predict([image]).items[0] for image in images]
