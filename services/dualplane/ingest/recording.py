"""Where a recording's pictures come from."""

import asyncio
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, TypeVar

from dualplane.media.files.footage import SourceFrame, fingerprint, source_frames

T = TypeVar("T")


class Recording(Protocol):
    """`fingerprint` and `frames` may block, and are used only through `call`."""

    cpu_s: float
    """What the calls have cost."""

    def fingerprint(self) -> str:
        """Differs for another recording at the same path."""

    def frames(self) -> Generator[SourceFrame, None, None]:
        """All of them, from the start."""

    async def call(self, work: Callable[[], T]) -> T: ...

    def close(self, last_work: Callable[[], None]) -> None:
        """`last_work` follows any call that is still under way."""


class FileRecording:
    def __init__(self, source: str) -> None:
        self.cpu_s = 0.0
        self._path = Path(source)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="footage")

    def fingerprint(self) -> str:
        return fingerprint(self._path)

    def frames(self) -> Generator[SourceFrame, None, None]:
        return source_frames(self._path)

    async def call(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._metered, work)

    def close(self, last_work: Callable[[], None]) -> None:
        self._thread.submit(last_work)
        self._thread.shutdown(wait=False)

    def _metered(self, work: Callable[[], T]) -> T:
        before_s = time.thread_time()
        try:
            return work()
        finally:
            self.cpu_s += time.thread_time() - before_s
