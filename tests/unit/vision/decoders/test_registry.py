import shutil
import sys
import tomllib

import numpy as np
import pytest

from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.decoders.registry import DECODERS
from dualplane.vision.errors import ModelError
from tests.support.paths import PROJECT
from tests.support.samples.models import jpeg, square_jpeg, write_constant, write_yolox

EXAMPLE = PROJECT / "examples" / "fastestdet"
START = "from dualplane.vision.decoders.api import *\n"
BROKEN = {
    "ModuleNotFoundError": "import not_installed_anywhere",
    "SyntaxError": "def (",
    "SystemExit": "raise SystemExit(3)",
    "is not a Decoder": "DECODER = 5",
    "ZeroDivisionError": START + "DECODER = Decoder('', Preprocessing(), lambda trial: 1 / 0)",
    "did not return a Reading": START + "DECODER = Decoder('', Preprocessing(), lambda trial: 80)",
    "did not return a Prediction": START + "DECODER = Decoder('', Preprocessing(), lambda _: Reading(lambda *_: 0, 1))",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip does, with the example always among them."""

    def install(package, entry_points):
        info = tmp_path / f"{package.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        lines = (f"[{group}]\n{key} = {to}\n" for group, points in entry_points.items() for key, to in points.items())
        (info / "entry_points.txt").write_text("".join(lines))
        monkeypatch.syspath_prepend(tmp_path)

    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    shutil.copy(EXAMPLE / "dualplane_fastestdet.py", tmp_path)
    install(project["name"], project["entry-points"])
    yield install
    for module in ("dualplane_fastestdet", "acme"):
        sys.modules.pop(module, None)


@pytest.fixture
def fastestdet(tmp_path):
    output = np.zeros((85, 4, 4))
    output[5] = 1
    output[:, 1, 2] = [0.5, np.arctanh(0.5), 0, 0, np.log(1 / 3), 0.2, 0, 0.8, *[0] * 77]
    return write_constant(tmp_path / "fastestdet.onnx", {"out": output}, [1, 3, 64, 64])


def load(path, **options):
    return Model(path, ModelOptions(**options), Device("cpu", 0, "test"))


@pytest.mark.parametrize("decoder", ["FastestDet", None])
def test_the_example_loads_through_its_entry_point(install, fastestdet, decoder):
    model = load(fastestdet, decoder=decoder, labels="coco")
    [found] = model.predict([jpeg(size=(400, 200))]).items[0].detections
    assert (model.decoder_name, found.label, found.box) == ("fastestdet", "car", (150, 25, 350, 75))
    assert found.score == round(0.5**0.6 * 0.8**0.4, 4)


@pytest.mark.parametrize("flaw", BROKEN)
def test_a_broken_plugin_gives_one_line_and_harms_no_other(install, fastestdet, tmp_path, flaw):
    (tmp_path / "acme.py").write_text(BROKEN[flaw])
    install("acme-tools", {"dualplane.decoders": {"acme": "acme:DECODER"}})
    with pytest.raises(ModelError, match=f"^the decoder acme of the package acme-tools is broken .*{flaw}.*it$"):
        load(fastestdet, decoder="acme")
    assert load(fastestdet).decoder_name == "fastestdet"
    assert load(write_yolox(tmp_path / "yolox.onnx", described=False)).decoder_name == "yolox"


def test_a_plugin_cannot_replace_a_built_in_decoder(install, tmp_path):
    install("acme-tools", {"dualplane.decoders": {"yolox": "dualplane_fastestdet:DECODER"}})
    found = load(write_yolox(tmp_path / "yolox.onnx")).predict([square_jpeg(0, 0)]).items[0]
    assert found.detections[0].box == (0, 0, 32, 32)


def test_two_plugins_of_one_name_are_not_chosen_between(install, fastestdet):
    install("acme-tools", {"dualplane.decoders": {"fastestdet": "acme:DECODER"}})
    with pytest.raises(ModelError, match="acme-tools and dualplane-fastestdet each offer a decoder fastestdet"):
        load(fastestdet, decoder="fastestdet")


def test_a_misspelt_plugin_is_suggested(install, fastestdet):
    with pytest.raises(ModelError, match="did you mean 'fastestdet'"):
        load(fastestdet, decoder="fastdet")


@pytest.mark.parametrize("path", ["schemas/generated/site.schema.json", "services/dualplane/cli/commands/model.py"])
def test_the_help_names_every_built_in_decoder(path):
    assert ", ".join(sorted(DECODERS)) in (PROJECT / path).read_text().replace("`", "")
