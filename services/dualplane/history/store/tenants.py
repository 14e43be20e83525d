"""A tenant's row, which has its id and the bytes that it takes."""

from sqlalchemy import Connection, insert, select, update

from dualplane.history.store.tables import tenants

_ZEROS = ("picture_bytes", "event_bytes", "count_bytes", "trimmed_events", "pictures_since", "counts_since")


def ensure_tenant(connection: Connection, name: str) -> int:
    """Its id."""
    query = select(tenants.c.id).where(tenants.c.name == name)
    if (found := connection.scalar(query)) is None:
        connection.execute(insert(tenants), {"name": name, **dict.fromkeys(_ZEROS, 0)})
        found = connection.scalar(query)
    return int(found)


def add_to_tenant(connection: Connection, tenant_id: int, **amounts: int) -> None:
    sums = {column: tenants.c[column] + amount for column, amount in amounts.items()}
    connection.execute(update(tenants).where(tenants.c.id == tenant_id).values(sums))
