"""Puts each kind of query to the store. It blocks."""

from typing import TYPE_CHECKING

from dualplane.schemas.api.history import CountQuery, EventQuery, HistoryAnswer, HistoryQuery, OutcomeQuery
from dualplane.schemas.names import tenant_of
from dualplane.schemas.wire.queues import HistoryKind

if TYPE_CHECKING:
    from dualplane.history.store.history_store import HistoryStore


def kinds_for(query: HistoryQuery) -> tuple[HistoryKind, ...]:
    """The queues that its answer comes from."""
    if isinstance(query, EventQuery):
        return ("events",)
    return ("events", "reports") if isinstance(query, CountQuery) else ("reports",)


def answer_from(store: "HistoryStore", query: HistoryQuery, now: float, read_until: float | None) -> HistoryAnswer:
    """The time after `read_until` has not come yet, as far as counts and uptime go. Or it would pass for downtime."""
    if isinstance(query, EventQuery):
        return store.events(query)
    if isinstance(query, OutcomeQuery):
        return store.outcomes(query)
    if read_until is not None:
        now = min(now, read_until or store.reported_until(tenant_of(query.streams)))
    return store.counts(query, now) if isinstance(query, CountQuery) else store.uptime(query, now)
