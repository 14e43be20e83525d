"""Each output's counts and rejected messages: the SQLite file, and the counts that wait in memory to be saved."""

import asyncio
import contextlib
import logging
import shlex
import sqlite3
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Concatenate, Literal, NamedTuple, ParamSpec, TypeVar

from dualplane.outputs.holds import LastSent
from dualplane.outputs.sink import OutputMessage, Subject
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.errors import Unavailable, cause_and_fix
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import tenant_of

log = logging.getLogger(__name__)

VERSION = 1
MAX_KEPT = 10_000
MAX_KEPT_BYTES = 32 * MIB
MAX_REMEMBERED = 10_000
"""Ids of messages that were dealt with. A repeat of an older one is sent again, under the same id."""
MAX_SUBJECTS = 50_000
"""Of cool-downs and cameras' states. The one that was sent longest ago is forgotten."""

_BUSY_TIMEOUT_S = 5.0
_DELETED_KEPT_S = 86_400.0
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS counts (output TEXT, name TEXT, value INTEGER, PRIMARY KEY (output, name));
CREATE TABLE IF NOT EXISTS losses (output TEXT, cause TEXT, at REAL, PRIMARY KEY (output, cause));
CREATE TABLE IF NOT EXISTS deleted (output TEXT PRIMARY KEY, at REAL);
CREATE TABLE IF NOT EXISTS handled (number INTEGER PRIMARY KEY, output TEXT, id TEXT);
CREATE INDEX IF NOT EXISTS handled_by_output ON handled (output, number);
CREATE TABLE IF NOT EXISTS rejected (number INTEGER PRIMARY KEY AUTOINCREMENT, output TEXT, id TEXT, stream TEXT,
    type TEXT, at REAL, reason TEXT, bytes INTEGER, body BLOB, UNIQUE (output, id));
CREATE INDEX IF NOT EXISTS rejected_by_output ON rejected (output, number, bytes);
CREATE TABLE IF NOT EXISTS last_sent (number INTEGER PRIMARY KEY AUTOINCREMENT, output TEXT, stream TEXT, place TEXT,
    type TEXT, at REAL, camera_state TEXT, UNIQUE (output, stream, place, type));
CREATE INDEX IF NOT EXISTS last_sent_by_output ON last_sent (output, number);
PRAGMA user_version = {VERSION};
COMMIT;
"""

P = ParamSpec("P")
T = TypeVar("T")

OUTCOMES = ("sent", "rejected", "shed", "discarded", "off_schedule", "in_cooldown")
_LOSS_SHOWN_S = 600.0
_LOSSES = {
    "backlog_full": "its backlog was full, and it has shed {shed} messages so far; make its endpoint work and keep up",
    "rejected_full": "it keeps no more rejected messages, and has shed {shed} so far; resend or discard those it has",
    "deleted": "it was deleted, and has discarded {discarded} messages unsent; let an output catch up before a prune",
    "overflow": "its queue filled while nobody read it, and RabbitMQ shed the oldest; keep an outputs service running",
    "queue_lost": "RabbitMQ lacked its queue, so it may have missed messages; check the broker's disk and log",
    "unreadable": "its queue held a batch that it could not read; run the same release on all services",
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
    last_sent: dict[Subject, LastSent] = field(default_factory=dict)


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
        self._path = state_dir.absolute() / "outputs" / "outputs.sqlite"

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

    def last_sent(self, output: str) -> dict[Subject, LastSent]:
        with self._transaction(writes=False) as db:
            rows = db.execute(
                "SELECT stream, place, type, at, camera_state FROM last_sent WHERE output = ? ORDER BY number", [output]
            )
            return {Subject(*subject): LastSent(at, camera_state) for *subject, at, camera_state in rows}

    def keep(self, output: str, message: OutputMessage, reason: str, at: float) -> None:
        """Counts it as rejected, once. Past the bounds the oldest are shed."""
        with self._transaction() as db:
            added = db.execute(
                "INSERT OR IGNORE INTO rejected VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
                [output, message.id, message.stream, message.type, at, reason, len(message.body), message.body],
            ).rowcount
            change = StatsChange(Counter(rejected=added), handled=[message.id])
            is_over = "SELECT COUNT(*) > ? OR TOTAL(bytes) > ? FROM rejected WHERE output = ?"
            while db.execute(is_over, [MAX_KEPT, MAX_KEPT_BYTES, output]).fetchone()[0]:
                oldest = "SELECT MIN(number) FROM rejected WHERE output = ?"
                db.execute(f"DELETE FROM rejected WHERE number = ({oldest})", [output])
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
        """One gap, however many services see it, and however often."""
        with self._transaction() as db:
            counted = "SELECT 1 FROM losses WHERE output = ? AND cause = 'queue_lost' AND at >= ?"
            if not db.execute(counted, [output, lost_at]).fetchone():
                _apply(db, output, StatsChange(Counter(gaps=1), {"queue_lost": max(now, lost_at)}))

    def mark_deleted(self, output: str, at: float, existing: Collection[str]) -> None:
        """Its counts stay for a day at least, so that they can be seen. Those of older deletions go now."""
        with self._transaction() as db:
            db.execute("INSERT OR REPLACE INTO deleted VALUES (?, ?)", [output, at])
            for (old,) in db.execute("SELECT output FROM deleted WHERE at < ?", [at - _DELETED_KEPT_S]).fetchall():
                for table in (
                    ("deleted",) if old in existing else ("deleted", "counts", "losses", "handled", "last_sent")
                ):
                    db.execute(f"DELETE FROM {table} WHERE output = ?", [old])

    @contextlib.contextmanager
    def _transaction(self, *, writes: bool = True) -> Iterator[sqlite3.Connection]:
        """With a rollback journal, which unlike a write-ahead log works in a folder that machines share."""
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self._path, _BUSY_TIMEOUT_S, isolation_level=None)) as db:
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise Unavailable("the outputs service's outputs.sqlite is of a later release; upgrade dualplane")
                # A new table does not raise the version, so an earlier release can still use the file.
                if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'last_sent'").fetchone():
                    db.executescript(_SCHEMA)
                db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield db
                db.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Unavailable(
                f"the outputs service cannot use outputs/{self._path.name} in its folder ({cause}); "
                "check the disk, or move a damaged file away"
            ) from None


def _apply(db: sqlite3.Connection, output: str, change: StatsChange) -> None:
    add = "INSERT INTO counts VALUES (?, ?, ?) ON CONFLICT (output, name) DO UPDATE SET value = value + excluded.value"
    for count in change.counts.items():
        db.execute(add, [output, *count])
    for loss in change.losses.items():
        db.execute("INSERT OR REPLACE INTO losses VALUES (?, ?, ?)", [output, *loss])
    if change.handled:
        db.executemany("INSERT INTO handled VALUES (NULL, ?, ?)", [(output, name) for name in change.handled])
        _keep_newest(db, "handled", output, MAX_REMEMBERED)
    if change.last_sent:
        rows = [(output, *subject, *last) for subject, last in change.last_sent.items()]
        db.executemany("INSERT OR REPLACE INTO last_sent VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
        _keep_newest(db, "last_sent", output, MAX_SUBJECTS)


def _keep_newest(db: sqlite3.Connection, table: str, output: str, most: int) -> None:
    db.execute(
        f"DELETE FROM {table} WHERE output = :output AND number <="
        f" (SELECT number FROM {table} WHERE output = :output ORDER BY number DESC LIMIT 1 OFFSET :most)",
        {"output": output, "most": most},
    )


def _add_newest(last_sent: dict[Subject, LastSent], newer: Mapping[Subject, LastSent]) -> None:
    for subject, last in newer.items():
        last_sent.pop(subject, None)
        last_sent[subject] = last
    while len(last_sent) > MAX_SUBJECTS:
        del last_sent[next(iter(last_sent))]


class OutputStats:
    """One output's counts and losses, and the ids of the messages that it has lately dealt with."""

    def __init__(self, output: str) -> None:
        self.output = output
        self.saved = Totals()
        self.unsaved = StatsChange()
        self.sending = asyncio.Lock()
        """Held while a message is under way."""
        self.last_sent: dict[Subject, LastSent] = {}
        self._handled: OrderedDict[str, None] = OrderedDict()
        self._picture_problem: str | None = None
        self._picture_problem_s = 0.0

    @property
    def counts(self) -> Counter[str]:
        """By outcome, and `failures`, `gaps` and `picture_failures`."""
        return self.saved.counts + self.unsaved.counts

    def is_repeat(self, message: OutputMessage) -> bool:
        """By id alone, since results can come back in any order."""
        return message.id in self._handled

    def remember(self, ids: Iterable[str]) -> None:
        self._handled.update(dict.fromkeys(ids))
        while len(self._handled) > MAX_REMEMBERED:
            self._handled.popitem(last=False)

    def count(self, message: OutputMessage, outcome: str) -> None:
        self.remember([message.id])
        self.unsaved.counts[outcome] += 1
        self.unsaved.handled.append(message.id)
        if len(self.unsaved.handled) > 2 * MAX_REMEMBERED:
            del self.unsaved.handled[:MAX_REMEMBERED]

    def note_sent(self, newer: Mapping[Subject, LastSent]) -> None:
        _add_newest(self.last_sent, newer)
        _add_newest(self.unsaved.last_sent, newer)

    def note_picture(self, problem: str | None) -> None:
        """Whether a message that was sent had its picture in the way that the output asks for."""
        if problem:
            self.unsaved.counts["picture_failures"] += 1
            if now_s() >= self._picture_problem_s:  # A flood must not fill the log.
                log.warning("output %s: %s", self.output, problem, extra={"tenant": tenant_of(self.output)})
            self._picture_problem_s = now_s() + _LOSS_SHOWN_S
        self._picture_problem = problem

    def count_gap(self, cause: Literal["overflow", "unreadable"]) -> None:
        """A gap is a loss whose size nobody can know."""
        self.unsaved.counts["gaps"] += 1
        self.note_loss(cause)

    def note_loss(self, cause: str) -> None:
        if cause not in self.recent_losses():  # A flood must not fill the log.
            message = _LOSSES[cause].format_map(self.counts)
            log.warning("output %s: %s", self.output, message, extra={"tenant": tenant_of(self.output)})
        self.unsaved.losses[cause] = wall_s()

    def recent_losses(self) -> list[str]:
        losses = self.saved.losses | self.unsaved.losses
        return [cause for cause, at in losses.items() if wall_s() - at < _LOSS_SHOWN_S and cause in _LOSSES]

    def problems(self) -> list[str]:
        problems = [_LOSSES[cause].format_map(self.counts) for cause in self.recent_losses()]
        if self._picture_problem and now_s() < self._picture_problem_s:
            problems.append(self._picture_problem)
        if self.saved.kept:
            cause, fix = cause_and_fix(self.saved.last_rejection, "see its log")
            problems.append(
                f"it keeps {self.saved.kept} rejected messages, the last because {cause}; "
                f"{fix}, then run `dualplane output resend {shlex.quote(self.output)}`"
            )
        return problems


class StatsStore:
    """Every output's stats, and the thread in which the database is used."""

    def __init__(self, state_dir: Path) -> None:
        self.by_output: dict[str, OutputStats] = {}
        self.problem: str | None = None
        """Why the last save failed."""
        self._database = OutputsDatabase(state_dir)
        self._thread = ThreadPoolExecutor(1, "outputs")  # One, so that calls keep their order.
        self._saving = asyncio.Lock()

    def of(self, output: str) -> OutputStats:
        if output not in self.by_output:
            self.by_output[output] = OutputStats(output)
        return self.by_output[output]

    async def call(self, method: Callable[Concatenate[OutputsDatabase, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs a method of the database in its thread. It ends even if the caller is cancelled."""
        work = partial(method, self._database, *args, **kwargs)
        return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, work))

    async def save(self) -> None:
        """Also reads the totals. Never raises: a broken disk must stop no alarm, and the counts wait in memory."""
        async with self._saving:
            changes = {name: each.unsaved for name, each in self.by_output.items() if each.unsaved != StatsChange()}
            for name, change in changes.items():
                stats = self.of(name)
                stats.saved.counts += change.counts  # At once, or a metric would dip meanwhile.
                stats.saved.losses |= change.losses
                stats.unsaved = StatsChange()
            try:
                totals = await self.call(OutputsDatabase.update, changes)
            except Unavailable as error:
                if str(error) != self.problem:
                    log.error("%s", error)
                self.problem = str(error)
                for name, change in changes.items():
                    stats = self.of(name)
                    stats.saved.counts -= change.counts
                    stats.unsaved.counts += change.counts
                    stats.unsaved.losses = change.losses | stats.unsaved.losses
                    _add_newest(change.last_sent, stats.unsaved.last_sent)
                    stats.unsaved.last_sent = change.last_sent
            else:
                self.problem = None
                for name in {*totals, *self.by_output}:
                    self.of(name).saved = totals.get(name, Totals())

    async def load_handled(self, output: str) -> None:
        """Call on taking an output's lease, to learn what its last holder sent."""
        stats = self.of(output)
        with contextlib.suppress(Unavailable):  # At worst a message is repeated, or a cool-down ends early.
            stats.remember(await self.call(OutputsDatabase.handled_ids, output))
            async with self._saving:  # Or a save could take from `unsaved` what we have not read.
                stats.last_sent = await self.call(OutputsDatabase.last_sent, output) | stats.unsaved.last_sent
