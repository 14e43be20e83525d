"""One change in the dashboard: what it keeps, and where a stored password may go."""

import pytest

from dualplane.gateway.dashboard import changes
from dualplane.gateway.state.stream_edits import with_spec
from dualplane.schemas.errors import InvalidInput, Refused
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.site.spec import StreamSpec

SOURCE = "rtsps://cam.example/live?token=abc"
SMALL, LARGE = [[0, 0], [0.5, 0], [0, 0.5]], [[0, 0], [1, 0], [0, 1]]
CAMERA = StreamRecord(
    name="default/cam",
    from_site=True,
    spec=StreamSpec(
        model="m",
        source=SOURCE,
        username="admin",
        password="stored",
        motion={"sensitivity": 0.2, "recheck": 9},
        thresholds={"car": 0.7},
        zones={"door": {"points": SMALL, "anchor": "centre", "dwell": 4, "schedule": "22:00-06:00", "cooldown": 60}},
    ),
)


def changed(record=CAMERA, **fields):
    return changes.with_settings(record, changes.SettingsChange(**fields))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"fps": 2}, (SOURCE, "admin", "stored")),
        ({"source": "rtsps://cam.example/live?..."}, (SOURCE, "admin", "stored")),
        ({"source": " RTSPS://Cam.example/sub "}, ("rtsps://Cam.example/sub", "admin", "stored")),
        ({"source": "rtsps://guest@cam.example/sub"}, ("rtsps://cam.example/sub", "guest", "stored")),
        ({"password": "new"}, (SOURCE, "admin", "new")),
        ({"source": "rtsp://other.example", "password": "new"}, ("rtsp://other.example", "admin", "new")),
        ({"source": "rtsp://other.example", "password": None}, ("rtsp://other.example", "admin", None)),
        ({"source": "rtsp://guest:new@other.example"}, ("rtsp://other.example", "guest", "new")),
        ({"source": "/clips/door.mp4"}, ("/clips/door.mp4", None, None)),
    ],
)
def test_the_address_and_the_login(given, wanted):
    spec = changed(**given)
    assert (spec.source, spec.username, spec.password) == wanted


@pytest.mark.parametrize(
    "source",
    [
        "rtsps://other.example/live",
        "rtsps://cam.example:8554/live",
        "rtsp://cam.example/live",
        "rtsps://cam.example.other.example/live",
        "rtsps://cam.example@other.example/live",
        "https://other.example/still?pass={password}",
    ],
)
def test_a_stored_password_goes_to_no_other_host(source):
    with pytest.raises(InvalidInput, match="type the password again"):
        changed(source=source)


def test_an_address_with_its_hidden_part_still_in_it_is_refused():
    with pytest.raises(InvalidInput, match="type the whole address"):
        changed(source="rtsps://other.example/live?...", password="new")


def test_a_setting_leaves_its_neighbours_alone():
    assert changed() == CAMERA.spec
    assert changed(threshold=0.4).thresholds == {"car": 0.7, "*": 0.4}
    assert changed(with_spec(CAMERA, changed(threshold=0.4)), threshold=None) == CAMERA.spec
    assert (changed(sensitivity=0.9).motion.sensitivity, changed(sensitivity=0.9).motion.recheck) == (0.9, 9)
    assert changed(motion=False).motion is False
    assert changed(with_spec(CAMERA, changed(motion=False)), motion=True).motion is True


def test_a_pushed_streams_rate_is_its_producers():
    pushed = StreamRecord(name="default/cam", spec=StreamSpec(model="m"))
    assert changed(pushed, pictures=False) == StreamSpec(model="m", pictures=False)
    with pytest.raises(Refused, match="a producer pushes"):
        changed(pushed, fps=2)


def test_a_region_keeps_the_keys_that_a_change_does_not_name_and_is_reverted_by_itself():
    record = with_spec(CAMERA, changes.with_changed_region(CAMERA, "zones", "door", {"points": LARGE, "dwell": None}))
    door = record.spec.zones["door"]
    assert (door.anchor, door.schedule, door.cooldown, door.dwell) == ("centre", ("22:00-06:00",), 60, None)

    record = with_spec(record, changes.with_new_region(record, "masks", "sky", {"points": SMALL}))
    record = with_spec(record, changed(record, fps=2, password="new"))
    only_zone, only_settings = changes.reverted(record, ("zones", "door")), changes.reverted(record, ())
    assert (only_zone.zones, only_zone.fps, list(only_zone.masks)) == (CAMERA.spec.zones, 2, ["sky"])
    assert only_settings == CAMERA.spec.model_copy(update={"zones": record.spec.zones, "masks": record.spec.masks})
    with pytest.raises(Refused, match="comes from the site file"):
        changes.without_region(record, "zones", "door")
