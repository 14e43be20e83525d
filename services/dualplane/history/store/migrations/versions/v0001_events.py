"""Events, pictures and counts."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Text

from dualplane.history.store.sql import NAME, ROW_ID

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "tenants",
        Column("id", Integer, primary_key=True),
        Column("name", NAME),
        Column("retention", Text),
        Column("picture_bytes", BigInteger, nullable=False),
        Column("event_bytes", BigInteger, nullable=False),
        Column("count_bytes", BigInteger, nullable=False),
        Column("trimmed_events", BigInteger, nullable=False),
        Column("pictures_since", Double, nullable=False),
        Column("counts_since", Double, nullable=False),
        Index("tenants_by_name", "name", unique=True),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "removals",
        Column("name", NAME, primary_key=True),
        Column("deletion", BigInteger, primary_key=True),
    )
    op.create_table(
        "series",
        Column("id", ROW_ID, primary_key=True, autoincrement=False),
        Column("stream", NAME, nullable=False),
        Column("type", NAME, nullable=False),
        Column("zone", NAME, nullable=False),
        Column("line", NAME, nullable=False),
        Column("direction", NAME, nullable=False),
        Column("label", NAME, nullable=False),
        Column("muted", Boolean, nullable=False),
        Column("total", BigInteger, nullable=False),
        Column("stored_at", Double, nullable=False),
        Index("series_by_stream", "stream"),
    )
    op.create_table(
        "events",
        Column("number", ROW_ID, primary_key=True),
        Column("id", NAME, nullable=False),
        Column("tenant_id", Integer, nullable=False),
        Column("series_id", BigInteger, nullable=False),
        Column("captured_at", Double, nullable=False),
        Column("stored_at", Double, nullable=False),
        Column("details", Text, nullable=False),
        Index("events_by_id", "id", "tenant_id", unique=True),
        Index("events_by_series", "series_id", "captured_at", "number"),
        Index("events_by_tenant", "tenant_id", "number"),
    )
    op.create_table(
        "trimmed_events",
        Column("tenant_id", Integer, primary_key=True),
        Column("position", BigInteger, primary_key=True),
        Column("id", NAME, nullable=False),
        Index("trimmed_events_by_id", "id", "tenant_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "pictures",
        Column("number", ROW_ID, primary_key=True),
        Column("id", NAME, nullable=False),
        Column("tenant_id", Integer, nullable=False),
        Column("stored_at", Double, nullable=False),
        Column("image", LargeBinary, nullable=False),
        Index("pictures_by_id", "id", "tenant_id", unique=True),
        Index("pictures_by_tenant", "tenant_id", "number"),
    )
    op.create_table(
        "regions",
        Column("id", ROW_ID, primary_key=True, autoincrement=False),
        Column("stream", NAME, nullable=False),
        Column("kind", NAME, nullable=False),
        Column("name", NAME, nullable=False),
        Column("objects", Integer, nullable=False),
        Column("run", Text, nullable=False),
        Column("seq", BigInteger, nullable=False),
        Column("captured_at", Double, nullable=False),
        Index("regions_by_stream", "stream"),
    )
    op.create_table(
        "region_spans",
        Column("number", ROW_ID, primary_key=True),
        Column("region_id", BigInteger, nullable=False),
        Column("since", Double, nullable=False),
        Column("until", Double),
        Column("schedule", Text),
        Column("timezone", Text),
        Index("region_spans_by_region", "region_id"),
    )
    op.create_table(
        "counts",
        Column("region_id", BigInteger, primary_key=True),
        Column("quarter", Integer, primary_key=True),
        Column("label", NAME, primary_key=True),
        Column("tenant_id", Integer, nullable=False),
        Column("stored_at", Double, nullable=False),
        Column("left_to_right", Integer, nullable=False),
        Column("right_to_left", Integer, nullable=False),
        Column("entries", Integer, nullable=False),
        Column("exits", Integer, nullable=False),
        Column("gained_s", Double, nullable=False),
        Column("dwell_s", Double, nullable=False),
        Column("longest_s", Double, nullable=False),
        Column("peak", Integer, nullable=False),
        Column("occupancy", Integer, nullable=False),
        Column("last_us", Integer, nullable=False),
        Index("counts_by_tenant", "tenant_id", "stored_at"),
        sqlite_with_rowid=False,
    )
