"""What version 1 stored opens whole."""

import json
from pathlib import Path

import msgpack
import pytest
import yaml

from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.sealing import unseal
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.records.cluster import RECORDS, ModelRecord
from dualplane.schemas.site.site_file import parse_site
from dualplane.schemas.wire.batches import unpack_frames
from dualplane.schemas.wire.checkpoint import Checkpoint, HandoverState, PoisonFrameRecord
from dualplane.schemas.wire.frames import EndOfRun, Frame
from dualplane.schemas.wire.results import ResultBatch, RunNotice

V1 = Path(__file__).parent / "v1"
SAMPLES = {sample["kind"]: sample for sample in yaml.safe_load((V1 / "messages.yaml").read_text())}
STORED = (*RECORDS, Frame, EndOfRun, HandoverState, PoisonFrameRecord, Checkpoint, ResultBatch, RunNotice)


def without_additions(new, old):
    """`new` without the keys that `old` lacks, at any depth."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(new[key], old[key]) for key in new if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_additions, new, old))
    return new


def test_every_stored_kind_has_a_sample():
    assert {each.kind for each in STORED} == SAMPLES.keys()


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_message_keeps_every_field(kind):
    rewritten = msgpack.unpackb(encode(decode(msgpack.packb(SAMPLES[kind]), *STORED)))
    assert without_additions(rewritten, SAMPLES[kind]) == SAMPLES[kind]


def test_a_worker_reads_what_was_queued_before_there_were_batches():
    ((frame, image),) = unpack_frames(msgpack.packb(SAMPLES["frame"]))
    assert (frame.seq, image) == (SAMPLES["frame"]["seq"], SAMPLES["frame"]["image"])
    assert unpack_frames(msgpack.packb(SAMPLES["end"])).count == SAMPLES["end"]["count"]


def test_a_model_keeps_the_identity_that_its_profiles_are_stored_under():
    assert decode(msgpack.packb(SAMPLES["model"]), ModelRecord).identity == "ddec4920db609064"


def test_a_site_file_keeps_its_meaning():
    site = parse_site((V1 / "site.yaml").read_bytes(), "site.yaml").site
    meaning = json.loads((V1 / "site.json").read_text())
    assert without_additions(site.model_dump(mode="json"), meaning) == meaning


@pytest.mark.parametrize("kind", ["stream", "output", "job"])
def test_a_sealed_record_opens_as_what_was_sealed(kind):
    sealed = yaml.safe_load((V1.parent / "v2/sealed.yaml").read_text())
    opened = unseal(decode(sealed["records"][kind], *RECORDS), Keys(sealed["keys"]))
    assert opened == decode(msgpack.packb(SAMPLES[kind]), *RECORDS)
