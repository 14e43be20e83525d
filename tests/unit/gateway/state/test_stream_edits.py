"""What the next `apply` makes of a stream that was edited in the dashboard."""

import pytest

from dualplane.gateway.state.stream_edits import edited_keys, merge_edits, with_spec
from dualplane.runtime.control.sealing import seal, unseal
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.errors import InvalidInput, Refused
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.spec import StreamSpec
from tests.support.secrets import KEYS, found_in

SMALL, LARGE = {"points": [[0, 0], [0.5, 0], [0, 0.5]]}, {"points": [[0, 0], [1, 0], [0, 1]]}
LINE = {"points": [[0.5, 1], [0.5, 0]]}
FILE = {"model": "m", "source": "rtsp://a.example/secret-path", "password": "first-secret", "zones": {"door": SMALL}}
DIFFERS = "stream default/cam: differs from the file, as edited in the dashboard: "
REPLACES = "stream default/cam: the file replaces what was edited in the dashboard: "


def declared(**fields):
    return StreamRecord(name="default/cam", spec=StreamSpec(**FILE | fields), from_site=True)


def edited(**fields):
    return with_spec(declared(), StreamSpec(**FILE | fields))


def merge(old, new):
    return merge_edits(old, new, lambda spec: None)


@pytest.mark.parametrize(
    ("in_dashboard", "in_file", "wanted", "notes"),
    [
        ({"fps": 2}, {}, {"fps": 2}, [DIFFERS + "fps"]),
        ({"fps": 2}, {"deadline": 3}, {"fps": 2, "deadline": 3}, [DIFFERS + "fps"]),
        ({"fps": 2}, {"fps": 9}, {"fps": 9}, [REPLACES + "fps"]),
        ({"fps": 2}, {"fps": 2}, {"fps": 2}, []),
        (
            {"thresholds": {"*": 0.6}},
            {"thresholds": {"car": 0.2}},
            {"thresholds": {"*": 0.6, "car": 0.2}},
            [DIFFERS + "thresholds"],
        ),
        (
            {"zones": {"door": LARGE}},
            {"zones": {"door": SMALL | {"dwell": 5}}},
            {"zones": {"door": LARGE | {"dwell": 5}}},
            [DIFFERS + "zone door"],
        ),
        ({"zones": {"door": LARGE}}, {"zones": {}}, {"zones": {}}, [REPLACES + "zone door"]),
        (
            {"lines": {"gate": LINE}, "masks": {"sky": SMALL}},
            {},
            {"lines": {"gate": LINE}, "masks": {"sky": SMALL}},
            [],
        ),
        ({"masks": {"sky": SMALL}}, {"masks": {"sky": LARGE}}, {"masks": {"sky": LARGE}}, [REPLACES + "mask sky"]),
        # Neither side's password goes to the other's address.
        ({"password": "typed"}, {"source": "rtsp://b.example"}, {"source": "rtsp://b.example"}, [REPLACES + "source"]),
        ({"source": "rtsp://b.example"}, {"password": "second"}, {"password": "second"}, [REPLACES + "source"]),
    ],
)
def test_an_edit_stays_until_the_file_changes_the_same_key(in_dashboard, in_file, wanted, notes):
    record, told = merge(edited(**in_dashboard), declared(**in_file))
    assert (record.spec, told) == (StreamSpec(**FILE | wanted), notes)
    assert record.declared == (None if wanted == in_file else StreamSpec(**FILE | in_file))
    assert merge(record, declared(**in_file)).record == record


def test_a_file_that_takes_over_an_added_camera_gives_its_settings_and_keeps_the_other_regions():
    added = StreamRecord(name="default/cam", spec=StreamSpec(model="x", fps=9, zones={"door": LARGE, "step": LARGE}))
    record, _ = merge(added, declared())
    assert record.spec == StreamSpec(**FILE | {"zones": {"door": SMALL, "step": LARGE}})
    assert (record.from_site, edited_keys(record)) == (True, [("zones", "step")])


def test_a_zone_that_was_stored_as_drawn_stays():
    zones = {"door": SMALL, "step": LARGE}
    stored = declared(zones=zones).model_copy(update={"drawn_zones": ("step",)})
    assert merge(stored, declared()) == (stored, [])
    assert merge(stored, declared(fps=2)).record.spec == StreamSpec(**FILE | {"fps": 2, "zones": zones})


def test_an_edit_that_no_longer_fits_is_named():
    def check(spec):
        if spec.zones["door"].labels:
            raise InvalidInput("model n has no label 'car'; choose another")

    old = edited(fps=2, zones={"door": SMALL | {"labels": ["car"]}}, lines={"gate": LINE})
    with pytest.raises(Refused, match=r"zone door, edited in the dashboard, .* label 'car'; revert it there first"):
        merge_edits(old, declared(model="n"), check)


@pytest.mark.parametrize("source", ["rtsp://b.example/other-path", "/clips/door.mp4"])
def test_the_files_secrets_are_sealed_beside_those_that_replace_them(source):
    record = edited(source=source, password="second-secret" if "://" in source else None)
    stored = encode(seal(record, KEYS))
    assert found_in(stored, ["first-secret", "secret-path", "second-secret", "other-path"]) == set()
    assert unseal(decode(stored, StreamRecord), KEYS) == record


def test_an_address_that_cannot_be_decrypted_gives_way_to_the_files():
    source = {"source": "rtsp://a.example", "password": None}
    old = seal(with_spec(declared(**source), StreamSpec(**FILE | {"fps": 2})), KEYS)
    record, _ = merge(old, declared(**source))
    assert (record.spec, record.sealed) == (StreamSpec(**FILE | source | {"fps": 2}), None)
