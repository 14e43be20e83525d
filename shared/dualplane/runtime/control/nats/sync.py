"""Syncs the store of a NATS on this machine. Before 2.10 it acknowledges a write that has only reached its file."""

import asyncio
import contextlib
import os
from pathlib import Path

from dualplane.runtime.files.writing import sync_path
from dualplane.schemas.errors import Unavailable


def can_sync_itself(version: tuple[int, int]) -> bool:
    """Whether it has `sync_interval`."""
    return version >= (2, 10)


class StoreSyncer:
    """Syncs the files and folders that have changed since it last did."""

    def __init__(self, folder: Path, stream: str) -> None:
        self._folder = folder
        self._stream = stream
        self._synced: dict[str, tuple[int, ...]] = {}
        self._lock = asyncio.Lock()

    async def sync(self) -> None:
        """Writers that waited for the lock together find that the first has done the work."""
        async with self._lock:
            try:
                self._synced = await asyncio.to_thread(self._sync_changed)
            except OSError as error:
                raise Unavailable(
                    f"cannot sync NATS's store in {self._folder} ({error.strerror}); check its disk"
                ) from None

    def _sync_changed(self) -> dict[str, tuple[int, ...]]:
        synced: dict[str, tuple[int, ...]] = {}
        streams = list(self._folder.glob(f"jetstream/*/streams/{self._stream}"))
        if not streams:
            raise Unavailable(f"{self._folder} does not hold NATS's store; check DUALPLANE_NATS_STORE_DIR")
        for stream in streams:
            for folder in (stream / "msgs", stream, *stream.parents[:4]):
                with os.scandir(folder) as listing:
                    entries = list(listing)
                for entry in entries if folder.is_relative_to(stream) else ():
                    with contextlib.suppress(FileNotFoundError):  # NATS has removed it meanwhile.
                        if entry.is_file():
                            found = entry.stat()
                            self._sync(entry.path, (found.st_ino, found.st_size, found.st_mtime_ns), synced)
                # By its names too, since two changes can fall within one tick of the file system's clock.
                names = hash(frozenset((entry.name, entry.inode()) for entry in entries))
                self._sync(str(folder), (names, folder.stat().st_mtime_ns), synced)
        return synced

    def _sync(self, path: str, version: tuple[int, ...], synced: dict[str, tuple[int, ...]]) -> None:
        if self._synced.get(path) != version:
            sync_path(Path(path))
        synced[path] = version
