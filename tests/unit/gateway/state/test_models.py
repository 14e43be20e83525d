"""What becomes of stored models when a site file is applied again, and after an upgrade."""

import contextlib

import numpy as np
import pytest

from dualplane.gateway.state.model_files import fetch_and_try
from dualplane.gateway.state.models import ModelService
from dualplane.policy.cluster.records import Records
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.models import ModelOptions, ModelSpec
from dualplane.schemas.site.spec import Site
from tests.support.samples.models import write_constant

DETR, SHA256 = "detr-resnet-50", "0" * 64


class Writer:
    def __init__(self, *stored):
        self.records, self.editing = Records(), contextlib.nullcontext
        for record in stored:
            self.records.assume(record)

    async def perform(self, step):
        self.records.assume(step.new)


class Checked(Exception):
    pass


def record(name, source, *, from_site=True, chosen=(), **options):
    fields = {"options": ModelOptions(**options), "from_site": from_site, "chosen": chosen}
    return ModelRecord(name=name, source=source, sha256=SHA256, **fields)


async def test_a_catalog_model_that_was_added_by_its_name_gets_todays_threshold(tmp_path):
    added, declared = record(DETR, DETR, from_site=False), record("people", DETR)
    classifier, old_identity = record("resnet-18", "resnet-18", from_site=False), added.identity
    writer = Writer(added, declared, classifier)
    for _ in range(2):
        await ModelService(writer, ModelFolder(tmp_path)).update_thresholds()
    stored = writer.records.of(ModelRecord)
    assert (stored[DETR].options.threshold, writer.records.revision(ModelRecord, DETR)) == (0.9, 2)
    assert (stored[DETR].identity != old_identity, stored["people"], stored["resnet-18"]) == (
        True,
        declared,
        classifier,
    )


@pytest.mark.parametrize(
    ("outputs", "scale", "note"),
    [(("dets", "labels"), "imagenet", "RF-DETR"), (("boxes", "logits"), None, "as before, which may be wrong")],
)
async def test_a_model_that_was_never_tried_is_corrected_or_else_flagged(tmp_path, monkeypatch, outputs, scale, note):
    async def check(_, spec, known):
        return fetch_and_try(spec, folder, known)

    monkeypatch.setattr(ModelService, "_check_in_subprocess", check)
    folder, released = ModelFolder(tmp_path), record("m", f"sha256:{SHA256}", threshold=0.5)
    answers = np.full((3, 4), 0.5), np.full((3, 2), -9.0)
    write_constant(folder.path(SHA256), dict(zip(outputs, answers, strict=True)), (1, 3, 32, 32))
    service = ModelService(writer := Writer(released), folder)
    await service.note_inputs()
    stored = writer.records.of(ModelRecord)["m"]
    assert (stored.options, note in stored.input_note) == (ModelOptions(threshold=0.5, scale=scale), True)
    assert (stored.identity == released.identity) == (scale is None)
    assert await service.resolve_all(Site(models={"m": ModelSpec(source=released.source, threshold=0.5)})) == {
        "m": stored
    }


@pytest.mark.parametrize(
    ("known", "given", "is_kept"),
    [
        (record("m", DETR), {}, False),
        (record("m", DETR), {"threshold": 0.3}, True),
        (record("m", DETR, threshold=0.9, chosen=("threshold",)), {}, True),
        (record("m", DETR, threshold=0.9, chosen=("threshold",)), {"threshold": 0.3}, False),
        (record("m", "hf:a/b/c.onnx"), {}, True),
        (record("m", "hf:a/b/c.onnx", scale="imagenet", chosen=("scale",)), {}, True),
        (record("m", "hf:a/b/c.onnx", scale="imagenet", chosen=("scale",)), {"scale": "0-1"}, False),
        (record("m", "hf:a/b/c.onnx", scale="imagenet", chosen=("scale",)), {"scale": "imagenet"}, True),
        (record("m", "hf:a/b/c.onnx", scale="imagenet", chosen=("scale",)), {"mean": 127}, False),
        (record("m", "hf:a/b/c.onnx", scale="imagenet"), {}, False),
    ],
)
async def test_a_model_is_tried_again_only_if_its_options_would_change(tmp_path, monkeypatch, known, given, is_kept):
    async def check(*_):
        raise Checked

    monkeypatch.setattr(ModelService, "_check_in_subprocess", check)
    folder = ModelFolder(tmp_path)
    folder.path(SHA256).parent.mkdir(exist_ok=True)
    folder.path(SHA256).touch()
    site = Site(models={"m": ModelSpec(source=known.source, **given)})
    with contextlib.nullcontext() if is_kept else pytest.raises(Checked):
        assert (await ModelService(Writer(known), folder).resolve_all(site))["m"].identity == known.identity
