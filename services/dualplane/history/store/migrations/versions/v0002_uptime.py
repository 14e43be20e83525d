"""Outcomes and uptime."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, Text

from dualplane.history.store.sql import NAME, ROW_ID

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "report_sizes",
        Column("tenant_id", Integer, primary_key=True, autoincrement=False),
        Column("outcome_rows", BigInteger, nullable=False),
        Column("uptime_rows", BigInteger, nullable=False),
        Column("uptime_since", Double, nullable=False),
    )
    op.create_table("last_note", Column("at", Double, primary_key=True))
    op.create_table(
        "streams",
        Column("id", ROW_ID, primary_key=True),
        Column("tenant_id", Integer, nullable=False),
        Column("name", NAME, nullable=False),
        Column("is_camera", Boolean, nullable=False),
        Column("lifetimes", Text, nullable=False),
        Column("first_at", Double, nullable=False),
        Column("last_at", Double, nullable=False),
        Index("streams_by_name", "name", "tenant_id", unique=True),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "runs",
        Column("stream_id", BigInteger, primary_key=True),
        Column("run", NAME, primary_key=True),
        Column("counted_before", BigInteger, nullable=False),
        Column("holes", Text, nullable=False),
        Column("minute", Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "outcomes",
        Column("tenant_id", Integer, primary_key=True),
        Column("minutes", Integer, primary_key=True),
        Column("minute", Integer, primary_key=True),
        Column("stream_id", BigInteger, primary_key=True),
        Column("status", NAME, primary_key=True),
        Column("reason", NAME, primary_key=True),
        Column("frames", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "conditions",
        Column("stream_id", BigInteger, primary_key=True),
        Column("until", Double, primary_key=True),
        Column("condition", NAME, primary_key=True),
        Column("reason", NAME, primary_key=True),
        Column("since", Double, nullable=False),
        Column("pause_s", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "camera_changes",
        Column("stream_id", BigInteger, primary_key=True),
        Column("at", Double, primary_key=True),
        Column("state", NAME, nullable=False),
        Column("reason", Text, nullable=False),
        sqlite_with_rowid=False,
    )
