"""Measures the disk that SQLite is on, and gives it back the room that retention has freed."""

import contextlib
from pathlib import Path

from sqlalchemy import Connection

from dualplane.history.store.retention.limits import DiskRoom
from dualplane.runtime.files.disks import measure
from dualplane.schemas.limits import MIB

_PAGES_A_STEP = 1024
_SPARE_PAGES = 4096
"""The next writes use these again, which is cheaper than shrinking the file and growing it."""
_LONG_LOG_BYTES = 32 * MIB


def disk_room(file: Path | None) -> DiskRoom | None:
    """None for PostgreSQL, and for a file system that tells no size."""
    with contextlib.suppress(OSError):
        if file and (disk := measure(file.parent)).total_bytes:
            return DiskRoom(disk.total_bytes, disk.free_bytes, file.stat().st_size)
    return None


def shrink_files(connection: Connection, file: Path) -> bool:
    """One short step, which commits the transaction. Returns whether another may be needed."""

    def pragma(text: str) -> int:
        return int(connection.exec_driver_sql(f"PRAGMA {text}").scalar_one())

    pages = pragma("page_count")
    # Python takes only the first step of a statement that has no columns, and each step frees one page.
    for _ in range(min(pragma("freelist_count") - min(pages // 8, _SPARE_PAGES), _PAGES_A_STEP)):
        connection.exec_driver_sql("PRAGMA incremental_vacuum(1)")
    has_shrunk = pragma("page_count") < pages
    connection.commit()
    # The log starts over only while nobody reads it. If readers keep overlapping, the writer must wait for them once.
    is_long = file.with_name(f"{file.name}-wal").stat().st_size > _LONG_LOG_BYTES
    pragma(f"wal_checkpoint({'TRUNCATE' if is_long else 'PASSIVE'})")
    return has_shrunk
