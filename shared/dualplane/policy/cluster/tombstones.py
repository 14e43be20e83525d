"""When tombstones are removed. Streams, subscriptions and jobs come and go for ever, and each leaves some."""

from dualplane.policy.cluster.records import Records
from dualplane.schemas.records import cluster
from dualplane.schemas.records.base import Record
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import SweepRecord
from dualplane.schemas.records.jobs import LIVE_JOB_RECORDS, PastJob

SWEPT: tuple[type[Record], ...] = (
    cluster.StreamRecord,
    cluster.Assignment,
    BookmarkRecord,
    cluster.SubscriptionRecord,
    cluster.CursorRecord,
    cluster.RetiredQueue,
    cluster.ServiceRecord,
    *LIVE_JOB_RECORDS,
    PastJob,
)
KEPT_S = 86_400.0
"""At the least. A tombstone is what stops the stream or job on a service that was cut off meanwhile."""

_NEVER = SweepRecord(name="marks", swept=0, due=0, at=0.0)


def last_sweep(records: Records) -> SweepRecord:
    return records.of(SweepRecord).get(_NEVER.name, _NEVER)


def tombstones_until(records: Records, revision: int) -> list[tuple[type[Record], str]]:
    return [key for key, written in records.deleted(*SWEPT).items() if written <= revision]


def next_sweep(records: Records, now: float) -> SweepRecord | None:
    """To be stored once the tombstones that it calls swept are gone. None while there is nothing to do."""
    last = last_sweep(records)
    if now - last.at < KEPT_S:
        return None
    due = max([last.due, *records.deleted(*SWEPT).values()])
    return None if due == last.swept else SweepRecord(name=last.name, swept=last.due, due=due, at=now)
