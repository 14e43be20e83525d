import contextlib

from benchmarks.storing.filling import fill, store_day
from benchmarks.storing.site import CAMERAS, FIRST_DAY, SPEC, TIMEZONE
from dualplane.history.store import tables
from dualplane.history.store.history_store import HistoryStore


def rows_of(store):
    compared = (tables.events, tables.series, tables.counts, tables.regions, tables.tenants)
    with store.database.reading() as connection:
        return [connection.execute(table.select().order_by(*table.primary_key)).all() for table in compared]


def test_the_quick_fill_leaves_the_rows_that_storing_would(store, tmp_path):
    fill(store, range(4), 60)
    with contextlib.closing(HistoryStore(None, tmp_path / "usual")) as usual:
        usual.migrate()
        usual.note_streams(dict.fromkeys(CAMERAS, SPEC), (), TIMEZONE, FIRST_DAY)
        for day in range(4):
            store_day(usual, day, 60)
        assert rows_of(store) == rows_of(usual)
