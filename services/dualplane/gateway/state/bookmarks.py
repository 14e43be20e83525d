"""A recording's bookmark goes with its stream or its source, so that either plays from the start when it is back."""

from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import StreamRecord

_ATTEMPTS = 10


async def drop_stale_bookmark(store: Store, stream: str) -> None:
    """An ingest service may be writing it meanwhile."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        bookmark, record = store.records.of(BookmarkRecord).get(stream), store.records.of(StreamRecord).get(stream)
        if bookmark is None or (record and record.spec.source == bookmark.source):
            return
        try:
            await store.delete(BookmarkRecord, stream)
            return
        except Conflict:
            if not attempts_left:
                raise
            await store.refresh()
