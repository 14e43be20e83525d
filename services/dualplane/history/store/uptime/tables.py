"""The tables of outcomes and uptime. A change here needs a migration."""

from typing import Final

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, Table, Text

from dualplane.history.store.sql import NAME, ROW_ID
from dualplane.history.store.tables import metadata

HOUR: Final = 60
"""In minutes."""

report_sizes = Table(
    "report_sizes",
    metadata,
    Column("tenant_id", Integer, primary_key=True, autoincrement=False),
    # In `outcomes` and `runs`, and in `conditions` and `camera_changes`.
    Column("outcome_rows", BigInteger, nullable=False),
    Column("uptime_rows", BigInteger, nullable=False),
    # Up to when retention has taken the latter.
    Column("uptime_since", Double, nullable=False),
)

# With those of jobs.
streams = Table(
    "streams",
    metadata,
    Column("id", ROW_ID, primary_key=True),
    Column("tenant_id", Integer, nullable=False),
    Column("name", NAME, nullable=False),
    Column("is_camera", Boolean, nullable=False),
    # When it was made and deleted, as a JSON list of pairs. The last has no end while it exists.
    Column("lifetimes", Text, nullable=False),
    # The first and, to within a minute, the last time that it was in a report or in the cluster's store.
    Column("first_at", Double, nullable=False),
    Column("last_at", Double, nullable=False),
    Index("streams_by_name", "name", "tenant_id", unique=True),
    sqlite_autoincrement=True,
)

# One row: when the cluster's streams were last noted.
last_note = Table("last_note", metadata, Column("at", Double, primary_key=True))

# How far each run's frames have been counted.
runs = Table(
    "runs",
    metadata,
    Column("stream_id", BigInteger, primary_key=True),
    Column("run", NAME, primary_key=True),
    Column("counted_before", BigInteger, nullable=False),
    # The `UnreportedFrames`, as JSON.
    Column("holes", Text, nullable=False),
    Column("minute", Integer, nullable=False),
    sqlite_with_rowid=False,
)

# Each frame is in the row of its minute, and again in that of its hour, which long periods read instead.
outcomes = Table(
    "outcomes",
    metadata,
    Column("tenant_id", Integer, primary_key=True),
    Column("minutes", Integer, primary_key=True),
    Column("minute", Integer, primary_key=True),
    Column("stream_id", BigInteger, primary_key=True),
    Column("status", NAME, primary_key=True),
    Column("reason", NAME, primary_key=True),
    Column("frames", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

# Each row is an `Observed`. A stream that stays up has two, which grow.
conditions = Table(
    "conditions",
    metadata,
    Column("stream_id", BigInteger, primary_key=True),
    Column("until", Double, primary_key=True),
    Column("condition", NAME, primary_key=True),
    Column("reason", NAME, primary_key=True),
    Column("since", Double, nullable=False),
    Column("pause_s", Double, nullable=False),
    sqlite_with_rowid=False,
)

camera_changes = Table(
    "camera_changes",
    metadata,
    Column("stream_id", BigInteger, primary_key=True),
    Column("at", Double, primary_key=True),
    Column("state", NAME, nullable=False),
    Column("reason", Text, nullable=False),
    sqlite_with_rowid=False,
)
