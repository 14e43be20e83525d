"""A small disk of a test's own, which can be filled as another program would fill it."""

import contextlib
import errno
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

_CHUNKS = (2**20, 4096)
_TOP_UP_S = 0.005


class CannotMount(Exception):
    """This user or this machine may not mount a tmpfs."""


class SmallDisk:
    """`fill` and `free` the tmpfs at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._filler = path / "filler"
        self._freed = threading.Event()
        self._filling: threading.Thread | None = None

    def fill(self, *, leave_bytes: int = 0) -> None:
        """Returns when it is full. Until `free`, it also takes whatever room others give back."""
        self.free()
        self._freed.clear()
        self._take_room(leave_bytes)
        self._filling = threading.Thread(target=self._keep_full, args=(leave_bytes,), daemon=True)
        self._filling.start()

    def free(self) -> None:
        self._freed.set()
        if self._filling:
            self._filling.join()
        self._filler.unlink(missing_ok=True)

    @contextlib.contextmanager
    def full(self, *, leave_bytes: int = 0) -> Iterator[None]:
        self.fill(leave_bytes=leave_bytes)
        try:
            yield
        finally:
            self.free()

    def _keep_full(self, leave_bytes: int) -> None:
        while not self._freed.wait(_TOP_UP_S):
            self._take_room(leave_bytes)

    def _take_room(self, leave_bytes: int) -> None:
        with self._filler.open("ab", buffering=0) as filler:
            try:
                for size in _CHUNKS:
                    while (disk := os.statvfs(self.path)).f_bavail * disk.f_frsize - leave_bytes >= size:
                        filler.write(bytes(size))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise


@contextlib.contextmanager
def small_disk(path: Path, size_bytes: int = 200 * 2**20) -> Iterator[SmallDisk]:
    """Mounts a tmpfs at `path`, so that nothing else on the machine can run out of room."""
    path.mkdir(parents=True, exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", str(path)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CannotMount(f"cannot mount a tmpfs ({str(getattr(error, 'stderr', error)).strip()})") from None
    disk = SmallDisk(path)
    try:
        yield disk
    finally:
        disk.free()
        subprocess.run(["umount", "--lazy", str(path)], check=True, timeout=30)
