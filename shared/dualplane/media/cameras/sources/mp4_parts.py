"""Cuts an endless MP4 into short ones, since FFmpeg keeps an index of every frame until a file ends."""

import re
from collections.abc import Callable, Iterator

MOST_BOX_BYTES = 2**20
_MOST_FRAGMENTS = 1000
_PIECE_BYTES = 2**16
_BASE_OFFSET = re.compile(rb"(tfhd\0..(.)....)(?=(.{8}))", re.DOTALL)


class Mp4Parts:
    """Each part starts with the header, and has the fragments that follow the last part's."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.has_more = True
        self._read = read
        self._pieces = self._split()
        self._held: tuple[bytes, bytes] | None = None
        self._header = b""
        self._position = 0

    def next_part(self) -> Iterator[bytes]:
        self.has_more = False
        left_out, fragments = self._position - len(self._header), 0
        yield self._header
        while piece := self._held or next(self._pieces, None):
            (kind, data), self._held = piece, None
            is_header = kind in (b"ftyp", b"moov")
            if (is_header and fragments) or (kind == b"moof" and fragments == _MOST_FRAGMENTS):
                self._held, self.has_more = piece, True
                if is_header:  # Another file begins.
                    self._header, self._position = b"", 0
                return
            self._header = data if kind == b"moov" else self._header
            self._position += len(data)
            fragments += kind == b"moof"
            yield _moved_back(data, left_out) if kind == b"moof" else data

    def _split(self) -> Iterator[tuple[bytes, bytes]]:
        """A box that describes frames comes whole, with its type, because FFmpeg steps back within it."""
        while len(start := self._exactly(8)) == 8:
            size, kind = int.from_bytes(start[:4]), start[4:]
            if size == 1:
                start += self._exactly(8)
                size = int.from_bytes(start[8:])
            if kind != b"mdat" and len(start) <= size <= MOST_BOX_BYTES:
                yield kind, start + self._exactly(size - len(start))
                continue
            yield b"", start
            left = (size or 2**64) - len(start)
            while left > 0 and (data := self._read(min(left, _PIECE_BYTES))):
                left -= len(data)
                yield b"", data

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self._read(size - len(data))):
            data += more
        return data


def _moved_back(fragment: bytes, distance: int) -> bytes:
    """A fragment may say where its frames are counting from the start of the file."""
    moved = bytearray(fragment)
    for track in _BASE_OFFSET.finditer(fragment):
        if track[2][0] & 1:
            moved[track.end() : track.end() + 8] = max(int.from_bytes(track[3]) - distance, 0).to_bytes(8)
    return bytes(moved)
