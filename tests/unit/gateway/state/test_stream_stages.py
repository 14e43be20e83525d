"""Which models a stream's tiles and later stages are refused."""

import pytest

from dualplane.gateway.state.site_plan import check_stream
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.records.cluster import ModelInput
from dualplane.schemas.site.spec import StreamSpec
from tests.support.fakes.cluster import MODEL

MODELS = {
    name: MODEL.model_copy(
        update={"name": name, "decoder": name, "finds": finds, "input": ModelInput(width=99, height=99)}
    )
    for name, finds in {"yolox": ("person",), "classify": (), "embedding": ()}.items()
}
CLASSIFIER, EMBEDDER = {"model": "classify"}, {"model": "embedding"}


def check(**spec):
    check_stream("t/cam", StreamSpec(**{"model": "yolox"} | spec), MODELS)


@pytest.mark.parametrize(
    ("spec", "mended", "words"),
    [
        ({"model": "classify", "tiles": True}, {"model": "yolox"}, "finds no objects; use a detector"),
        ({"tiles": True, "source": "/a.mp4", "max_side": 96}, {"max_side": 200}, "fit into one tile; raise max_side"),
        ({"embed": CLASSIFIER}, {"embed": EMBEDDER}, "give the model `decoder: embedding` if its output is one"),
        ({"classify": EMBEDDER, "embed": EMBEDDER}, {"embed": None}, "a detection holds one; remove one"),
        ({"classify": EMBEDDER, "embed": EMBEDDER}, {"classify": CLASSIFIER}, "or use a classifier"),
    ],
)
def test_a_refusal_names_a_fix_that_works(spec, mended, words):
    with pytest.raises(InvalidInput, match=words):
        check(**spec)
    check(**spec | mended)
