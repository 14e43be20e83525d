"""Finds a page of events.

Every pattern and filter picks some series, and an index has each series' events in the order of time. So a page costs
one look into the index for each series, however rare its events are and however many others there are.
"""

import base64
import json
import math
import struct
from collections.abc import Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, FromClause, Row, Select, or_, select, true

from dualplane.history.store.pictures import stored_pictures
from dualplane.history.store.sql import rows_with, storable, stream_matches
from dualplane.history.store.tables import events, series, tenants
from dualplane.schemas.api.history import EventPage, EventQuery, StoredEvent
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.local_times import local_time

_CURSOR = struct.Struct(">?dq")
_PICTURE_LAG_S = 60.0
"""How much later than its picture an event is usually stored, at most."""


class _Position(NamedTuple):
    captured_at: float
    number: int


def find_events(connection: Connection, query: EventQuery, zone: tzinfo) -> EventPage:
    after = _read_cursor(query.cursor, query.order) if query.cursor else None
    wanted = query.limit + 1  # The one more says whether there is another page.
    if query.id is not None:
        found = _by_id(query, after, query.id)
    elif connection.dialect.name == "sqlite":
        found = _merged_by_sqlite(query, after)
    else:
        found = _merged_by_postgresql(connection, query, after, wanted)
    positions = [_Position(*row) for row in connection.execute(found.limit(wanted))]
    page = positions[: query.limit]
    return EventPage(
        timezone=query.timezone,
        events=_load(connection, [each.number for each in page], zone),
        next=_cursor(page[-1], query.order) if len(positions) > len(page) else None,
    )


def _cursor(position: _Position, order: str) -> str:
    return base64.urlsafe_b64encode(_CURSOR.pack(order == "newest", *position)).decode().rstrip("=")


def _read_cursor(cursor: str, order: str) -> _Position:
    try:
        is_newest, captured_at, number = _CURSOR.unpack(base64.b64decode(f"{cursor}=", b"-_", validate=True))
    except (ValueError, struct.error):
        captured_at = math.nan
    if not math.isfinite(captured_at):
        raise InvalidInput("cursor: this is not one; pass the `next` of the page before, unchanged")
    if is_newest != (order == "newest"):
        raise InvalidInput("cursor: it is from a page in the other order; keep the order while you page")
    return _Position(captured_at, number)


def _chosen_series(query: EventQuery) -> list[ColumnElement[bool]]:
    def among(column: str, values: Sequence[str]) -> ColumnElement[bool]:
        return series.c[column].in_([storable(value) for value in values if value])

    conditions = [stream_matches(series.c.stream, query.streams)]
    if query.types:
        conditions.append(among("type", query.types))
    if query.labels:
        conditions.append(among("label", query.labels))
    if query.zones or query.lines:
        conditions.append(or_(among("zone", query.zones), among("line", query.lines)))
    if not query.muted:
        conditions.append(~series.c.muted)
    return conditions


def _positions(query: EventQuery, after: _Position | None) -> Select[Any, Any]:
    """Of all events in the period and beyond the cursor, in order. It has one bound each way, for the index."""
    time, number = events.c.captured_at, events.c.number
    since, until, beyond = time >= query.since, time < query.until, or_(true())
    if after and query.order == "newest":
        until = time <= after.captured_at if after.captured_at < query.until else until
        beyond = or_(time < after.captured_at, number < after.number)
    elif after:
        since = time >= max(after.captured_at, query.since)
        beyond = or_(time > after.captured_at, number > after.number)
    return select(time, number).where(since, until, beyond).order_by(*_order(events, query))


def _order(table: FromClause, query: EventQuery) -> list[ColumnElement[Any]]:
    return [each.desc() if query.order == "newest" else each for each in (table.c.captured_at, table.c.number)]


def _by_id(query: EventQuery, after: _Position | None, event_id: str) -> Select[Any, Any]:
    is_chosen = select(series.c.id).where(series.c.id == events.c.series_id, *_chosen_series(query)).exists()
    return _positions(query, after).where(events.c.id == storable(event_id), is_chosen)


def _merged_by_sqlite(query: EventQuery, after: _Position | None) -> Select[Any, Any]:
    """SQLite leaves a series at its first event that would not make the page."""
    return _positions(query, after).where(events.c.series_id.in_(select(series.c.id).where(*_chosen_series(query))))


def _merged_by_postgresql(
    connection: Connection, query: EventQuery, after: _Position | None, wanted: int
) -> Select[Any, Any]:
    """PostgreSQL reads a whole page of each series, so a first look finds a time that the page cannot go beyond."""
    chosen = _chosen_series(query)
    of_series = _positions(query, after).where(events.c.series_id == series.c.id)
    if count := len(connection.scalars(select(series.c.id).where(*chosen).limit(2 * wanted)).all()):
        depth = min(math.ceil(2 * wanted / count), wanted)
        deep = of_series.offset(depth - 1).limit(1).lateral()
        # So many series have `depth` events each up to this time, and together they fill the page.
        enough = select(deep.c.captured_at).join_from(series, deep, true()).where(*chosen)
        enough = enough.order_by(*_order(deep, query)).offset(math.ceil(wanted / depth) - 1).limit(1)
        if (bound := connection.scalar(enough)) is not None:
            time = events.c.captured_at
            of_series = of_series.where(time >= bound if query.order == "newest" else time <= bound)
    pages = of_series.limit(wanted).lateral()
    merged = select(pages.c.captured_at, pages.c.number).join_from(series, pages, true()).where(*chosen)
    return merged.order_by(*_order(pages, query))


def _load(connection: Connection, numbers: list[int], zone: tzinfo) -> list[StoredEvent]:
    names = [series.c[name] for name in ("stream", "type", "zone", "line", "direction", "label", "muted")]
    query = select(events, *names, tenants.c.pictures_since).join_from(
        events, series, series.c.id == events.c.series_id
    )
    query = query.join(tenants, tenants.c.id == events.c.tenant_id)
    found = {row.number: row for row in rows_with(connection, query, events.c.number, numbers)}
    rows = [(found[number], json.loads(found[number].details)) for number in numbers]
    # A later event's picture may be on its way, since it comes through another queue.
    doubtful = [
        (row, details)
        for row, details in rows
        if "picture" in details and row.pictures_since and row.stored_at <= row.pictures_since + _PICTURE_LAG_S
    ]
    kept = stored_pictures(connection, [details["picture"] for _, details in doubtful])
    for row, details in doubtful:
        if (row.tenant_id, details["picture"]) not in kept:
            del details["picture"]
    return [_stored_event(row, details, zone) for row, details in rows]


def _stored_event(row: Row[Any], details: dict[str, Any], zone: tzinfo) -> StoredEvent:
    return StoredEvent(
        id=row.id,
        stream=row.stream,
        type=row.type,
        zone=row.zone or None,
        line=row.line or None,
        direction=row.direction or None,
        label=row.label or None,
        muted=row.muted,
        captured_at=row.captured_at,
        time=local_time(row.captured_at, zone),
        **details,
    )
