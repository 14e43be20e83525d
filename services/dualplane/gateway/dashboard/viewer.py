"""One open dashboard: the streams on its screen, and the pictures that it has yet to be sent."""

import asyncio
from collections.abc import Callable

from dualplane.gateway.auth.access import Caller
from dualplane.schemas.errors import Refused
from dualplane.schemas.names import tenant_of
from dualplane.schemas.wire.previews import Preview, PreviewSize

MAX_WATCHED = 32
MAX_LARGE = 4


class Viewer:
    def __init__(self, caller: Caller, on_change: Callable[[], None]) -> None:
        self.caller = caller
        self.watched: dict[str, PreviewSize] = {}
        self._on_change = on_change
        self._unsent: dict[str, Preview] = {}
        """Only the newest of each stream, so a slow browser sees fewer and holds back nobody."""
        self._news = asyncio.Event()

    def watch(self, stream: str, size: PreviewSize | None) -> None:
        """None stops watching it."""
        self.caller.require("subscribe", tenant_of(stream))
        watched = {name: each for name, each in (self.watched | {stream: size}).items() if each}
        if len(watched) > MAX_WATCHED or [*watched.values()].count("large") > MAX_LARGE:
            raise Refused(f"a page may watch {MAX_WATCHED} streams, {MAX_LARGE} of them large; watch fewer")
        self.watched = watched
        if size is None:
            self._unsent.pop(stream, None)
        self._on_change()

    def offer(self, preview: Preview) -> None:
        if preview.stream in self.watched:
            self._unsent[preview.stream] = preview
            self._news.set()

    async def next_preview(self) -> Preview:
        while not self._unsent:
            self._news.clear()
            await self._news.wait()
        return self._unsent.pop(next(iter(self._unsent)))
