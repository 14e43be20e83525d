"""Finds the JPEGs in a stream by their own structure. Pure.

A multipart parser would not do: cameras send wrong boundaries and lengths, or none.
"""

import re

_START = b"\xff\xd8\xff"
_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN = 0xD8, 0xD9, 0xDA
# Within a scan, 0xFF is followed by a zero, a restart marker or more padding.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
MAX_IMAGE_BYTES = 64 * 2**20


class JpegSplitter:
    """Cuts a byte stream into JPEGs. It skips segments by their length, or a thumbnail would end its picture."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._at = 0
        """How far the picture at the buffer's start has been walked. 0 between pictures."""
        self._in_scan = False

    def feed(self, data: bytes) -> list[bytes]:
        """A picture that is cut off is returned as it is, so that it gets an outcome."""
        self._buffer += data
        pictures = []
        while self._find_start() and (end := self._find_end()):
            pictures.append(bytes(self._buffer[:end]))
            del self._buffer[:end]
            self._at, self._in_scan = 0, False
        return pictures

    def rest(self) -> list[bytes]:
        """The picture that the stream ended in."""
        return [bytes(self._buffer)] if self._at else []

    def _find_start(self) -> bool:
        if not self._at:
            start = self._buffer.find(_START)
            del self._buffer[: start if start >= 0 else -len(_START)]
            self._at = 2 if start >= 0 else 0
        return bool(self._at)

    def _find_end(self) -> int | None:
        buffer = self._buffer
        while marker := _MARKER.search(buffer, self._at):
            at, code = marker.start(), buffer[marker.start() + 1]
            # Stray bytes among the headers: a length may have reached over a cut, and into the next picture.
            if at > self._at and not self._in_scan and (start := self._start_after_boundary(at)):
                return start
            if code in (_START_OF_IMAGE, _END_OF_IMAGE):
                return at if code == _START_OF_IMAGE else at + 2
            if at + 4 > len(buffer):
                return None
            self._in_scan = self._in_scan or code == _START_OF_SCAN
            self._at = at + 2 + int.from_bytes(buffer[at + 2 : at + 4])
        if self._in_scan:
            self._at = max(self._at, len(buffer) - 1)
        return 2 if len(buffer) > MAX_IMAGE_BYTES else None

    def _start_after_boundary(self, before: int) -> int:
        return self._buffer.find(b"\n" + _START, 0, before + len(_START)) + 1
