"""Connections to SQLite or PostgreSQL, and transactions that have a deadline."""

import contextlib
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DataError, DBAPIError, SQLAlchemyError

from dualplane.runtime.files.writing import make_folder, sync_path
from dualplane.schemas.errors import InvalidInput, Unavailable, one_line
from dualplane.schemas.limits import MIB

READ_TIMEOUT_S: Final = 18.0
"""Less than a gateway waits, so that its caller learns the cause."""
WRITE_TIMEOUT_S: Final = 30.0
FILE_NAME: Final = "history.sqlite3"

_POOL: dict[str, Any] = {"pool_size": 8, "max_overflow": 8, "pool_timeout": 10, "pool_use_lifo": True}
_SETTING = "DUALPLANE_HISTORY_DATABASE"
_WRITE_LOCK = int.from_bytes(b"dualplan")
_SERVER_GRACE_S = 2.0
_STEPS_BETWEEN_CHECKS = 100_000
_TCP = {"connect_timeout": "5", "keepalives_idle": "10", "keepalives_interval": "5", "keepalives_count": "3"}


class Database:
    """Has one writer at a time, among all threads and processes. Each reader sees one moment, and waits for nobody."""

    def __init__(self, url: str | None, folder: Path) -> None:
        """Opens nothing yet. Without `url` it is SQLite, in `folder`."""
        self.file = None if url else folder / FILE_NAME
        self._engine = _postgresql_engine(url) if url else _sqlite_engine(folder / FILE_NAME)
        self._writer = threading.Lock()

    @contextlib.contextmanager
    def reading(self, timeout_s: float = READ_TIMEOUT_S) -> Iterator[Connection]:
        with self._transaction(timeout_s, writes=False) as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self, timeout_s: float = WRITE_TIMEOUT_S) -> Iterator[Connection]:
        """What was written is on disk when the block ends, or none of it is."""
        # SQLite's own lock is polled, and a busy thread could keep another from ever getting it.
        if not self._writer.acquire(timeout=timeout_s):
            raise Unavailable("the history's database is too slow to keep up; check its disk and its load")
        try:
            with self._transaction(timeout_s, writes=True) as connection:
                yield connection
        finally:
            self._writer.release()

    def close(self) -> None:
        self._engine.dispose()

    @contextlib.contextmanager
    def _transaction(self, timeout_s: float, *, writes: bool) -> Iterator[Connection]:
        deadline_s = time.monotonic() + timeout_s
        try:
            with contextlib.ExitStack() as stack:
                try:
                    connection = stack.enter_context(self._begun(deadline_s, writes=writes))
                except DBAPIError as error:
                    if not error.connection_invalidated or time.monotonic() >= deadline_s:
                        raise
                    # The server has restarted since this connection was last used.
                    connection = stack.enter_context(self._begun(deadline_s, writes=writes))
                yield connection
                connection.commit()
        except DataError as error:  # Trying again would not help, and would hold up all that waits behind it.
            raise InvalidInput(f"the history's database refused a value: {one_line(error.orig or error)}") from None
        except (SQLAlchemyError, sqlite3.Error, OSError) as error:
            if time.monotonic() < deadline_s:
                raise Unavailable(self._explain(error)) from None
            fix = "check its disk and its load" if writes else "ask for a shorter period or fewer streams"
            raise Unavailable(f"the history's database did not answer in {timeout_s:g} s; {fix}") from None

    @contextlib.contextmanager
    def _begun(self, deadline_s: float, *, writes: bool) -> Iterator[Connection]:
        begin = _begin_on_sqlite if self.file else _begin_on_postgresql
        with self._engine.connect() as connection, begin(connection, deadline_s, writes=writes):
            yield connection

    def _explain(self, error: Exception) -> str:
        cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
        if self.file:
            fix = "check that its disk has room, and that this user may write there"
            if "malformed" in cause or "not a database" in cause:
                fix = "restore it from a backup, or move its folder away to start an empty history"
            return f"the history's database {self.file} cannot be used: {one_line(cause)}; {fix}"
        url = self._engine.url
        for secret in filter(None, (url.password, *url.normalized_query.get("password", ()))):
            cause = cause.replace(secret, "***")
        return f"the history's PostgreSQL cannot be used: {one_line(cause)}; check the server and {_SETTING}"


def _sqlite_engine(file: Path) -> Engine:
    def connect() -> sqlite3.Connection:
        if not file.exists():
            make_folder(file.parent, 0o700)
            file.touch(0o600)  # SQLite gives its other files the same mode.
            sync_path(file.parent)
        connection = sqlite3.connect(file, timeout=WRITE_TIMEOUT_S, isolation_level=None, check_same_thread=False)
        try:
            _use_write_ahead_log(connection)
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA case_sensitive_like = ON; PRAGMA temp_store = MEMORY;"
                f"PRAGMA cache_size = -8192; PRAGMA journal_size_limit = {8 * MIB};"
            )
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    return create_engine(URL.create("sqlite", database=str(file)), creator=connect, hide_parameters=True, **_POOL)


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    deadline_s = time.monotonic() + WRITE_TIMEOUT_S
    while connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
        try:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # It can be chosen only for an empty file.
            if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise sqlite3.NotSupportedError("its file system does not support a write-ahead log")
        except sqlite3.OperationalError as error:
            # Of two that make this change at once, SQLite refuses one without waiting.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline_s:
                raise
            time.sleep(0.05)


@contextlib.contextmanager
def _begin_on_sqlite(connection: Connection, deadline_s: float, *, writes: bool) -> Iterator[None]:
    driver: Any = connection.connection.driver_connection
    driver.set_progress_handler(lambda: time.monotonic() > deadline_s, _STEPS_BETWEEN_CHECKS)
    try:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
        yield
    finally:
        if not connection.invalidated:
            driver.set_progress_handler(None, 0)


def _postgresql_engine(text: str) -> Engine:
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        url = None
    # After a password with an "@", errors would show the rest of it as the host.
    if url is None or url.get_backend_name() not in ("postgresql", "postgres") or "@" in (url.host or ""):
        raise InvalidInput(
            f"{_SETTING} is not the address of a PostgreSQL database; "
            "write postgresql://USER:PASSWORD@HOST/DATABASE, with %40 for an @ in the password, or unset it for SQLite"
        )
    query = {"application_name": "dualplane history", **_TCP, **url.query, "client_encoding": "utf8"}
    engine = create_engine(url.set(drivername="postgresql+psycopg", query=query), hide_parameters=True, **_POOL)

    @event.listens_for(engine, "connect")
    def _plan_each_statement(driver: Any, _: object) -> None:
        driver.prepare_threshold = None  # A plan that was made for a small table would be kept for a large one.

    return engine


@contextlib.contextmanager
def _begin_on_postgresql(connection: Connection, deadline_s: float, *, writes: bool) -> Iterator[None]:
    """The server keeps to the deadline. If it is frozen, a timer cuts the connection a little later."""
    driver: Any = connection.connection.driver_connection
    left_s = max(deadline_s - time.monotonic(), 0.0)
    limit_ms = int(left_s * 1000) + 1
    with socket.socket(fileno=os.dup(driver.fileno())) as link:
        timer = threading.Timer(left_s + _SERVER_GRACE_S, _cut, [link])
        timer.daemon = True
        timer.start()
        try:
            connection.exec_driver_sql(
                f"SET TRANSACTION ISOLATION LEVEL {'READ COMMITTED' if writes else 'REPEATABLE READ, READ ONLY'};"
                f"SET LOCAL statement_timeout = {limit_ms}; SET LOCAL jit = off;"
                # Or a service that froze would keep the lock.
                f"SET LOCAL idle_in_transaction_session_timeout = {limit_ms};"
                + (f"SELECT pg_advisory_xact_lock({_WRITE_LOCK})" if writes else "")
            )
            yield
        finally:
            try:
                connection.rollback()  # While the timer runs. After a commit it does nothing.
            finally:
                timer.cancel()


def _cut(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
