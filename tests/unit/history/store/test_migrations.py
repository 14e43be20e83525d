import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect

from dualplane.history.store import migrations
from dualplane.history.store.history_store import HistoryStore
from dualplane.history.store.tables import metadata
from dualplane.schemas.errors import Unavailable
from tests.support.samples.history import MIDNIGHT, all_events, cross, frame


def test_the_migrations_make_the_tables_that_the_code_uses(store):
    with store.database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": migrations.VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
        for name, table in metadata.tables.items():
            assert (
                inspect(connection).get_pk_constraint(name)["constrained_columns"] == table.primary_key.columns.keys()
            )


def test_a_migration_that_is_cut_short_leaves_nothing_behind(database_url, tmp_path):
    with contextlib.closing(HistoryStore(database_url, tmp_path)) as store:
        with contextlib.suppress(ZeroDivisionError), store.database.writing() as connection:
            migrations.upgrade(connection)
            raise ZeroDivisionError
        with store.database.reading() as connection:
            assert inspect(connection).get_table_names() == []
        store.migrate()
        assert store.add_results("acme", [frame(1, cross())], MIDNIGHT) == 1


def test_services_that_start_at_once_store_each_event_once(database_url, tmp_path):
    results = [frame(n, cross()) for n in range(20)]

    def serve(_):
        with contextlib.closing(HistoryStore(database_url, tmp_path / "new")) as store:
            store.migrate()
            new = sum(store.add_results("acme", [result], MIDNIGHT) for result in results)
            return new, len(store.events(all_events()).events)

    with ThreadPoolExecutor(3) as threads:
        new, found = zip(*threads.map(serve, range(3)), strict=True)
    assert (sum(new), found) == (20, (20, 20, 20))


def test_a_database_of_a_later_release_is_refused(store):
    with store.database.writing() as connection:
        connection.exec_driver_sql(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(Unavailable, match="later release; upgrade dualplane"):
        store.migrate()


@pytest.mark.slow
def test_a_database_that_cannot_hold_every_name_is_refused(postgresql, tmp_path):
    url = postgresql.new_database("ENCODING LATIN1 TEMPLATE template0")
    with contextlib.closing(HistoryStore(url, tmp_path)) as store, pytest.raises(Unavailable, match="encoding LATIN1"):
        store.migrate()
