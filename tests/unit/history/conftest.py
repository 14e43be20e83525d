import contextlib

import pytest

from dualplane.history.store.history_store import HistoryStore
from tests.support.databases.postgresql import running_postgresql


@pytest.fixture(scope="session")
def postgresql():
    with running_postgresql(fsync="off") as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request):
    """Of an empty database, and None for SQLite. A test that takes it runs on PostgreSQL with `-m slow`."""
    return None if request.param == "sqlite" else request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def store(database_url, tmp_path):
    with contextlib.closing(HistoryStore(database_url, tmp_path / "history")) as opened:
        opened.migrate()
        yield opened
