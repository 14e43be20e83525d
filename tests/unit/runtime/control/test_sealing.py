import stat

import msgpack
import pytest

from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.sealing import CannotOpen, seal, unseal
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.records.cluster import OutputRecord, StreamRecord
from dualplane.schemas.records.jobs import JobRecord
from tests.support.secrets import KEYS, found_in

MARK = "marked-hunter2"


def camera(source="rtsp://cam.example/sub", **login):
    return StreamRecord(name="shop/a", spec={"model": "m", "source": source, **login})


def output(url="https://alarm.example", **more):
    return OutputRecord(name="shop/a", pattern="shop/*", spec={"url": url, **more})


def job(**env):
    work = {"type": "container", "image": "train", "env": env}
    return JobRecord(name="j", tenant="shop", user="u", work=work, submitted_at=0)


@pytest.mark.parametrize(
    "record",
    [
        camera(username="admin", password=MARK),
        camera(username=MARK),
        camera(f"rtsp://admin:{MARK}@[::1]:554"),
        camera(f"rtsps://cam.example:7441/{MARK}"),
        camera(f"http://cam.example?key={MARK}"),
        camera(f"rtsp://cam.example/user=admin_password={MARK}_channel=1.sdp"),
        camera("/dev/video0", password=MARK),
        camera(None, password=MARK),
        output(secret=MARK),
        output(f"https://alarm.example/{MARK}"),
        output(f"https://{MARK}.example/in"),
        output(f"mqtts://hall:{MARK}@broker.example", topic="site"),
        output("mqtt://broker.example", username=MARK, password=MARK),
        job(TOKEN=MARK, EMPTY=""),
    ],
)
def test_a_secret_is_stored_sealed_wherever_it_was_written_and_opens_as_it_was(record):
    stored = encode(seal(record, KEYS))
    assert not found_in(stored, [MARK])
    assert msgpack.unpackb(stored)["v"] == 2, "an earlier release would take the stand-ins for the real thing"
    assert unseal(decode(stored, type(record)), KEYS) == record


@pytest.mark.parametrize("record", [camera(None), camera("/footage/a.mp4"), camera("rtsp://cam.example"), job()])
def test_what_has_no_secret_needs_no_key(record):
    assert seal(record, Keys({})) == unseal(record, Keys({})) == record
    assert msgpack.unpackb(encode(record))["v"] == 1


def test_neither_the_bytes_nor_their_number_tell_that_two_passwords_are_alike():
    first, again, longer = (seal(camera(password=each), KEYS).sealed for each in ("1234", "1234", "1234" * 10))
    assert first != again
    assert len(first) == len(longer)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda sealed: {"name": "yard/a"}, "another key"),
        (lambda sealed: {"sealed": sealed[:-1]}, "another key"),
        (lambda sealed: {"sealed": sealed[:3]}, "another key"),
        (lambda sealed: {"sealed": b"\2" + sealed[1:]}, "a later release; upgrade"),
    ],
)
def test_a_secret_that_was_moved_or_changed_does_not_open(change, told):
    record = seal(camera(password=MARK), KEYS)
    with pytest.raises(CannotOpen, match=told):
        unseal(record.model_copy(update=change(record.sealed)), KEYS)


def test_the_gateway_makes_private_keys_once_and_each_reader_takes_only_its_own(tmp_path):
    settings = Settings(dir=tmp_path / "state", jobs_key="j" * 32)
    Keys.of("gateway", settings).make_missing()
    files = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "state/keys").iterdir()}
    assert files == {"cameras": 0o600, "outputs": 0o600, "history": 0o600}
    sealed = [seal(each, Keys.of("gateway", settings)) for each in (camera(), output(), job(A="1"))]
    (tmp_path / "state/keys/outputs").write_bytes(b"\xff")
    Keys.of("gateway", settings).make_missing()

    def opens(role, record):
        try:
            return unseal(record, Keys.of(role, settings)).sealed is None
        except CannotOpen:
            return False

    assert {role: [opens(role, each) for each in sealed] for role in ("gateway", "ingest", "runner")} == {
        "gateway": [True, False, True],
        "ingest": [True, False, False],
        "runner": [False, False, True],
    }


def test_a_weak_key_and_a_folder_that_takes_none_are_errors_that_name_the_setting(tmp_path):
    with pytest.raises(InvalidInput, match="DUALPLANE_CAMERAS_KEY is too short"):
        Keys.of("ingest", Settings(cameras_key="hunter2"))
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match=r"cannot keep a key .* or set DUALPLANE_CAMERAS_KEY"):
        Keys.of("gateway", Settings(dir=tmp_path / "file")).make_missing()
