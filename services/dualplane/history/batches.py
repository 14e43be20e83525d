"""Reads a batch of one queue's messages, and stores what belongs in the tenant's history. It blocks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from dualplane.schemas.codec import Malformed, decode
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import is_internal, job_of, tenant_of
from dualplane.schemas.wire.history import EventPicture, OutcomeReport
from dualplane.schemas.wire.queues import HistoryKind
from dualplane.schemas.wire.results import Result, ResultBatch, with_event_ids

if TYPE_CHECKING:
    from dualplane.history.store.history_store import HistoryStore


class StoredBatch(NamedTuple):
    """What became of a batch."""

    skipped: int
    """Messages that could not be read, or that the database will never take."""
    latest: float
    """The Unix time of the newest thing in it, or 0."""
    cause: str = ""
    """Why one was skipped. It quotes nothing of the message."""


def store_batch(
    store: "HistoryStore", tenant: str, kind: HistoryKind, bodies: Sequence[bytes], now: float
) -> StoredBatch:
    """In one transaction, unless a message is at fault. Raises `Unavailable` if the database is."""
    try:
        return StoredBatch(0, _store(store, tenant, kind, bodies, now))
    except Unavailable:
        raise
    except Exception as error:  # noqa: BLE001  # No message may hold back the rest for ever.
        if len(bodies) == 1:
            return StoredBatch(1, 0.0, str(error) if isinstance(error, Malformed) else type(error).__name__)
    middle = len(bodies) // 2
    first, last = (store_batch(store, tenant, kind, half, now) for half in (bodies[:middle], bodies[middle:]))
    return StoredBatch(first.skipped + last.skipped, max(first.latest, last.latest), first.cause or last.cause)


def _store(store: "HistoryStore", tenant: str, kind: HistoryKind, bodies: Sequence[bytes], now: float) -> float:
    if kind == "events":
        if results := [result for body in bodies for result in _eventful_results(tenant, body)]:
            store.add_results(tenant, results, now)
        return max((result.captured_at or 0.0 for result in results), default=0.0)
    if kind == "reports":
        reports = [_own_part(tenant, decode(body, OutcomeReport)) for body in bodies]
        store.add_reports(tenant, reports)
        return max(report.until for report in reports)
    pictures = [decode(body, EventPicture) for body in bodies]
    store.add_pictures(tenant, [each for each in pictures if _is_own(tenant, each.stream)], now)
    return 0.0


def _eventful_results(tenant: str, body: bytes) -> list[Result]:
    results = (each for each in decode(body, ResultBatch).outcomes if isinstance(each, Result))
    return [with_event_ids(each) for each in results if (each.events or each.muted) and _is_own(tenant, each.stream)]


def _own_part(tenant: str, report: OutcomeReport) -> OutcomeReport:
    """With the tenant's jobs, whose frames count among its outcomes."""
    own = {
        name: outcomes
        for name, outcomes in report.streams.items()
        if _is_own(tenant, name) or (job_of(name) and tenant_of(name) == tenant)
    }
    return report.model_copy(update={"streams": own})


def _is_own(tenant: str, stream: str) -> bool:
    return tenant_of(stream) == tenant and not is_internal(stream)
