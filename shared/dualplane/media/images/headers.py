"""What an image's header tells before any pixel is decoded: whether it is within the limits, and whether it is quick.

A file's size says little about its cost: 98 bytes of WebP can take two seconds. Pillow cannot be asked, since it
can take as long just to open a file. Pure.
"""

import re
import struct

from dualplane.media.errors import BadFrame
from dualplane.schemas.limits import KIB, MAX_FRAME_PIXELS, MAX_FRAME_SIDE, MIB

JPEG_START = b"\xff\xd8\xff"
FULL_HD_PIXELS = 1920 * 1088
MAX_PADDED_PIXELS = MAX_FRAME_PIXELS + 2 * 64 * MAX_FRAME_SIDE
"""The limit for FFmpeg, which rounds each side up to a multiple of as much as 64 before it compares."""
TOO_MANY_PIXELS = f"a frame may have {MAX_FRAME_PIXELS // 1_000_000} megapixels at most; shrink it"

_MOST_SCANS = 100  # Each is a pass over the whole picture. Encoders write about ten.
_MOST_SEGMENTS = 2_000
_MOST_CHUNKS = 2 * MAX_FRAME_SIDE  # Some encoders write one for each row.
_MOST_COMPRESSED_CHUNKS = 32  # Each may hold a megabyte in a kilobyte.

_QUICK_JPEG_PIXELS, _QUICK_JPEG_BYTES, _QUICK_JPEG_ASPECT = 13_000_000, 4 * MIB, 4
_QUICK_OTHER_PIXELS, _QUICK_OTHER_BYTES = 1_000_000, 256 * KIB
_QUICK_METADATA_BYTES = 16 * KIB
_QUICK_PARTS = 64
_QUICK_SCANS = 12

_PNG_START = b"\x89PNG\r\n\x1a\n"
_OTHER_START = re.compile(rb"RIFF|BM|II|MM|GIF8|P[0-7fy]|....ftyp", re.DOTALL)
_BASELINE, _PROGRESSIVE, _START_OF_SCAN, _END_OF_IMAGE = (0xC0, 0xC1), 0xC2, 0xDA, 0xD9
_HUFFMAN_TABLES = 0xC4
_TABLES = (_HUFFMAN_TABLES, 0xDB, 0xDD)
_BARE_JFIF = b"\xff\xe0\x00\x10JFIF\x00"
_PARSED_SEGMENTS = frozenset((0xC4, 0xDB, 0xDD, 0xE0, 0xE1, 0xE2, 0xED))
_SKIPPED_SEGMENTS = frozenset((*range(0xE3, 0xED), 0xEE, 0xEF, 0xFE))
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_COMPRESSED_CHUNKS = (b"iCCP", b"zTXt", b"iTXt")
_PLAIN_CHUNKS = (b"PLTE", b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"sBIT", b"bKGD", b"pHYs", b"tIME", b"tEXt")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise BadFrame(f"the image is {width}x{height}, and {TOO_MANY_PIXELS}")
    if max(width, height) > MAX_FRAME_SIDE:
        raise BadFrame(f"the image is {width}x{height}, and a side may have {MAX_FRAME_SIDE} pixels at most; shrink it")


def is_slow(data: bytes) -> bool:
    """False only if the header proves that the image is decoded, or refused, within some tens of milliseconds.

    It reads a bounded part of the image, so an event loop may call it.
    """
    try:
        return not _is_quick(data)
    except BadFrame:
        return False


def is_plain_jpeg(data: bytes, side_px: int) -> bool:
    """Whether it is one whole baseline JPEG of at most that size, with no metadata, that every browser shows alike."""
    at, markers = 2, set[int]()
    try:
        for _ in range(_QUICK_PARTS if data.startswith(JPEG_START) else 0):
            lead, marker, length = struct.unpack_from(">BBH", data, at)
            markers.add(marker)
            if lead != 0xFF:
                return False
            if marker == _START_OF_SCAN:
                after = _MARKER.search(data, at + 2)
                is_whole = after is not None and after[0][1] == _END_OF_IMAGE and after.end() == len(data)
                return is_whole and markers >= {_BASELINE[0], _HUFFMAN_TABLES}
            if marker == _BASELINE[0]:
                height, width, channels = struct.unpack_from(">HHB", data, at + 5)
                if not (0 < height <= side_px and 0 < width <= side_px and channels in (1, 3)):
                    return False
            elif marker not in _TABLES and not data.startswith(_BARE_JFIF, at):
                return False
            at += 2 + length
    except struct.error:
        pass
    return False


def check_limits(data: bytes) -> None:
    """Raises `BadFrame`. The sizes that are not read here are checked as the image is opened."""
    if _is_quick(data):
        return
    if data.startswith(JPEG_START):
        _check_segments(data)
    elif data.startswith(_PNG_START):
        _check_chunks(data)


def _is_quick(data: bytes) -> bool:
    try:
        if data.startswith(JPEG_START):
            return _is_quick_jpeg(data)
        if data.startswith(_PNG_START):
            return _is_quick_png(data)
        if data.startswith(b"RIFF") and data[8:16] == b"WEBPVP8 ":  # One lossy picture, with nothing beside it.
            width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
            return width * height <= _QUICK_OTHER_PIXELS and len(data) <= _QUICK_OTHER_BYTES
        if data.startswith(b"BM"):
            header_bytes, width, height, _, _, compression = struct.unpack_from("<IiiHHI", data, 14)
            return header_bytes >= 40 and not compression and 0 < width * abs(height) <= FULL_HD_PIXELS
    except struct.error:
        return False
    return not _OTHER_START.match(data)


def _is_quick_jpeg(jpeg: bytes) -> bool:
    at, metadata_bytes, frame = 2, 0, None
    for _ in range(_QUICK_PARTS):
        lead, marker, length = struct.unpack_from(">BBH", jpeg, at)
        if lead != 0xFF:
            return False
        if marker in _PARSED_SEGMENTS:
            metadata_bytes += length
            # The index of a file with several pictures is unpacked whole, and its entries may overlap.
            if metadata_bytes > _QUICK_METADATA_BYTES or jpeg.startswith(b"MPF", at + 4):
                return False
        elif not frame and (marker in _BASELINE or marker == _PROGRESSIVE):
            height, width, channels = struct.unpack_from(">HHB", jpeg, at + 5)
            check_size(width, height)
            frame = (marker, height, width, channels)
        elif frame and marker == _START_OF_SCAN:
            return _has_quick_scans(jpeg, *frame, struct.unpack_from("B", jpeg, at + 4)[0])
        elif marker not in _SKIPPED_SEGMENTS:
            return False
        at += 2 + length
    return False


def _has_quick_scans(jpeg: bytes, kind: int, height: int, width: int, channels: int, in_first_scan: int) -> bool:
    pixels = width * height
    if kind == _PROGRESSIVE or in_first_scan != channels:  # Only then does libjpeg read more than one scan.
        is_small = pixels <= _QUICK_OTHER_PIXELS and len(jpeg) <= _QUICK_OTHER_BYTES
        return is_small and jpeg.count(b"\xff\xda") <= _QUICK_SCANS
    # A large picture is quick because it is decoded at a fraction of its size, which a narrow one cannot be.
    can_shrink = pixels <= _QUICK_JPEG_PIXELS and max(width, height) <= _QUICK_JPEG_ASPECT * min(width, height)
    return len(jpeg) <= _QUICK_JPEG_BYTES and (pixels <= FULL_HD_PIXELS or can_shrink)


def _is_quick_png(png: bytes) -> bool:
    length, kind, width, height = struct.unpack_from(">I4sII", png, len(_PNG_START))
    if (length, kind) != (13, b"IHDR"):
        return False
    check_size(width, height)
    if width * height > _QUICK_OTHER_PIXELS or len(png) > _QUICK_OTHER_BYTES:
        return False
    at, metadata_bytes = len(_PNG_START) + 12 + length, 0
    for _ in range(_QUICK_PARTS):
        length, kind = struct.unpack_from(">I4s", png, at)
        if kind in _PLAIN_CHUNKS:
            metadata_bytes += length
        elif kind != b"IDAT":
            return kind == b"IEND" and metadata_bytes <= _QUICK_METADATA_BYTES
        at += 12 + length
    return False


def _check_segments(jpeg: bytes) -> None:
    at, scans = 2, 0
    for _ in range(_MOST_SEGMENTS + 1):
        if not (found := _MARKER.search(jpeg, at)) or found[0][1] == _END_OF_IMAGE:
            return
        if (scans := scans + (found[0][1] == _START_OF_SCAN)) > _MOST_SCANS:
            raise BadFrame(f"a JPEG may have {_MOST_SCANS} scans at most; save it again, as a baseline JPEG")
        at = found.end() + int.from_bytes(jpeg[found.end() : found.end() + 2])
    raise BadFrame(f"a JPEG may have {_MOST_SEGMENTS} segments at most; save it again, without its metadata")


def _check_chunks(png: bytes) -> None:
    at, compressed = len(_PNG_START), 0
    for _ in range(_MOST_CHUNKS + 1):
        if (kind := png[at + 4 : at + 8]) in (b"IEND", b""):
            return
        if (compressed := compressed + (kind in _COMPRESSED_CHUNKS)) > _MOST_COMPRESSED_CHUNKS:
            raise BadFrame(
                f"a PNG may have {_MOST_COMPRESSED_CHUNKS} chunks of compressed metadata at most; save it without them"
            )
        at += 12 + int.from_bytes(png[at : at + 4])
    raise BadFrame(f"a PNG may have {_MOST_CHUNKS} chunks at most; save it again, without its metadata")
