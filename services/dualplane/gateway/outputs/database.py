"""Each output's counts, and the messages that its endpoint rejected, in SQLite on the gateway's disk. Calls block."""

import contextlib
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dualplane.gateway.outputs.parcels import OutputMessage
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.limits import MIB

VERSION = 1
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
)


class Kept(NamedTuple):
    number: int
    """Rises in the order of rejection."""
    parcel: OutputMessage
    at: float
    reason: str


@dataclass
class CountsChange:
    counts: Counter[str] = field(default_factory=Counter)
    losses: dict[str, float] = field(default_factory=dict)
    """By cause, the Unix time of the last."""
    handled: list[str] = field(default_factory=list)


@dataclass
class Totals:
    counts: Counter[str] = field(default_factory=Counter)
    losses: dict[str, float] = field(default_factory=dict)
    kept: int = 0
    last_rejection: str = ""


class Database:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir.absolute() / "outputs" / "outputs.sqlite"

    def update(self, changes: Mapping[str, CountsChange]) -> dict[str, Totals]:
        """Returns the totals of every output, with what other gateways in this folder have added."""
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

    def handled(self, output: str) -> list[str]:
        with self._transaction(writes=False) as db:
            return [name for (name,) in db.execute("SELECT id FROM handled WHERE output = ? ORDER BY number", [output])]

    def keep(self, output: str, parcel: OutputMessage, reason: str, at: float) -> None:
        """Counts it as rejected, once. Past the bounds the oldest are shed."""
        with self._transaction() as db:
            added = db.execute(
                "INSERT OR IGNORE INTO rejected VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
                [output, parcel.id, parcel.stream, parcel.type, at, reason, len(parcel.body), parcel.body],
            ).rowcount
            change = CountsChange(Counter(rejected=added), handled=[parcel.id])
            while _is_over_bounds(db, output):
                db.execute(
                    "DELETE FROM rejected WHERE number = (SELECT MIN(number) FROM rejected WHERE output = ?)", [output]
                )
                change.counts["shed"] += 1
                change.losses["rejected_full"] = at
            _apply(db, output, change)

    def kept(self, output: str, after: int, limit: int, only_id: str | None) -> list[Kept]:
        with self._transaction(writes=False) as db:
            rows = db.execute(
                "SELECT number, id, stream, type, body, at, reason FROM rejected"
                " WHERE output = ? AND number > ? AND id = COALESCE(?, id) ORDER BY number LIMIT ?",
                [output, after, only_id, limit],
            )
            return [Kept(number, OutputMessage(*parcel), at, reason) for number, *parcel, at, reason in rows]

    def note_reason(self, output: str, message_id: str, reason: str) -> None:
        with self._transaction() as db:
            db.execute("UPDATE rejected SET reason = ? WHERE output = ? AND id = ?", [reason, output, message_id])

    def release(self, output: str, only_id: str | None, fate: str) -> int:
        """Removes one kept message, or all, and counts them under `fate`."""
        with self._transaction() as db:
            count = db.execute(
                "DELETE FROM rejected WHERE output = ? AND id = COALESCE(?, id)", [output, only_id]
            ).rowcount
            _apply(db, output, CountsChange(Counter({fate: count})))
            return count

    def mark_deleted(self, output: str, at: float, existing: Collection[str]) -> None:
        """Its counts stay for a day at least, so that they can be seen. Those of older deletions go now."""
        with self._transaction() as db:
            db.execute("DELETE FROM handled WHERE output = ?", [output])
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
                f"the gateway cannot use outputs/{self._path.name} in its folder ({cause}); "
                "check the disk, or move a damaged file away"
            ) from None

    def _prepare(self, db: sqlite3.Connection) -> None:
        if _version(db) == 0:
            db.execute("BEGIN IMMEDIATE")
            if _version(db) == 0:  # Another gateway may have been first.
                for statement in (*_TABLES, f"PRAGMA user_version = {VERSION}"):
                    db.execute(statement)
            db.execute("COMMIT")
        if _version(db) > VERSION:
            raise Unavailable(
                f"outputs/{self._path.name} in the gateway's folder is of a later release; upgrade dualplane"
            )


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _is_over_bounds(db: sqlite3.Connection, output: str) -> bool:
    count, size = db.execute("SELECT COUNT(*), TOTAL(bytes) FROM rejected WHERE output = ?", [output]).fetchone()
    return bool(count > MAX_KEPT or size > MAX_KEPT_BYTES)


def _apply(db: sqlite3.Connection, output: str, change: CountsChange) -> None:
    db.executemany(
        "INSERT INTO counts VALUES (?, ?, ?) ON CONFLICT (output, name) DO UPDATE SET value = value + excluded.value",
        [(output, *count) for count in change.counts.items()],
    )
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
