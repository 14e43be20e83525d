"""Encoded bytes to upright 8-bit RGB pixels, and back to JPEG.

Pillow reads the EXIF. Its `exif_transpose` is not used, since it would need a second copy of what simplejpeg decoded.
"""

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import AvifImagePlugin, ExifTags, Image, UnidentifiedImageError

from dualplane.media.errors import BadFrame, SlowImage
from dualplane.media.images.headers import JPEG_START, TOO_MANY_PIXELS, check_limits, check_size
from dualplane.schemas.errors import one_line
from dualplane.schemas.limits import MAX_FRAME_PIXELS

Pixels = NDArray[np.uint8]
"""Height, width, RGB."""
Box = tuple[float, float, float, float]
"""x1, y1, x2, y2 in pixels."""
Size = tuple[int, int]
"""Width and height."""

# Callers run one frame per core; the libraries' own pools would only compete with them.
cv2.setNumThreads(1)
AvifImagePlugin.DEFAULT_MAX_THREADS = 1
# Pillow warns of odd metadata and of huge images. A frame's fate is told by its result instead.
warnings.filterwarnings("ignore", module=r"PIL\.")

# Listed, because Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_APP0, _APP1, _START_OF_SCAN = 0xE0, 0xE1, 0xDA
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_BASELINE, _WHOLE_SPECTRUM = b"\xff\xc0", b"\x00\x3f\x00"
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc")
# libjpeg's words for picture data that is missing, as opposed to quirks that cameras get away with.
_LOST_DATA = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")
# libjpeg has fast code only for these. The other eighths take longer than the whole picture.
_REDUCTIONS = (8, 4, 2)
_TRANSPOSED, _MIRRORED, _UPENDED = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)
"""The EXIF orientations that need each step."""
_STRIP_PIXELS = 1_000_000
_THUMBNAIL_QUALITY = 70


class PixelBudget(NamedTuple):
    """The most pixels that a caller has the time and the memory for. A larger image raises `SlowImage`."""

    common_jpeg: int = MAX_FRAME_PIXELS
    other: int = MAX_FRAME_PIXELS
    """Also of a JPEG that turns out to have quirks, and is then decoded three times."""


ANY_SIZE = PixelBudget()


class DecodedImage(NamedTuple):
    """An upright frame, perhaps at reduced size: each pixel then stands for a square of `reduction` pixels a side."""

    pixels: Pixels
    frame: Size
    reduction: int = 1
    origin: tuple[int, int] = (0, 0)
    """Where the first square starts. The squares overhang a frame of an odd size, and turning it moves that edge."""

    @classmethod
    def of(cls, pixels: Pixels) -> "DecodedImage":
        return cls(pixels, (pixels.shape[1], pixels.shape[0]))

    def part(self, box: Box) -> tuple[Pixels, Box]:
        """Every pixel that a box within the frame touches, and the box that those cover."""
        step, (x, y) = self.reduction, self.origin
        left, top = math.floor((box[0] - x) / step), math.floor((box[1] - y) / step)
        right, bottom = math.ceil((box[2] - x) / step), math.ceil((box[3] - y) / step)
        covered = (x + left * step, y + top * step, x + right * step, y + bottom * step)
        return self.pixels[top:bottom, left:right], covered

    def crop(self, box: Box) -> "DecodedImage | None":
        """A view, as an image of its own. None if the box misses the frame."""
        x1, y1, x2, y2 = max(box[0], 0), max(box[1], 0), min(box[2], self.frame[0]), min(box[3], self.frame[1])
        if not (x1 < x2 and y1 < y2):  # Also false with a NaN.
            return None
        return DecodedImage.of(self.part((math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)))[0])

    def reduced(self, side_px: int) -> "DecodedImage":
        """A full-size image, shrunk by a whole factor until its longer side is at most `side_px`."""
        step = math.ceil(max(self.frame) / side_px)
        width, height = (math.ceil(side / step) for side in self.frame)
        return DecodedImage(resize(self.pixels, width, height), self.frame, step)


def decode_image(data: bytes) -> Pixels:
    return decode_scaled(data, lambda frame: 1).pixels


def decode_scaled(data: bytes, max_shrink: Callable[[Size], float], budget: PixelBudget = ANY_SIZE) -> DecodedImage:
    """`max_shrink` tells, from the upright frame's size, by what factor it may shrink, which speeds a JPEG up."""
    if not data:
        raise BadFrame("the frame is empty; send the bytes of an image")
    check_limits(data)
    if data.startswith(JPEG_START):
        if picture := _decode_common_jpeg(data, max_shrink, budget.common_jpeg):
            return picture
        _check_whole(data, budget.other)
    if data[4:12] in _HEIC_BRANDS:
        raise BadFrame("the frame is HEIC, which cannot be read; convert it, or set the camera to save JPEG")
    return DecodedImage.of(_decode_with_pillow(data, budget.other))


def encode_jpeg(pixels: Pixels, quality: int = 90) -> bytes:
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling="420"))


def thumbnail(image: bytes, side_px: int) -> bytes:
    """A small JPEG, upright and without the frame's metadata. Raises `BadFrame`."""
    return thumbnail_of(decode_scaled(image, lambda frame: max(frame) / side_px).pixels, side_px)


def thumbnail_of(pixels: Pixels, side_px: int) -> bytes:
    return encode_jpeg(shrink(pixels, side_px), _THUMBNAIL_QUALITY)


def shrink(pixels: Pixels, side_px: int) -> Pixels:
    """Keeps the aspect. Returns the same array if no side is longer."""
    scale = min(side_px / max(pixels.shape[:2]), 1.0)
    return resize(pixels, max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale)))


def resize(pixels: Pixels, width: int, height: int, into: Pixels | None = None) -> Pixels:
    # Bilinear alone skips pixels when it shrinks by more than half. Halving first averages them cheaply.
    while pixels.shape[1] > 2 * width and pixels.shape[0] > 2 * height:
        pixels = _bilinear(pixels, pixels.shape[1] // 2, pixels.shape[0] // 2)
    return pixels if into is None and pixels.shape[:2] == (height, width) else _bilinear(pixels, width, height, into)


def _bilinear(pixels: Pixels, width: int, height: int, into: Pixels | None = None) -> Pixels:
    return np.asarray(cv2.resize(pixels, (width, height), into, interpolation=cv2.INTER_LINEAR), np.uint8)


def _decode_common_jpeg(data: bytes, max_shrink: Callable[[Size], float], most_pixels: int) -> DecodedImage | None:
    """None leaves the image to Pillow, which is slower but knows more variants."""
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(data)
        _check_size(width, height, most_pixels)
        if colour_space in ("CMYK", "YCCK"):
            return None
        orientation = _jpeg_orientation(data) if _may_have_exif(data) else None
        frame = (height, width) if orientation in _TRANSPOSED else (width, height)
        most = max_shrink(frame)
        step = next((each for each in _REDUCTIONS if each <= most), 1)
        rows, columns = math.ceil(height / step), math.ceil(width / step)
        # In a picture of a few pixels, several reductions give the same size, and libjpeg would take the strongest.
        least = {"min_height": rows, "min_width": columns} if step > 1 else {}
        pixels: Pixels = simplejpeg.decode_jpeg(data, "RGB", strict=True, **least)
    except (ValueError, KeyError) as error:
        _refuse_lost_data(error)
        return None
    x = -(-frame[0] % step) if orientation in _MIRRORED else 0
    y = -(-frame[1] % step) if orientation in _UPENDED else 0
    return DecodedImage(_upright(pixels, orientation), frame, step, (x, y))


def _check_whole(jpeg: bytes, most_pixels: int) -> None:
    """Pillow fills in what is missing before an end marker, and libjpeg names only the first flaw that it meets."""
    bare = _without_header_quirks(jpeg)
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(bare)
        _check_size(width, height, most_pixels)
        simplejpeg.decode_jpeg(bare, "CMYK" if colour_space in ("CMYK", "YCCK") else "GRAY", strict=True)
    except (ValueError, KeyError) as error:
        _refuse_lost_data(error)


def _without_header_quirks(jpeg: bytes) -> bytes:
    """Leaves out metadata and stray bytes between segments, and mends the scan parameters that webcams zero."""
    parts, at = [jpeg[:2]], 2
    while (found := _SEGMENT.search(jpeg, at)) and found[0][1] != _START_OF_SCAN:
        at = found.end() + int.from_bytes(jpeg[found.end() : found.end() + 2])
        if found[0][1] < _APP0:
            parts.append(jpeg[found.start() : at])
    scan = jpeg[found.start() :] if found else b""
    if any(part.startswith(_BASELINE) for part in parts):
        header_end = 2 + int.from_bytes(scan[2:4])
        scan = scan[: header_end - len(_WHOLE_SPECTRUM)] + _WHOLE_SPECTRUM + scan[header_end:]
    return b"".join([*parts, scan])


def _refuse_lost_data(error: Exception) -> None:
    if any(words in str(error).lower() for words in _LOST_DATA):
        raise BadFrame("the JPEG is cut off or damaged; send the whole image") from None


def _may_have_exif(jpeg: bytes) -> bool:
    at = 2
    while at + 4 <= len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] != _APP1:
        if jpeg[at + 1] == _START_OF_SCAN:
            return False
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4])
    return True


def _jpeg_orientation(jpeg: bytes) -> object:
    try:
        with Image.open(io.BytesIO(jpeg), formats=("JPEG",)) as image:
            return _orientation(image)
    except Exception:  # noqa: BLE001 - Broken metadata raises many types, and the picture itself is fine.
        return None


def _orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # noqa: BLE001 - As above.
        return None


def _upright(pixels: Pixels, orientation: object) -> Pixels:
    if orientation in _TRANSPOSED:
        pixels = np.asarray(cv2.transpose(pixels), np.uint8)
    for orientations, flip_code in (((2, 6), 1), ((3, 7), -1), ((4, 8), 0)):
        if orientation in orientations:
            return np.asarray(cv2.flip(pixels, flip_code), np.uint8)
    return pixels


def _decode_with_pillow(data: bytes, most_pixels: int) -> Pixels:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_size(*image.size, most_pixels)
            image.load()  # First: this turns a TIFF upright and takes its tag away.
            pixels, orientation = _to_rgb(image), _orientation(image)
        del image  # Its memory is needed for turning the pixels.
        return _upright(pixels, orientation)
    except BadFrame:
        raise
    except Image.DecompressionBombError:
        raise BadFrame(TOO_MANY_PIXELS) from None
    except MemoryError:
        raise BadFrame("decoding the image takes too much memory; send it as a baseline JPEG") from None
    except UnidentifiedImageError:
        raise BadFrame(f"the frame is not an image, or is cut off; send {', '.join(_FORMATS)}") from None
    except Exception as error:  # noqa: BLE001 - Each of Pillow's readers fails in its own way.
        raise BadFrame(f"the image is cut off or damaged ({one_line(error)}); send the whole image") from None


def _to_rgb(image: Image.Image) -> Pixels:
    """Strip by strip, since a conversion makes several copies of what it is given."""
    rows = _STRIP_PIXELS // image.width
    tops = range(0, image.height, rows)

    def strip(top: int) -> Image.Image:
        return image.crop((0, top, image.width, min(top + rows, image.height))) if len(tops) > 1 else image

    white = None
    if image.mode.startswith(("I", "F")):
        # Sensors of 10 to 14 bits are saved in 16, and the file does not say so.
        whites = (1, 255, 65535) if image.mode == "F" else (255, 1023, 4095, 16383, 65535)
        brightest = max(_levels(strip(top)).max() for top in tops)
        white = next((each for each in whites if brightest <= each), 65535)
    if len(tops) == 1:
        return _strip_to_rgb(image, white)
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top in tops:
        pixels[top : top + rows] = _strip_to_rgb(strip(top), white)
    return pixels


def _levels(grey: Image.Image) -> NDArray[np.float32]:
    return np.nan_to_num(np.asarray(grey, np.float32))


def _strip_to_rgb(image: Image.Image, white: int | None) -> Pixels:
    if white:  # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        image = Image.fromarray(np.rint(_levels(image).clip(0, white) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"), np.uint8)


def _check_size(width: int, height: int, most_pixels: int) -> None:
    check_size(width, height)
    if width * height > most_pixels:
        raise SlowImage(f"the image is {width}x{height}")
