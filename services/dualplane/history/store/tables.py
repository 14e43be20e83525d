"""The tables of events, pictures and counts. A change here needs a migration.

Times are Unix times. `stored_at` is by the history's own clock, and is what retention goes by. No key is declared
foreign, since a removed tenant's rows go a few at a time.
"""

from typing import Final

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

from dualplane.history.store.sql import NAME, ROW_ID

QUARTER_S: Final = 900
"""Every time zone's hours and days are made of whole quarter hours of UTC."""

metadata = MetaData()

tenants = Table(
    "tenants",
    metadata,
    # A later tenant of the same name gets another id. A removed one has no name.
    Column("id", Integer, primary_key=True),
    Column("name", NAME),
    # The last that was given, as JSON.
    Column("retention", Text),
    Column("picture_bytes", BigInteger, nullable=False),
    Column("event_bytes", BigInteger, nullable=False),
    Column("count_bytes", BigInteger, nullable=False),
    Column("trimmed_events", BigInteger, nullable=False),
    # Up to when retention has taken them.
    Column("pictures_since", Double, nullable=False),
    Column("counts_since", Double, nullable=False),
    Index("tenants_by_name", "name", unique=True),
    sqlite_autoincrement=True,
)

# The deletions of tenants that have been carried out, since the cluster goes on telling of them.
removals = Table(
    "removals",
    metadata,
    Column("name", NAME, primary_key=True),
    Column("deletion", BigInteger, primary_key=True),
)

# Events that no filter tells apart. A field that they lack is empty.
series = Table(
    "series",
    metadata,
    # A hash of the tenant's id and of the next seven columns.
    Column("id", ROW_ID, primary_key=True, autoincrement=False),
    Column("stream", NAME, nullable=False),
    Column("type", NAME, nullable=False),
    Column("zone", NAME, nullable=False),
    Column("line", NAME, nullable=False),
    Column("direction", NAME, nullable=False),
    Column("label", NAME, nullable=False),
    Column("muted", Boolean, nullable=False),
    # How many there ever were.
    Column("total", BigInteger, nullable=False),
    Column("stored_at", Double, nullable=False),
    Index("series_by_stream", "stream"),
)

events = Table(
    "events",
    metadata,
    # Rises in the order of storing.
    Column("number", ROW_ID, primary_key=True),
    Column("id", NAME, nullable=False),
    Column("tenant_id", Integer, nullable=False),
    Column("series_id", BigInteger, nullable=False),
    Column("captured_at", Double, nullable=False),
    Column("stored_at", Double, nullable=False),
    # The other fields of a StoredEvent, as JSON.
    Column("details", Text, nullable=False),
    Index("events_by_id", "id", "tenant_id", unique=True),
    Index("events_by_series", "series_id", "captured_at", "number"),
    Index("events_by_tenant", "tenant_id", "number"),
)

# The ids of the events that retention took last, so that one that is delivered again is not counted again.
trimmed_events = Table(
    "trimmed_events",
    metadata,
    Column("tenant_id", Integer, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    Column("id", NAME, nullable=False),
    Index("trimmed_events_by_id", "id", "tenant_id"),
    sqlite_with_rowid=False,
)

pictures = Table(
    "pictures",
    metadata,
    Column("number", ROW_ID, primary_key=True),
    Column("id", NAME, nullable=False),
    Column("tenant_id", Integer, nullable=False),
    Column("stored_at", Double, nullable=False),
    Column("image", LargeBinary, nullable=False),
    Index("pictures_by_id", "id", "tenant_id", unique=True),
    Index("pictures_by_tenant", "tenant_id", "number"),
)

# Zones and lines.
regions = Table(
    "regions",
    metadata,
    # A hash of the tenant's id and of the next three columns.
    Column("id", ROW_ID, primary_key=True, autoincrement=False),
    Column("stream", NAME, nullable=False),
    Column("kind", NAME, nullable=False),
    Column("name", NAME, nullable=False),
    # How many objects are in a zone, and the frame that said so.
    Column("objects", Integer, nullable=False),
    Column("run", Text, nullable=False),
    Column("seq", BigInteger, nullable=False),
    Column("captured_at", Double, nullable=False),
    Index("regions_by_stream", "stream"),
)

# A time in which a zone or line existed, with one schedule.
region_spans = Table(
    "region_spans",
    metadata,
    Column("number", ROW_ID, primary_key=True),
    Column("region_id", BigInteger, nullable=False),
    Column("since", Double, nullable=False),
    Column("until", Double),
    # As JSON, and with its time zone.
    Column("schedule", Text),
    Column("timezone", Text),
    Index("region_spans_by_region", "region_id"),
)

# What objects of one label did in a zone or at a line, in a quarter hour. One without events has no row.
counts = Table(
    "counts",
    metadata,
    Column("region_id", BigInteger, primary_key=True),
    Column("quarter", Integer, primary_key=True),
    Column("label", NAME, primary_key=True),
    Column("tenant_id", Integer, nullable=False),
    # Of its first event.
    Column("stored_at", Double, nullable=False),
    Column("left_to_right", Integer, nullable=False),
    Column("right_to_left", Integer, nullable=False),
    Column("entries", Integer, nullable=False),
    Column("exits", Integer, nullable=False),
    # The time from each entry to the quarter's end, less that from each exit.
    Column("gained_s", Double, nullable=False),
    # The sum and the longest of the visits that ended.
    Column("dwell_s", Double, nullable=False),
    Column("longest_s", Double, nullable=False),
    # The highest occupancy that an event gave, and that of the last one, or -1. Both are of all labels.
    Column("peak", Integer, nullable=False),
    Column("occupancy", Integer, nullable=False),
    # When the last one was, from the quarter's start.
    Column("last_us", Integer, nullable=False),
    Index("counts_by_tenant", "tenant_id", "stored_at"),
    sqlite_with_rowid=False,
)
