"""Keeps how far an HLS playlist or a file on a web server was played, so that a restart counts none of it again."""

import asyncio
import contextlib
import hmac

from dualplane.media.cameras.camera import Camera
from dualplane.policy.cluster.secret_fields import without_camera_secrets
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.records.bookmarks import BookmarkRecord, PlayedMark, Sampling
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.wire.frames import SendPosition

_STORE_S = 2.0
_RETRY_S = 1.0


class PlayedMarks:
    """One camera's, in its stream's bookmark. The camera is read whether or not the store answers."""

    def __init__(self, store: Store, keys: Keys, assignment: StreamAssignment, service: str, run: str) -> None:
        self._store = store
        self._source = assignment.spec.source or ""
        # Keyed, since the URL may hold a password.
        key = (keys.find("cameras") or "").encode()
        self._bookmark = BookmarkRecord(
            name=assignment.stream,
            source=without_camera_secrets(assignment.spec).source or "",
            fingerprint=hmac.new(key, f"dualplane played {self._source}".encode(), "sha256").hexdigest(),
            writer=service,
            saved_at=wall_s(),
            started_at=wall_s(),
            position=SendPosition(run=run),
            sampling=Sampling(fps=None, loop=False),
        )

    async def load(self) -> PlayedMark | None:
        if not self._source.startswith("http"):
            return None
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_STORE_S):
                await self._store.refresh()
        return self._stored

    async def keep_saving(self, camera: Camera) -> None:
        while True:
            await camera.has_played_on.wait()
            camera.has_played_on.clear()
            try:
                await self._store.refresh()
                if self._bookmark.name in self._store.records.of(StreamRecord):
                    await self._put(camera.played)
            except DualplaneError:
                camera.has_played_on.set()
                await asyncio.sleep(_RETRY_S)

    async def save_last(self, camera: Camera) -> None:
        """Once the camera has stopped. A bookmark that went with its stream stays gone, so that it can play again."""
        if camera.played is None:
            return
        with contextlib.suppress(DualplaneError, TimeoutError):
            async with asyncio.timeout(_STORE_S):
                await self._store.refresh()
                if self._stored:
                    await self._put(camera.played)

    @property
    def _stored(self) -> PlayedMark | None:
        stored = self._store.records.of(BookmarkRecord).get(self._bookmark.name)
        return stored.played if stored and stored.fingerprint == self._bookmark.fingerprint else None

    async def _put(self, played: PlayedMark | None) -> None:
        await self._store.put(self._bookmark.model_copy(update={"played": played, "saved_at": wall_s()}))
