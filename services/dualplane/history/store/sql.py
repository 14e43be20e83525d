"""Types, statements and conditions that mean the same on SQLite and PostgreSQL."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

from sqlalchemy import BigInteger, ColumnElement, Connection, Integer, Table, Text, and_, case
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


def storable(text: str) -> str:
    """PostgreSQL takes no NUL and no long key, and neither database takes half a surrogate pair."""
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text[:MAX_TEXT_CHARACTERS])


def chunks(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    """Each is short enough for an `IN`."""
    return (items[start : start + _MAX_PARAMETERS] for start in range(0, len(items), _MAX_PARAMETERS))


def upsert(
    connection: Connection,
    table: Table,
    rows: Sequence[Mapping[str, Any]],
    merge: Callable[[Any], Mapping[str, Any]] | None = None,
) -> None:
    """Inserts the rows. One whose primary key is there already is skipped, or else merged.

    `merge` is given the columns of the new row, and returns what to set: `lambda new: {"n": table.c.n + new.n}`.
    """
    if not rows:
        return
    insert = postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)
    if merge is None:
        connection.execute(insert.on_conflict_do_nothing(), rows)
    else:
        key = list(table.primary_key)
        connection.execute(insert.on_conflict_do_update(index_elements=key, set_=merge(insert.excluded)), rows)


def greater(first: ColumnElement[Item], second: ColumnElement[Item]) -> ColumnElement[Item]:
    return case((second > first, second), else_=first)


def stream_matches(column: ColumnElement[str], pattern: str) -> ColumnElement[bool]:
    """As `names.matches`, for a column of `TENANT/NAME`. With a tenant in the pattern it can use an index."""
    pattern = storable(pattern)
    if "*" not in pattern:
        return column == pattern
    tenant, name = tenant_of(pattern), name_of(pattern)
    conditions: list[ColumnElement[bool]] = [column.like(f"{_like(tenant)}/{_like(name)}", escape="!")]
    if not is_internal(pattern):
        conditions.append(column.not_like(f"%/{INTERNAL_PREFIX}%"))
    if tenant != "*":
        conditions.append(of_tenant(column, tenant))
    return and_(*conditions)


def of_tenant(column: ColumnElement[str], tenant: str) -> ColumnElement[bool]:
    """For a column of `TENANT/NAME` whose type is `NAME`. Jobs' streams match too."""
    return and_(column >= f"{tenant}/", column < f"{tenant}0")  # "0" follows "/".


def _like(text: str) -> str:
    return re.sub(r"\*+", "%", re.sub("[!%_]", r"!\g<0>", text))
