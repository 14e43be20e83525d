"""Types, statements and conditions that mean the same on SQLite and PostgreSQL."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Connection,
    Integer,
    Row,
    Select,
    Table,
    Text,
    and_,
    any_,
    bindparam,
    case,
    column,
    func,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

from dualplane.schemas.names import INTERNAL_PREFIX, is_internal, name_of, tenant_of

NAME: Final = Text().with_variant(Text(collation="C"), "postgresql")
"""Text that is compared byte by byte, whatever the database's locale."""
ROW_ID: Final = BigInteger().with_variant(Integer(), "sqlite")
"""For a primary key of 64 bits. SQLite numbers and orders rows by a key only if its type is named INTEGER."""

MAX_TEXT_CHARACTERS: Final = 500

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_MAX_PARAMETERS = 900

Item = TypeVar("Item")
Rows = Sequence[Mapping[str, Any]]


def storable(text: str) -> str:
    """PostgreSQL takes no NUL and no long key, and neither database takes half a surrogate pair."""
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text[:MAX_TEXT_CHARACTERS])


def chunks(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Each is short enough for an `IN`."""
    return (items[start : start + _MAX_PARAMETERS] for start in range(0, len(items), _MAX_PARAMETERS))


def rows_with(
    connection: Connection, query: Select[*tuple[Any, ...]], key: ColumnElement[Item], values: Sequence[Item]
) -> list[Row[*tuple[Any, ...]]]:
    """Those of the query whose key is one of the values, of which there may be any number."""
    if connection.dialect.name == "sqlite":
        return [row for some in chunks(values) for row in connection.execute(query.where(key.in_(some)))]
    array = bindparam(None, list(values), postgresql.ARRAY(key.type))
    return list(connection.execute(query.where(key == any_(array)))) if values else []


def insert_rows(connection: Connection, table: Table, rows: Rows) -> None:
    """In their order. All have the same keys, and only values that JSON has."""
    if rows:
        connection.execute(*_insert(connection, table, rows))


def upsert(
    connection: Connection, table: Table, rows: Rows, merge: Callable[[Any], Mapping[str, Any]] | None = None
) -> None:
    """Inserts the rows, whose primary keys must differ. One whose key is there already is skipped, or else merged.

    `merge` is given the columns of the new row, and returns what to set: `lambda new: {"n": table.c.n + new.n}`.
    """
    if not rows:
        return
    insert, values = _insert(connection, table, rows)
    if merge is None:
        connection.execute(insert.on_conflict_do_nothing(), values)
    else:
        key = list(table.primary_key)
        connection.execute(insert.on_conflict_do_update(index_elements=key, set_=merge(insert.excluded)), values)


def _insert(connection: Connection, table: Table, rows: Rows) -> tuple[postgresql.Insert | sqlite.Insert, Any]:
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table), rows
    # The driver takes longer over each row, and over each item of an array, than the server takes to store it.
    names = list(rows[0])
    records = func.json_to_recordset(bindparam("rows", type_=JSON))
    given = records.table_valued(*(column(name, table.c[name].type) for name in names)).render_derived(with_types=True)
    return postgresql.insert(table).from_select(names, select(given)), {"rows": rows}


def greater(first: ColumnElement[Item], second: ColumnElement[Item]) -> ColumnElement[Item]:
    return case((second > first, second), else_=first)


def stream_matches(stream: ColumnElement[str], pattern: str) -> ColumnElement[bool]:
    """As `names.matches`, for a column of `TENANT/NAME`. With a tenant in the pattern it can use an index."""
    pattern = storable(pattern)
    if "*" not in pattern:
        return stream == pattern
    tenant, name = tenant_of(pattern), name_of(pattern)
    conditions: list[ColumnElement[bool]] = [stream.like(f"{_like(tenant)}/{_like(name)}", escape="!")]
    if not is_internal(pattern):
        conditions.append(stream.not_like(f"%/{INTERNAL_PREFIX}%"))
    if tenant != "*":
        conditions.append(of_tenant(stream, tenant))
    return and_(*conditions)


def of_tenant(stream: ColumnElement[str], tenant: str) -> ColumnElement[bool]:
    """For a column of `TENANT/NAME` whose type is `NAME`. Jobs' streams match too."""
    return and_(stream >= f"{tenant}/", stream < f"{tenant}0")  # "0" follows "/".


def _like(text: str) -> str:
    return re.sub(r"\*+", "%", re.sub("[!%_]", r"!\g<0>", text))
