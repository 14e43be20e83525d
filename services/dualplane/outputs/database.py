"""Each output's counts, and the messages that its endpoint rejected, in SQLite on the service's disk."""

import contextlib
import hashlib
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dualplane.outputs.messages import OutputMessage
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.limits import MIB

VERSION = 2
"""Version 1 is the file of a gateway that sent outputs itself, which `import_legacy` takes in."""
MAX_KEPT = 10_000
MAX_KEPT_BYTES = 32 * MIB
MAX_REMEMBERED = 10_000
"""Ids of messages that were dealt with. A repeat of an older one is sent again, under the same id."""

_BUSY_TIMEOUT_S = 5.0
_DELETED_KEPT_S = 86_400.0
_TABLES = (
    "CREATE TABLE counts (output TEXT, name TEXT, value INTEGER, PRIMARY KEY (output, name))",
    "CREATE TABLE losses (output TEXT, cause TEXT, at REAL, PRIMARY KEY (output, cause))",
    "CREATE TABLE deleted (output TEXT PRIMARY KEY, at REAL)",
    "CREATE TABLE handled (number INTEGER PRIMARY KEY, output TEXT, id TEXT)",
    "CREATE INDEX handled_by_output ON handled (output, number)",
    "CREATE TABLE rejected (number INTEGER PRIMARY KEY AUTOINCREMENT, output TEXT, id TEXT, stream TEXT, type TEXT,"
    " at REAL, reason TEXT, bytes INTEGER, body BLOB, UNIQUE (output, id))",
    "CREATE INDEX rejected_by_output ON rejected (output, number, bytes)",
    "CREATE TABLE applied (key TEXT PRIMARY KEY)",  # Changes that must not be made twice.
)
_ADD_COUNT = (
    "INSERT INTO counts VALUES (?, ?, ?) ON CONFLICT (output, name) DO UPDATE SET value = value + excluded.value"
)
_IMPORTS = {
    "SELECT * FROM counts": _ADD_COUNT,
    "SELECT * FROM losses": "INSERT OR IGNORE INTO losses VALUES (?, ?, ?)",
    "SELECT * FROM deleted": "INSERT OR IGNORE INTO deleted VALUES (?, ?)",
    "SELECT output, id FROM handled ORDER BY number": "INSERT INTO handled VALUES (NULL, ?, ?)",
    "SELECT output, id, stream, type, at, reason, bytes, body FROM rejected ORDER BY number": (
        "INSERT OR IGNORE INTO rejected VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
    ),
}


class RejectedRow(NamedTuple):
    """A rejected message as it is stored."""

    number: int
    """Rises in the order of rejection."""
    message: OutputMessage
    at: float
    reason: str


@dataclass
class StatsChange:
    """What is to be added to an output's stored totals."""

    counts: Counter[str] = field(default_factory=Counter)
    losses: dict[str, float] = field(default_factory=dict)
    """By cause, the Unix time of the last."""
    handled: list[str] = field(default_factory=list)


@dataclass
class Totals:
    """An output's stored counts and losses, and how many rejected messages it keeps."""

    counts: Counter[str] = field(default_factory=Counter)
    losses: dict[str, float] = field(default_factory=dict)
    kept: int = 0
    last_rejection: str = ""


class OutputsDatabase:
    """The SQLite file. Each call blocks, is one transaction, and raises `Unavailable` if the file cannot be used."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir.absolute() / "outputs" / "state.sqlite"

    def update(self, changes: Mapping[str, StatsChange]) -> dict[str, Totals]:
        """Returns the totals of every output, with what other services in this folder have added."""
        if not changes and not self._path.exists():
            return {}
        with self._transaction(writes=bool(changes)) as db:
            for output, change in changes.items():
                _apply(db, output, change)
            totals = defaultdict[str, Totals](Totals)
            for output, name, value in db.execute("SELECT output, name, value FROM counts"):
                totals[output].counts[name] = value
            for output, cause, at in db.execute("SELECT output, cause, at FROM losses"):
                totals[output].losses[cause] = at
            for output, kept, reason in db.execute(
                "SELECT kept.output, count, reason FROM rejected JOIN"
                " (SELECT output, COUNT(*) AS count, MAX(number) AS last FROM rejected GROUP BY output) AS kept"
                " ON number = last"
            ):
                totals[output].kept, totals[output].last_rejection = kept, reason
            return dict(totals)

    def handled_ids(self, output: str) -> list[str]:
        with self._transaction(writes=False) as db:
            return [name for (name,) in db.execute("SELECT id FROM handled WHERE output = ? ORDER BY number", [output])]

    def keep(self, output: str, message: OutputMessage, reason: str, at: float) -> None:
        """Counts it as rejected, once. Past the bounds the oldest are shed."""
        with self._transaction() as db:
            added = db.execute(
                "INSERT OR IGNORE INTO rejected VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
                [output, message.id, message.stream, message.type, at, reason, len(message.body), message.body],
            ).rowcount
            change = StatsChange(Counter(rejected=added), handled=[message.id])
            while _is_over_bounds(db, output):
                db.execute(
                    "DELETE FROM rejected WHERE number = (SELECT MIN(number) FROM rejected WHERE output = ?)", [output]
                )
                change.counts["shed"] += 1
                change.losses["rejected_full"] = at
            _apply(db, output, change)

    def rejected(self, output: str, after: int, limit: int, only_id: str | None) -> list[RejectedRow]:
        with self._transaction(writes=False) as db:
            rows = db.execute(
                "SELECT number, id, stream, type, body, at, reason FROM rejected"
                " WHERE output = ? AND number > ? AND id = COALESCE(?, id) ORDER BY number LIMIT ?",
                [output, after, only_id, limit],
            )
            return [RejectedRow(number, OutputMessage(*message), at, reason) for number, *message, at, reason in rows]

    def set_reason(self, output: str, message_id: str, reason: str) -> None:
        with self._transaction() as db:
            db.execute("UPDATE rejected SET reason = ? WHERE output = ? AND id = ?", [reason, output, message_id])

    def remove_rejected(self, output: str, outcome: str, only_id: str | None = None, until: float | None = None) -> int:
        """Counts them under `outcome`. By default all, or else one, or those rejected up to a Unix time."""
        with self._transaction() as db:
            count = db.execute(
                "DELETE FROM rejected WHERE output = ? AND id = COALESCE(?, id) AND at <= COALESCE(?, at)",
                [output, only_id, until],
            ).rowcount
            _apply(db, output, StatsChange(Counter({outcome: count})))
            return count

    def count_lost_queue(self, output: str, lost_at: float, now: float) -> None:
        """One gap for each `lost_at`, however many services see it, and however often."""
        with self._transaction() as db:
            if _is_first_time(db, f"{output} lost its queue at {lost_at}"):
                _apply(db, output, StatsChange(Counter(gaps=1), {"queue_lost": now}))

    def import_legacy(self, content: bytes) -> None:
        """Adds all that a file of version 1 holds, once."""
        with self._transaction() as db, contextlib.closing(sqlite3.connect(":memory:")) as legacy:
            legacy.deserialize(content)
            if _version(legacy) and _is_first_time(db, hashlib.sha256(content).hexdigest()):
                for select, insert in _IMPORTS.items():
                    db.executemany(insert, legacy.execute(select))

    def mark_deleted(self, output: str, at: float, existing: Collection[str]) -> None:
        """Its counts stay for a day at least, so that they can be seen. Those of older deletions go now."""
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO deleted VALUES (?, ?)", [output, at])
            for (old,) in db.execute("SELECT output FROM deleted WHERE at < ?", [at - _DELETED_KEPT_S]).fetchall():
                for table in ("deleted",) if old in existing else ("deleted", "counts", "losses", "handled"):
                    db.execute(f"DELETE FROM {table} WHERE output = ?", [old])

    @contextlib.contextmanager
    def _transaction(self, *, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """With a rollback journal, which unlike a write-ahead log works in a folder that machines share."""
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self._path, _BUSY_TIMEOUT_S, isolation_level=None)) as db:
                self._prepare(db)
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield db
                db.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Unavailable(
                f"the outputs service cannot use outputs/{self._path.name} in its folder ({cause}); "
                "check the disk, or move a damaged file away"
            ) from None

    def _prepare(self, db: sqlite3.Connection) -> None:
        if _version(db) == 0:
            db.execute("BEGIN IMMEDIATE")
            if _version(db) == 0:  # Another service may have been first.
                for statement in (*_TABLES, f"PRAGMA user_version = {VERSION}"):
                    db.execute(statement)
            db.execute("COMMIT")
        if _version(db) > VERSION:
            raise Unavailable(f"the outputs service's {self._path.name} is of a later release; upgrade dualplane")


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _is_first_time(db: sqlite3.Connection, key: str) -> bool:
    return db.execute("INSERT OR IGNORE INTO applied VALUES (?)", [key]).rowcount == 1


def _is_over_bounds(db: sqlite3.Connection, output: str) -> bool:
    count, size = db.execute("SELECT COUNT(*), TOTAL(bytes) FROM rejected WHERE output = ?", [output]).fetchone()
    return bool(count > MAX_KEPT or size > MAX_KEPT_BYTES)


def _apply(db: sqlite3.Connection, output: str, change: StatsChange) -> None:
    db.executemany(_ADD_COUNT, [(output, *count) for count in change.counts.items()])
    db.executemany(
        "INSERT OR REPLACE INTO losses VALUES (?, ?, ?)", [(output, *loss) for loss in change.losses.items()]
    )
    if change.handled:
        db.executemany("INSERT INTO handled VALUES (NULL, ?, ?)", [(output, name) for name in change.handled])
        db.execute(
            "DELETE FROM handled WHERE output = :output AND number <="
            " (SELECT number FROM handled WHERE output = :output ORDER BY number DESC LIMIT 1 OFFSET :most)",
            {"output": output, "most": MAX_REMEMBERED},
        )
