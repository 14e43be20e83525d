import contextlib
import stat
import traceback

import pytest

from dualplane.history.store import database, history_store
from dualplane.history.store.history_store import HistoryStore
from dualplane.history.store.retention.limits import DiskRoom
from dualplane.history.store.tables import events
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.limits import MIB
from tests.support.databases.postgresql import running_postgresql
from tests.support.samples.history import MIDNIGHT, all_events, cross, frame, picture

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"

only_sqlite = pytest.mark.parametrize("database_url", [None])


def test_a_reader_waits_for_no_writer_and_sees_one_moment(store):
    store.add_results("acme", [frame(1, cross())], MIDNIGHT)
    with store.database.reading() as reader:
        with store.database.writing() as writer:
            writer.execute(events.delete())
            assert len(reader.execute(events.select()).all()) == 1
        assert len(reader.execute(events.select()).all()) == 1
    assert store.events(all_events()).events == []


def test_a_statement_ends_at_its_deadline_and_the_database_goes_on(store):
    for transaction in (store.database.reading, store.database.writing):
        with pytest.raises(Unavailable, match=r"did not answer in 0\.05 s"), transaction(0.05) as connection:
            connection.exec_driver_sql(ENDLESS)
    assert store.add_results("acme", [frame(1, cross())], MIDNIGHT) == 1


@only_sqlite
def test_sqlite_is_private_and_syncs_each_commit(store):
    file = store.database.file
    assert {stat.S_IMODE(each.stat().st_mode) for each in (file.parent, *file.parent.iterdir())} == {0o700, 0o600}
    with store.database.writing() as connection:
        settings = [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")]
    assert settings == ["wal", 2]


@only_sqlite
def test_sqlite_gives_trimmed_room_back_to_the_disk(store):
    store.add_pictures("acme", [picture(n, MIB) for n in range(24)], MIDNIGHT)
    while store.trim({}, MIDNIGHT + 1e7):
        pass
    assert sum(each.stat().st_size for each in store.database.file.parent.iterdir()) < 12 * MIB


@only_sqlite
def test_storing_stops_before_the_disk_is_full_and_answers_go_on(store, monkeypatch):
    store.add_results("acme", [frame(1, cross())], MIDNIGHT)
    monkeypatch.setattr(history_store, "disk_room", lambda _: DiskRoom(100_000 * MIB, 300 * MIB, MIB))
    with pytest.raises(Unavailable, match="only 300 MiB free; make room"):
        store.add_pictures("acme", [picture(1)], MIDNIGHT)
    assert not store.trim({}, MIDNIGHT)
    assert len(store.events(all_events()).events) == 1


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (file := tmp_path / database.FILE_NAME).write_bytes(b"no database" * 999)
    with contextlib.closing(HistoryStore(None, tmp_path)) as store, pytest.raises(Unavailable, match="from a backup"):
        store.migrate()
    assert file.read_bytes() == b"no database" * 999


@pytest.mark.parametrize(
    "url",
    ["mysql://me:secret@127.0.0.1/x", "secret", "postgresql://me:secret/x", "postgresql://me:a@secret@127.0.0.1/x"],
)
def test_a_wrong_address_is_refused_without_its_password(url, tmp_path):
    with pytest.raises(InvalidInput, match="write postgresql://USER") as caught:
        HistoryStore(url, tmp_path)
    assert "secret" not in str(caught.value)


@pytest.mark.slow
def test_a_wrong_password_is_named_and_not_shown(postgresql, tmp_path):
    url = f"postgres://dualplane:guess-1@127.0.0.1:{postgresql.port}/postgres"
    with contextlib.closing(HistoryStore(url, tmp_path)) as store, pytest.raises(Unavailable) as caught:
        store.migrate()
    assert "password authentication failed" in str(caught.value)
    assert "guess-1" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
def test_postgresql_may_freeze_crash_and_return(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_SERVER_GRACE_S", 0.1)
    with running_postgresql() as server, contextlib.closing(HistoryStore(server.url(), tmp_path)) as store:
        store.migrate()
        with server.frozen(), pytest.raises(Unavailable, match="did not answer"), store.database.writing(0.1):
            pass
        store.add_results("acme", [frame(1, cross())], MIDNIGHT)
        server.kill()
        server.start()
        assert len(store.events(all_events()).events) == 1
        server.kill()
        with pytest.raises(Unavailable, match="check the server and DUALPLANE_HISTORY_DATABASE"):
            store.events(all_events())
        server.start()
        assert store.add_results("acme", [frame(2, cross())], MIDNIGHT) == 1
