"""The legal images that cost a worker the most: one for each way in which an image can be expensive."""

import functools
import io
import struct
import zlib
from typing import Any

from PIL import ExifTags, Image

from dualplane.schemas.limits import MAX_FRAME_PIXELS, MAX_FRAME_SIDE

LARGEST = (10_000, MAX_FRAME_PIXELS // 10_000)

_PAETH = b"\x04"  # The slowest of PNG's filters.
_PNG_CHANNELS = {0: 1, 2: 3, 6: 4}


@functools.cache
def worst_images() -> dict[str, bytes]:
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    full_hd = saved(Image.new("RGB", (1920, 1080)), "JPEG")
    return {
        "largest PNG, 16 bits with alpha": blank_png(*LARGEST, bits=16, colour_type=6),
        "tallest PNG, broken at its end": blank_png(MAX_FRAME_PIXELS // MAX_FRAME_SIDE, MAX_FRAME_SIDE)[:-40],
        "most memory": saved(Image.new("RGBA", LARGEST, (1, 2, 3, 4)), "WEBP", lossless=True, method=0, exif=turned),
        "most scans": jpeg_of_scans((4000, 4000), 100),
        "decoded in Python, under the GIL": run_length_bmp(4000, 4000),
        # These pass for quick, and so are decoded within a batch.
        "largest quick JPEG": saved(Image.new("RGB", (7200, 1800)), "JPEG", subsampling=0, exif=turned),
        "quick JPEG that is decoded three times": full_hd[:-2] + bytes(40) + full_hd[-2:],
        "largest quick PNG": blank_png(1000, 1000, bits=16, colour_type=6),
    }


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def blank_png(width: int, height: int, *, bits: int = 8, colour_type: int = 2, chunks: bytes = b"") -> bytes:
    row, packer = _PAETH + bytes(width * _PNG_CHANNELS[colour_type] * bits // 8), zlib.compressobj(strategy=zlib.Z_RLE)
    pixels = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunks + png_chunk(b"IDAT", pixels) + png_chunk(b"IEND", b"")


def jpeg_of_scans(size: tuple[int, int], scans: int) -> bytes:
    """A progressive JPEG that repeats its last scan."""
    jpeg = saved(Image.new("RGB", size), "JPEG", progressive=True, subsampling=0)
    last = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    return jpeg[:-2] + last * (scans - jpeg.count(b"\xff\xda")) + jpeg[-2:]


def run_length_bmp(width: int, height: int) -> bytes:
    """Each row ends after one pixel, and Pillow fills in the rest byte by byte."""
    header = struct.pack("<IHHIIiiHHIIiiII", 0, 0, 0, 62, 40, width, height, 1, 8, 1, 0, 0, 0, 2, 0)
    return b"BM" + header + b"\1\2\3\0\4\5\6\0" + b"\1\0\0\0" * height + b"\0\1"
