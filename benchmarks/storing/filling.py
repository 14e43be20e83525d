"""Fills a database quickly, with the rows that storing each day's events would leave.

The first day and the last are stored as usual. Those between are copies of the first, made by the database.
"""

from typing import Any

from sqlalchemy import ColumnElement, Connection, MetaData, Table, func, insert, select, update

from benchmarks.storing.site import CAMERAS, DAY_DIGITS, FIRST_DAY, SPEC, TENANT, TIMEZONE, reports_between, results_of
from dualplane.history.store.history_store import HistoryStore
from dualplane.history.store.tables import QUARTER_S, counts, events, series, tenants
from dualplane.schemas.units import DAY_S

_PATIENCE_S = 3600.0


def fill(store: HistoryStore, days: range, events_a_day: int) -> None:
    since, until = (FIRST_DAY + day * DAY_S for day in (days.start, days.stop))
    store.migrate()
    store.note_streams(dict.fromkeys(CAMERAS, SPEC), (), TIMEZONE, since)
    store_day(store, days[0], events_a_day)
    _copy_first_day(store, days)
    store_day(store, days[-1], events_a_day)
    reports = sorted(reports_between(since, until), key=lambda each: each.until)
    for start in range(0, len(reports), len(CAMERAS)):
        store.add_reports(TENANT, reports[start : start + len(CAMERAS)])


def store_day(store: HistoryStore, day: int, events_a_day: int) -> None:
    results = results_of(day, events_a_day)
    for start in range(0, len(results), 5000):
        store.add_results(TENANT, results[start : start + 5000], FIRST_DAY + (day + 1) * DAY_S)


def _copy_first_day(store: HistoryStore, days: range) -> None:
    indexes = [*events.indexes, *counts.indexes]
    with store.database.writing(_PATIENCE_S) as connection:
        for index in indexes:
            index.drop(connection)
        for table, order in ((events, "number"), (counts, "quarter")):
            connection.exec_driver_sql(
                f"CREATE TABLE first_{table.name} AS SELECT * FROM {table.name} ORDER BY {order}"
            )
        first_events, first_counts = (
            Table(f"first_{table.name}", MetaData(), autoload_with=connection) for table in (events, counts)
        )
    for day in days[1:-1]:
        later_s, run = (day - days[0]) * DAY_S, f"{day:0{DAY_DIGITS}}"
        of = first_events.c
        changed_events = {
            "id": func.substr(of.id, 1, 32 - DAY_DIGITS).concat(run),
            "details": func.replace(of.details, f'"run":"{days[0]:0{DAY_DIGITS}}"', f'"run":"{run}"'),
            "captured_at": of.captured_at + later_s,
            "stored_at": of.stored_at + later_s,
        }
        of = first_counts.c
        changed_counts = {"quarter": of.quarter + int(later_s // QUARTER_S), "stored_at": of.stored_at + later_s}
        with store.database.writing(_PATIENCE_S) as connection:
            _copy(connection, first_events, events, changed_events)
            _copy(connection, first_counts, counts, changed_counts)
    with store.database.writing(_PATIENCE_S) as connection:
        first_events.drop(connection)
        first_counts.drop(connection)
        for column in (series.c.total, tenants.c.event_bytes, tenants.c.count_bytes):
            connection.execute(update(column.table).values({column: column * (len(days) - 1)}))
    for index in indexes:
        with store.database.writing(_PATIENCE_S) as connection:
            if not store.database.file:
                connection.exec_driver_sql("SET LOCAL maintenance_work_mem = '1GB'")
            index.create(connection)


def _copy(connection: Connection, source: Table, target: Table, changed: dict[str, ColumnElement[Any]]) -> None:
    columns = {column.name: column for column in source.c if column.name != "number"} | changed
    connection.execute(insert(target).from_select(list(columns), select(*columns.values())))
