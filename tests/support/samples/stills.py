"""One picture with a bright box in it, saved in every way that cameras and editors do."""

import re
import struct

import cv2
import numpy as np
from PIL import Image

from tests.support.samples.worst_images import saved

PIXELS = np.random.default_rng(0).integers(20, 60, (96, 128, 3), np.uint8)
PIXELS[16:48, 72:112] = 235

PICTURE, BOX = Image.fromarray(PIXELS), (72, 16, 112, 48)
DEEP = PIXELS.astype(np.uint16) * 257
Turn = Image.Transpose
# What the sensor records when the camera is held as each orientation says.
AS_RECORDED = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_90,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_270,
}


def turned(kind, orientation, mode="RGB", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(PICTURE.convert(mode).transpose(AS_RECORDED[orientation]), kind, exif=exif, **options)


def with_segment(jpeg, marker, body):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + jpeg[2:]


def with_thumbnail(jpeg):
    empty_tiff = b"II*\0\x08\0\0\0\0\0\0\0\0\0"
    return with_segment(jpeg, 0xE1, b"Exif\0\0" + empty_tiff + saved(Image.new("RGB", (16, 12)), "JPEG"))


def without_huffman_tables(jpeg):
    bare = jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]
    return with_segment(bare, 0xE0, b"AVI1" + bytes(10))


def with_stray_bytes(jpeg):
    return jpeg.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)


JPEG = saved(PICTURE, "JPEG", quality=90)
JPEGS = {
    "plain": JPEG,
    "grey": saved(PICTURE.convert("L"), "JPEG"),
    "CMYK": saved(PICTURE.convert("CMYK"), "JPEG"),
    "RGB": saved(PICTURE, "JPEG", keep_rgb=True),
    "4:2:2": saved(PICTURE, "JPEG", subsampling=1),
    "progressive": saved(PICTURE, "JPEG", progressive=True),
    "restart markers": saved(PICTURE, "JPEG", restart_marker_rows=1),
    "thumbnail": with_thumbnail(JPEG),
    "no Huffman tables": without_huffman_tables(JPEG),
    "stray bytes": with_stray_bytes(JPEG),
    "stray bytes, no Huffman tables": with_stray_bytes(without_huffman_tables(JPEG)),
    "stray bytes, thumbnail": with_thumbnail(with_stray_bytes(JPEG)),
    "odd JFIF version": JPEG.replace(b"JFIF\0\x01", b"JFIF\0\x07"),
    "zeroed scan parameters": re.sub(rb"(\xff\xda\0\x0c.{7})\0\x3f\0", rb"\1\0\0\0", JPEG, flags=re.DOTALL),
}
BLACK = [Image.new("RGB", (128, 96))]
STILLS = {
    **JPEGS,
    **{f"{kind} {n}": turned(kind, n) for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF") for n in AS_RECORDED},
    **{f"{kind} {mode} 6": turned(kind, 6, mode) for kind, mode in [("JPEG", "CMYK"), ("JPEG", "L"), ("PNG", "P")]},
    **{f"TIFF {mode} {n}": turned("TIFF", n, mode) for mode in ("L", "RGBA", "CMYK") for n in (3, 6)},
    "TIFF LZW 8": turned("TIFF", 8, compression="tiff_lzw"),
    "stray bytes 6": with_stray_bytes(turned("JPEG", 6)),
    **{f"PNG {mode}": saved(PICTURE.convert(mode), "PNG") for mode in ("L", "LA", "P", "RGBA")},
    "PNG one bit": saved(PICTURE.convert("1", dither=Image.Dither.NONE), "PNG"),
    "PNG with broken EXIF": saved(PICTURE, "PNG", exif=b"Exif\0\0junk"),
    "WEBP with broken EXIF": saved(PICTURE, "WEBP", exif=b"Exif\0\0junk"),
    **{f"{kind} alpha": saved(PICTURE.convert("RGBA"), kind) for kind in ("WEBP", "AVIF", "BMP")},
    **{f"{kind} 16-bit": cv2.imencode(kind, DEEP)[1].tobytes() for kind in (".png", ".tiff", ".ppm")},
    **{f"{kind} 16-bit grey": cv2.imencode(kind, DEEP[..., 0])[1].tobytes() for kind in (".png", ".tiff", ".pgm")},
    "MPO": saved(PICTURE, "MPO", save_all=True, append_images=BLACK),
    "MPO 6": turned("MPO", 6, save_all=True, append_images=BLACK),
    "animated GIF": saved(PICTURE, "GIF", save_all=True, append_images=BLACK),
    "motion photo": JPEG + b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(5000),
    "padded buffer": JPEG + bytes(4096),
    "PNG with trailing bytes": saved(PICTURE, "PNG") + b"\r\n--frame",
}
