"""Keeps one recording's bookmark in the store, for as long as nobody else has written it."""

import asyncio
import contextlib

from dualplane.policy.streams.bookmarks import is_due, may_send, while_playing
from dualplane.runtime.control.plane import Conflict
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import backoff, wall_s
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.records.bookmarks import BookmarkRecord

_SAVE_WAIT_S = 0.1
_HELD_PAUSE_S = 0.02


class Displaced(DualplaneError):
    """The bookmark was deleted, or another service has played on from it."""


class BookmarkWriter:
    def __init__(self, store: Store, claimed: BookmarkRecord) -> None:
        self._store = store
        self._saved = self._tried = claimed
        self._saving: asyncio.Task[None] | None = None

    async def keep_up(self, bookmark: BookmarkRecord) -> None:
        """Returns when the bookmark's next frame may be sent. A store that does not answer costs it a moment."""
        while True:
            if self._saving is None and is_due(self._tried, bookmark.position, wall_s()):
                self._tried = while_playing(bookmark, wall_s())
                self._saving = asyncio.create_task(self._write(self._tried))
                await asyncio.wait([self._saving], timeout=_SAVE_WAIT_S)
            if self._saving and self._saving.done():
                saving, self._saving = self._saving, None
                with contextlib.suppress(Unavailable):
                    saving.result()
            if may_send(self._saved, bookmark.position.next_seq, wall_s()):
                return
            await asyncio.sleep(_HELD_PAUSE_S)

    async def save(self, bookmark: BookmarkRecord) -> None:
        await self.close()
        self._tried = bookmark
        await self._write(bookmark)

    async def insist(self, bookmark: BookmarkRecord) -> None:
        """For a bookmark that nothing may follow until it is known to be stored."""
        for pause_s in backoff():
            with contextlib.suppress(Unavailable):
                await self.save(bookmark)
                return
            await asyncio.sleep(pause_s)

    async def close(self) -> None:
        if saving := self._saving:
            self._saving = None
            saving.cancel()
            await asyncio.gather(saving, return_exceptions=True)

    async def _write(self, bookmark: BookmarkRecord) -> None:
        try:
            await self._put(bookmark)
        except Conflict:  # It may be with a write of our own, whose reply was lost.
            await self._store.refresh()
            try:
                await self._put(bookmark)
            except Conflict as error:
                raise Unavailable(str(error)) from None
        self._saved = bookmark

    async def _put(self, bookmark: BookmarkRecord) -> None:
        records = self._store.records
        stored = records.of(BookmarkRecord).get(bookmark.name)
        if records.was_deleted(BookmarkRecord, bookmark.name) or (stored and stored.writer != bookmark.writer):
            raise Displaced(f"the bookmark of {bookmark.name} was changed by someone else")
        await self._store.put(bookmark)
