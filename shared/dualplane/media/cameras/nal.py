"""Reads from the headers of an H.264 or H.265 packet what depends on it. Pure."""

import re
from collections.abc import Iterator
from enum import Enum, auto

_UNIT = re.compile(rb"\x00\x00\x01(..)", re.DOTALL)
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
_H264_IDR, _H264_PARAMETERS = 5, (7, 8)
_HEVC_LAST_PLAIN, _HEVC_FIRST_IRAP, _HEVC_CRA, _HEVC_PARAMETERS = 14, 16, 21, (32, 33, 34)


class PacketRole(Enum):
    """What a packet means to the others."""

    START = auto()
    """Neither it nor any later one needs an earlier one. Not every keyframe is such."""
    REFERENCE = auto()
    DISPOSABLE = auto()
    """No other needs it."""


class PacketClassifier:
    """Classifies one stream's packets. When in doubt, a packet is a `REFERENCE`, which is never left out."""

    def __init__(self, codec: str, extradata: bytes | None = None) -> None:
        self._codec = codec
        # FLV and MP4 put its length before each unit, and not a start code. Their header says in how many bytes.
        header, at = extradata or b"", _LENGTH_SIZE_AT.get(codec, 0)
        self._length_bytes = (header[at] & 3) + 1 if len(header) > at and any(header[:2]) else 0
        self._top_layer = 0

    def role(self, packet: bytes | memoryview, *, is_reordered: bool) -> PacketRole:
        if self._codec not in ("h264", "hevc"):
            return PacketRole.REFERENCE
        unused = PacketRole.DISPOSABLE
        for first, second in self._unit_headers(packet):
            if self._codec == "h264":
                if 1 <= (kind := first & 0x1F) <= _H264_IDR:
                    return PacketRole.START if kind == _H264_IDR else PacketRole.REFERENCE if first & 0x60 else unused
                unused = PacketRole.REFERENCE if kind in _H264_PARAMETERS else unused
            elif (kind := first >> 1 & 0x3F) >= _HEVC_PARAMETERS[0]:
                unused = PacketRole.REFERENCE if kind in _HEVC_PARAMETERS else unused
            elif _HEVC_FIRST_IRAP <= kind <= _HEVC_CRA:
                # Frames that follow a CRA picture and are shown before it refer to earlier ones.
                return PacketRole.REFERENCE if kind == _HEVC_CRA and is_reordered else PacketRole.START
            else:
                # The even kinds are of no use to their own temporal layer, but may be to a higher one.
                self._top_layer = max(self._top_layer, layer := second & 0x07)
                is_unused = kind <= _HEVC_LAST_PLAIN and kind % 2 == 0 and layer == self._top_layer
                return unused if is_unused else PacketRole.REFERENCE
        return PacketRole.REFERENCE

    def _unit_headers(self, packet: bytes | memoryview) -> Iterator[bytes]:
        """The first two bytes of each."""
        if width := self._length_bytes:
            at = 0
            while 2 <= (length := int.from_bytes(packet[at : at + width])) <= len(packet) - at - width:
                yield bytes(packet[at + width : at + width + 2])
                at += width + length
        elif bytes(packet[:4]).startswith((b"\0\0\1", b"\0\0\0\1")):
            yield from (unit[1] for unit in _UNIT.finditer(packet))
