"""All that the history service asks of its database."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import tzinfo
from functools import partial
from pathlib import Path

from sqlalchemy import Connection

from dualplane.history.store import migrations
from dualplane.history.store.counts.query import find_counts
from dualplane.history.store.counts.regions import note_regions
from dualplane.history.store.database import Database
from dualplane.history.store.events import find_events
from dualplane.history.store.pictures import add_pictures, find_picture
from dualplane.history.store.retention import trimming
from dualplane.history.store.retention.disk import disk_room, shrink_files
from dualplane.history.store.retention.trimming import TenantUsage
from dualplane.history.store.rows import new_events
from dualplane.history.store.tenants import ensure_tenant
from dualplane.history.store.totals import Totals, find_totals
from dualplane.history.store.uptime.outcome_query import find_outcomes
from dualplane.history.store.uptime.queries import find_coverage, find_latest_report, find_uptime
from dualplane.history.store.uptime.reports import add_camera_changes, add_reports
from dualplane.history.store.uptime.streams import long_unseen, note_lifetimes, unchanged_until
from dualplane.history.store.writing import add_events
from dualplane.schemas.api.history import (
    CountQuery,
    Counts,
    EventPage,
    EventQuery,
    HistoryQuery,
    OutcomeQuery,
    Outcomes,
    Uptime,
)
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.limits import format_size
from dualplane.schemas.local_times import time_zone
from dualplane.schemas.site.spec import Retention, StreamSpec
from dualplane.schemas.wire.history import EventPicture, OutcomeReport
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
        with self._adding() as connection:
            tenant_id = ensure_tenant(connection, tenant)
            add_camera_changes(connection, tenant, tenant_id, results, now)
            return add_events(connection, tenant_id, events, now)

    def add_pictures(self, tenant: str, pictures: Sequence[EventPicture], now: float) -> None:
        with self._adding() as connection:
            add_pictures(connection, ensure_tenant(connection, tenant), pictures, now)

    def add_reports(self, tenant: str, reports: Sequence[OutcomeReport]) -> None:
        with self._adding() as connection:
            add_reports(connection, tenant, ensure_tenant(connection, tenant), reports)

    def note_streams(
        self, streams: Mapping[str, StreamSpec], deleted: Collection[str], timezone: str, now: float
    ) -> None:
        """Call it each minute. A stream that is in neither `streams` nor `deleted` stays as it was, for a day."""
        with self.database.writing() as connection:
            deleted = {*deleted, *long_unseen(connection, now)}.difference(streams)
            note_regions(connection, streams, deleted, timezone, unchanged_until(connection, now), now)
            note_lifetimes(connection, streams, deleted, now)

    def events(self, query: EventQuery) -> EventPage:
        with self.database.reading() as connection:
            return find_events(connection, query, _zone_of(query))

    def counts(self, query: CountQuery, now: float) -> Counts:
        with self.database.reading() as connection:
            coverage = partial(find_coverage, connection, query.streams, now=now)
            return find_counts(connection, query, _zone_of(query), now, coverage)

    def uptime(self, query: HistoryQuery, now: float) -> Uptime:
        with self.database.reading() as connection:
            return find_uptime(connection, query, _zone_of(query), now)

    def outcomes(self, query: OutcomeQuery) -> Outcomes:
        with self.database.reading() as connection:
            return find_outcomes(connection, query, _zone_of(query))

    def reported_until(self, tenant: str) -> float:
        """The end of the tenant's latest report, or 0. With `*`, of any tenant's."""
        with self.database.reading() as connection:
            return find_latest_report(connection, tenant)

    def picture(self, tenant: str, picture_id: str) -> bytes | None:
        with self.database.reading() as connection:
            return find_picture(connection, tenant, picture_id)

    def totals(self) -> Totals:
        with self.database.reading() as connection:
            return find_totals(connection)

    def usage(self) -> dict[str, TenantUsage]:
        with self.database.reading() as connection:
            return trimming.find_usage(connection, disk_room(self.database.file))

    def trim(self, retentions: Mapping[str, Retention], now: float) -> bool:
        """A short transaction for each tenant. Returns whether there may be more to do.

        A tenant that is not in `retentions` keeps the one that it last had.
        """
        with self.database.writing() as connection:
            trimming.note_retentions(connection, retentions)
            has_more = trimming.clear_removed(connection)
        for tenant, usage in self.usage().items():
            with self.database.writing() as connection:
                has_more |= trimming.trim_tenant(connection, tenant, usage.retention, usage.limit, now)
        if self.database.file:
            with self.database.writing() as connection:
                has_more |= shrink_files(connection, self.database.file)
        return has_more

    def remove_tenant(self, tenant: str, deletion: int) -> None:
        """Its history is out of reach at once, and `trim` clears it away.

        `deletion` tells this from other deletions of the name. A repeat does nothing, so a later tenant is safe.
        """
        with self.database.writing() as connection:
            trimming.remove_tenant(connection, tenant, deletion)

    def _adding(self) -> AbstractContextManager[Connection]:
        if (file := self.database.file) and (disk := disk_room(file)) and disk.is_nearly_full:
            raise Unavailable(
                f"the history has stopped storing, since the disk of {file.parent} has only "
                f"{format_size(disk.free_bytes)} free; make room there"
            )
        return self.database.writing()


def _zone_of(query: HistoryQuery) -> tzinfo:
    try:
        return time_zone(query.timezone)
    except ValueError as error:
        raise InvalidInput(str(error)) from None
