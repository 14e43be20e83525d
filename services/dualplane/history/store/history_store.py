"""All that the history service asks of its database."""

from collections.abc import Sequence
from datetime import tzinfo
from pathlib import Path

from dualplane.history.store import migrations
from dualplane.history.store.database import Database
from dualplane.history.store.events import find_events
from dualplane.history.store.pictures import add_pictures, find_picture
from dualplane.history.store.rows import new_events
from dualplane.history.store.tenants import ensure_tenant
from dualplane.history.store.writing import add_events
from dualplane.schemas.api.history import EventPage, EventQuery, HistoryQuery
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.local_times import time_zone
from dualplane.schemas.wire.history import EventPicture
from dualplane.schemas.wire.results import Result

_MIGRATION_TIMEOUT_S = 3600.0


class HistoryStore:
    """Its calls block, and may come from any thread. Each is one transaction, and a write can safely be repeated.

    They raise `Unavailable` if the database fails, and `InvalidInput` for a question that cannot be answered.
    """

    def __init__(self, url: str | None, folder: Path) -> None:
        """Opens nothing yet. Without `url` it is SQLite, in `folder`."""
        self.database = Database(url, folder)

    def migrate(self) -> None:
        """Comes before all other calls."""
        with self.database.writing(_MIGRATION_TIMEOUT_S) as connection:
            migrations.upgrade(connection)

    def close(self) -> None:
        self.database.close()

    def add_results(self, tenant: str, results: Sequence[Result], now: float) -> int:
        """Returns how many of their events were new."""
        if not (events := new_events(tenant, results, now)):
            return 0
        with self.database.writing() as connection:
            return add_events(connection, ensure_tenant(connection, tenant), events, now)

    def add_pictures(self, tenant: str, pictures: Sequence[EventPicture], now: float) -> None:
        with self.database.writing() as connection:
            add_pictures(connection, ensure_tenant(connection, tenant), pictures, now)

    def events(self, query: EventQuery) -> EventPage:
        with self.database.reading() as connection:
            return find_events(connection, query, _zone_of(query))

    def picture(self, tenant: str, picture_id: str) -> bytes | None:
        with self.database.reading() as connection:
            return find_picture(connection, tenant, picture_id)


def _zone_of(query: HistoryQuery) -> tzinfo:
    try:
        return time_zone(query.timezone)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
