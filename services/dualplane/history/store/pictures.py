"""Stores and finds the pictures of events."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, insert, select

from dualplane.history.store.sizes import picture_bytes
from dualplane.history.store.sql import rows_with, storable
from dualplane.history.store.tables import pictures, tenants
from dualplane.history.store.tenants import add_to_tenant
from dualplane.schemas.wire.history import EventPicture


def add_pictures(connection: Connection, tenant_id: int, given: Sequence[EventPicture], now: float) -> None:
    """Of two with one id, the first stays."""
    known = stored_pictures(connection, [picture.id for picture in given])
    rows: list[dict[str, Any]] = []
    for picture in given:
        if (tenant_id, picture.id) not in known:
            known.add((tenant_id, picture.id))
            rows.append({"id": picture.id, "tenant_id": tenant_id, "stored_at": now, "image": picture.image})
    if rows:
        connection.execute(insert(pictures), rows)
        add_to_tenant(connection, tenant_id, picture_bytes=sum(picture_bytes(len(row["image"])) for row in rows))


def stored_pictures(connection: Connection, ids: Sequence[str]) -> set[tuple[int, str]]:
    """Those that are there, each with its tenant's id."""
    query = select(pictures.c.tenant_id, pictures.c.id)
    return {(row.tenant_id, row.id) for row in rows_with(connection, query, pictures.c.id, ids)}


def find_picture(connection: Connection, tenant: str, picture_id: str) -> bytes | None:
    tenant_id = select(tenants.c.id).where(tenants.c.name == storable(tenant)).scalar_subquery()
    query = select(pictures.c.image).where(pictures.c.id == storable(picture_id), pictures.c.tenant_id == tenant_id)
    image: bytes | None = connection.scalar(query)
    return image
