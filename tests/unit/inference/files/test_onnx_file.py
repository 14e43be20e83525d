"""Models whose weights are in other files."""

import os

import onnx
import pytest

from dualplane.cli.site import LocalSite
from dualplane.gateway.state.model_files import fetch_and_try
from dualplane.inference.files import onnx_file
from dualplane.inference.sources import fetch_model, sha256_of
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.api.bodies import UPLOADED_MODEL_PREFIX
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.spec import Site
from dualplane.vision.errors import ModelError
from tests.support.samples.models import split_weights, write_classifier


@pytest.fixture
def whole(tmp_path, monkeypatch):
    monkeypatch.setenv("DUALPLANE_CACHE", str(tmp_path / "cache"))
    return write_classifier(tmp_path / "whole.onnx")


@pytest.fixture
def split(whole, tmp_path):
    return split_weights(whole, tmp_path / "export" / "m.onnx", "m.data")


def rewrite(path, **entries):
    """None takes an entry out."""
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        merged = {each.key: each.value for each in tensor.external_data} | entries
        tensor.ClearField("external_data")
        for key in (key for key, value in merged.items() if value is not None):
            tensor.external_data.add(key=key, value=merged[key])
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize("location", ["m.onnx.data", "weights/all.bin", None])
def test_the_joined_file_is_the_model_as_one_file(whole, tmp_path, location):
    joined = fetch_model(str(split_weights(whole, tmp_path / "export" / "m.onnx", location)))
    assert (joined.name, joined.read_bytes()) == ("m.onnx", whole.read_bytes())


def test_lengths_may_be_left_out_and_paths_written_on_windows(whole, split):
    rewrite(split, length=None, location=".\\m.data")
    assert fetch_model(str(split)).read_bytes() == whole.read_bytes()


def test_the_hash_follows_the_weights_and_old_copies_go(split):
    first = fetch_model(str(split))
    before = sha256_of(first)
    os.utime(first.parent, (0, 0))
    data = split.with_name("m.data")
    data.write_bytes(data.read_bytes()[:-1] + b"\1")
    assert sha256_of(fetch_model(str(split))) != before
    assert not first.exists()


def test_links_are_followed_only_to_the_models_own_folder(whole, split, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(split.with_name(name))
    assert fetch_model("snapshot/m.onnx", tmp_path).read_bytes() == whole.read_bytes()
    split.with_name("m.data").rename(tmp_path / "m.data")
    split.with_name("m.data").symlink_to(tmp_path / "m.data")
    with pytest.raises(ModelError, match="a link that leads outside"):
        fetch_model(str(split))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.data"}, r"there is no file .*gone\.data; copy it there"),
        ({"location": "a/../../whole.onnx"}, "outside the model's folder"),
        ({"location": "/models/m.data"}, "outside the model's folder"),
        ({"location": "C:\\models\\m.data"}, "outside the model's folder"),
        ({"location": None}, "does not say where"),
        ({"offset": "-4"}, "does not say where"),
        ({"offset": "4096"}, r"m\.data is cut off"),
        ({"length": str(2**30)}, "over 2048 MiB with its weights"),
    ],
)
def test_weights_that_cannot_be_had_are_refused(split, entries, message):
    rewrite(split, **entries)
    with pytest.raises(ModelError, match=message):
        fetch_model(str(split))


def test_the_limit_is_for_all_of_the_files_together(split, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_MODEL_BYTES", split.stat().st_size + 30)
    with pytest.raises(ModelError, match="with its weights; use a smaller"):
        fetch_model(str(split))


def test_apply_uploads_the_joined_file_and_names_the_key_of_a_mistake(whole, split):
    site = Site(models={"m": ModelSpec(source="./m.onnx")})
    assert LocalSite(site, split.parent).site.models["m"].source == UPLOADED_MODEL_PREFIX + sha256_of(whole)
    split.with_name("m.data").write_text("version https://git-lfs.example/spec/v1")
    with pytest.raises(ModelError, match="git lfs pull") as raised:
        LocalSite(site, split.parent)
    assert raised.value.path == ("models", "m", "source")


def test_the_gateway_refuses_an_upload_without_its_weights(split, tmp_path):
    folder, sha256 = ModelFolder(tmp_path), sha256_of(split)
    folder.path(sha256).parent.mkdir()
    split.rename(folder.path(sha256))
    with pytest.raises(InvalidInput, match="was uploaded without them"):
        fetch_and_try(ModelSpec(source=UPLOADED_MODEL_PREFIX + sha256), folder, None)
