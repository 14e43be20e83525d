"""The frames of a camera's run that wait on disk: a folder for the run, and a file for each frame.

Whoever uses a folder holds a lock on it, which ends with the process. So services may share a disk.
"""

import contextlib
import fcntl
import logging
import os
import shutil
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from dualplane.media.cameras.buffer import BufferedFrame
from dualplane.runtime.files.writing import make_folder, sync_path
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.bookmarks import SpoolState
from dualplane.schemas.wire.frames import Frame, Origin

log = logging.getLogger(__name__)

_STATE = "state"
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 4
_MOST_RESERVE_BYTES = 3072 * MIB
"""RabbitMQ may be on the same disk, and would take no frames if that were full."""


class Spool:
    """One run's frames on disk. Its methods block, and are for one thread; its attributes may be read from any."""

    def __init__(self, folder: Path, state: SpoolState) -> None:
        self.state = state
        self.size_bytes = 0
        self.error: str | None = None
        """Why it did not take every frame that it was last given."""
        self.newest = -1
        """The highest `seq` that it has taken."""
        self._path = folder / state.run
        self._lock: int | None = None
        self._is_adopted = False
        self._files: deque[tuple[int, int]] = deque()
        """Each frame's `seq` and size."""

    @property
    def frames(self) -> int:
        return len(self._files)

    @property
    def has_unsent(self) -> bool:
        return self.state.sent < self.state.sampled

    def adopt(self) -> None:
        """Takes over what another process left. Raises `OSError` if that one still has it."""
        self._take_lock()
        self._is_adopted = True
        try:
            self.state = _read_state(self._path)
            for seq in sorted(int(path.name) for path in self._path.iterdir() if path.name.isdecimal()):
                self._index(seq, self._file(seq).stat().st_size)
        except BaseException:
            self._unlock()
            raise

    def save(self, sampled: int, sampled_at: float, frames: Sequence[BufferedFrame], room_bytes: int) -> None:
        """Takes frames in order, for as long as there is room. They are on the disk when it returns."""
        written: list[Path] = []
        try:
            if self._lock is None:
                make_folder(self._path.parent, 0o700)
                self._path.mkdir(0o700, exist_ok=True)
                self._take_lock()
                written.append(self._path.parent)
            self._write_state(sampled=sampled, sampled_at=sampled_at)
            self.error = self._add([each for each in frames if each.seq > self.newest], room_bytes, written)
            for path in (*written, self._path / _STATE, self._path) if written else ():
                sync_path(path)
        except OSError as error:
            self.error = f"cannot write to {self._path.parent} ({error.strerror}); check the disk and DUALPLANE_DIR"

    def release(self, sent: int) -> None:
        """The broker has the frames before `sent`. If the disk fails here, some are only sent again."""
        with contextlib.suppress(OSError):
            self._write_state(sent=sent)
        while self._files and self._files[0][0] < sent:
            seq, size_bytes = self._files.popleft()
            self.size_bytes -= size_bytes
            with contextlib.suppress(OSError):
                self._file(seq).unlink()

    def first(self, sent: int) -> BufferedFrame | None:
        """The next frame to send. One that a power cut has damaged is passed over, and so counts as skipped."""
        for seq in (seq for seq, _ in self._files if seq >= sent):
            with contextlib.suppress(OSError, Malformed):
                data = self._file(seq).read_bytes()
                if data[:_CHECKSUM_BYTES] == _checksum(body := data[_CHECKSUM_BYTES:]):
                    frame = decode(body, Frame)
                    origin = (frame.origin or Origin()).model_copy(update={"left_over": self._is_adopted})
                    return BufferedFrame(seq, frame.image, frame.captured_at, origin)
            log.warning("frame %d in the spool of %s is damaged", seq, self.state.stream)
        return None

    def close(self, *, discard: bool = False) -> None:
        """What is still unsent is left for whoever adopts it."""
        if self._lock is not None and (discard or not self.has_unsent):
            shutil.rmtree(self._path, ignore_errors=True)
        self._unlock()

    def _add(self, frames: Sequence[BufferedFrame], room_bytes: int, written: list[Path]) -> str | None:
        disk = shutil.disk_usage(self._path)
        most_bytes = self.size_bytes + room_bytes
        disk_most_bytes = self.size_bytes + disk.free - min(disk.total // 5, _MOST_RESERVE_BYTES)
        for each in frames:
            stamps = {"sent_at": each.captured_at, "captured_at": each.captured_at}
            body = encode(Frame(run=self.state.run, seq=each.seq, image=each.image, origin=each.origin, **stamps))
            data = _checksum(body) + body
            if (size_bytes := self.size_bytes + _on_disk(len(data))) > most_bytes:
                return "its spool is full; raise DUALPLANE_SPOOL_SIZE"
            if size_bytes > disk_most_bytes:
                return f"the disk of {self._path.parent} is nearly full; make room on it"
            self._file(each.seq).write_bytes(data)
            written.append(self._file(each.seq))
            self._index(each.seq, len(data))
        return None

    def _index(self, seq: int, size_bytes: int) -> None:
        self._files.append((seq, _on_disk(size_bytes)))
        self.size_bytes += _on_disk(size_bytes)
        self.newest = seq

    def _file(self, seq: int) -> Path:
        return self._path / str(seq)

    def _write_state(self, **changes: float) -> None:
        """In place and in one block, which a full disk cannot refuse and a kill cannot tear."""
        self.state = self.state.model_copy(update=changes)
        if self._lock is not None:
            with os.fdopen(os.open(self._path / _STATE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(encode(self.state))  # Its numbers only grow, so nothing of the old one is left.

    def _take_lock(self) -> None:
        self._lock = os.open(self._path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._unlock()
            raise

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None


def adopt_spools(folder: Path) -> Iterator[Spool]:
    """Those that nobody holds. One that this release cannot read is left alone."""
    for path in folder.glob(f"*/{_STATE}"):
        with contextlib.suppress(OSError, Malformed):
            spool = Spool(folder, _read_state(path.parent))
            spool.adopt()
            yield spool


def _read_state(path: Path) -> SpoolState:
    return decode((path / _STATE).read_bytes(), SpoolState)


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def _on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _BLOCK_BYTES) * _BLOCK_BYTES
