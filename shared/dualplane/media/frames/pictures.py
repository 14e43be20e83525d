"""A decoded frame, which is converted only at the size that is asked of it. Pure."""

import functools
import zlib
from fractions import Fraction
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from dualplane.media.frames.encoded import JPEG_QUALITY, encode_within_limit
from dualplane.media.frames.pixel_aspect import SQUARE, shown_size
from dualplane.media.frames.sizing import FrameSizing
from dualplane.media.images.codec import Pixels, Size, resize
from dualplane.schemas.limits import MAX_FRAME_BYTES

Plane = NDArray[np.uint8]
Thumbnail = NDArray[np.int16]

_THUMBNAIL = FrameSizing(side_px=160)
_FULL_COLOUR_SIDE = 640
_MOST_BILINEAR = 2.1  # A shrinking by more skips pixels.
_MODEL_SIZE_QUALITY = 95  # No later shrinking averages such a JPEG's flaws away.


class ColourSpace(NamedTuple):
    """What the numbers in YUV planes mean. By default, what they do in a JPEG: BT.601 at full range."""

    red_share: float = 0.299
    blue_share: float = 0.114
    """Both of the luma."""
    is_full_range: bool = True


class Picture:
    """An upright frame with square pixels, however it was stored."""

    size: Size

    def pixels(self, size: Size) -> Pixels:
        raise NotImplementedError

    def jpeg(self, size: Size, quality: int = JPEG_QUALITY) -> bytes:
        return encode_within_limit(self.pixels(size), "444" if self._keeps_colour(size) else "420", quality)

    def jpeg_for(self, sizing: FrameSizing) -> bytes:
        size = sizing.of(self.size)
        is_model_size = self._keeps_colour(size) and max(size) > (sizing.side_px or 0)
        return self.jpeg(size, _MODEL_SIZE_QUALITY if is_model_size else JPEG_QUALITY)

    def checksum(self) -> int:
        raise NotImplementedError

    def planes(self, size: Size) -> list[Plane]:
        """Its pixels in the form that is quickest to encode. They must not be changed."""
        return [self.pixels(size)]

    def with_planes(self, planes: list[Plane]) -> "Picture":
        return RgbPicture(planes[0])

    @functools.cached_property
    def thumbnail(self) -> Thumbnail:
        """Averaged, which removes most of a sensor's noise."""
        return np.asarray(cv2.blur(self.pixels(_THUMBNAIL.of(self.size)), (3, 3)), np.int16)

    def _keeps_colour(self, size: Size) -> bool:
        """A model gets a colour for each pixel from a large frame, and so it should from one of its own size."""
        return size != self.size and max(size) <= _FULL_COLOUR_SIDE


class RgbPicture(Picture):
    """An image, or a video's frame in an unusual format."""

    def __init__(self, pixels: Pixels, turns: int = 0, aspect: Fraction = SQUARE) -> None:
        self.size = shown_size(pixels.shape[1], pixels.shape[0], aspect, turns)
        self._pixels = np.ascontiguousarray(np.rot90(pixels, turns))

    def pixels(self, size: Size) -> Pixels:
        return _scale([self._pixels], *size)

    def checksum(self) -> int:
        return zlib.crc32(self._pixels.data)


class YuvPicture(Picture):
    """A video's frame as its decoder left it."""

    def __init__(self, planes: list[Plane], colours: ColourSpace, turns: int = 0, aspect: Fraction = SQUARE) -> None:
        """`planes` are Y, U and V, or Y and both others interleaved. `turns` to the left make them upright."""
        height, width = planes[0].shape
        self.size = shown_size(width, height, aspect, turns)
        self._halvings = [[plane] for plane in planes]
        """Kept, so that the thumbnail and the JPEG read the full-size planes once between them."""
        self._colours = colours
        self._turns = turns

    def pixels(self, size: Size) -> Pixels:
        merged = cv2.merge(self._scaled(size, size))
        return np.asarray(cv2.transform(merged, _to_rgb(self._colours)[:3]), np.uint8)

    def jpeg(self, size: Size, quality: int = JPEG_QUALITY) -> bytes:
        chroma_size = size if self._keeps_colour(size) else ((size[0] + 1) // 2, (size[1] + 1) // 2)
        luma, *chroma = _as_in_jpeg(self._scaled(size, chroma_size), self._colours)
        if chroma_size != size and (size[0] % 2 or size[1] % 2):
            # libjpeg then reads the luma in whole pairs of rows and columns, past the end of an odd plane.
            luma = np.pad(luma, (0, 1), "edge")[:-1, :-1]
        data: bytes = simplejpeg.encode_jpeg_yuv_planes(luma, *chroma, quality)
        return data if len(data) <= MAX_FRAME_BYTES else super().jpeg(size, quality)

    def checksum(self) -> int:
        return hash(tuple(zlib.crc32(np.ascontiguousarray(plane).data) for plane, *_ in self._halvings))

    def planes(self, size: Size) -> list[Plane]:
        return self._scaled(size, ((size[0] + 1) // 2, (size[1] + 1) // 2))

    def with_planes(self, planes: list[Plane]) -> Picture:
        return YuvPicture(planes, self._colours)

    def _scaled(self, size: Size, chroma_size: Size) -> list[Plane]:
        """Y, U and V, upright."""
        order = -1 if self._turns % 2 else 1
        luma = _scale(self._halvings[0], *size[::order])
        chroma = [_scale(halvings, *chroma_size[::order]) for halvings in self._halvings[1:]]
        planes = luma, *(chroma if len(chroma) == 2 else cv2.split(chroma[0]))
        return [np.ascontiguousarray(np.rot90(each, self._turns) if self._turns else each, np.uint8) for each in planes]


def _scale(halvings: list[Plane], width: int, height: int) -> Plane:
    """As `resize` does, but it adds each half to `halvings`."""
    for plane in halvings:
        if plane.shape[1] <= 2 * width or plane.shape[0] <= 2 * height:
            break
        if plane is halvings[-1]:
            halvings.append(np.asarray(cv2.resize(plane, (plane.shape[1] // 2, plane.shape[0] // 2)), np.uint8))
    # Where pixels are not square, one side has further to go than the other.
    while (across := plane.shape[1] > _MOST_BILINEAR * width) or plane.shape[0] > _MOST_BILINEAR * height:
        plane = resize(plane, plane.shape[1] // (2 if across else 1), plane.shape[0] // (1 if across else 2))
    return resize(plane, width, height)


@functools.cache
def _to_rgb(colours: ColourSpace) -> NDArray[np.float64]:
    """From Y, U, V and 1 to R, G, B and 1."""
    red, blue, is_full_range = colours
    luma = np.array([red, 1 - red - blue, blue])
    black, luma_gain, chroma_gain = (0, 1.0, 1.0) if is_full_range else (16, 219 / 255, 224 / 255)
    from_rgb = np.eye(4)
    from_rgb[0] = *(luma_gain * luma), black
    from_rgb[1] = *(chroma_gain * ((0, 0, 1) - luma) / (2 - 2 * blue)), 128
    from_rgb[2] = *(chroma_gain * ((1, 0, 0) - luma) / (2 - 2 * red)), 128
    return np.asarray(np.linalg.inv(from_rgb), np.float64)


@functools.cache
def _to_jpeg(colours: ColourSpace) -> list[list[float]]:
    rows: list[list[float]] = (np.linalg.inv(_to_rgb(ColourSpace())) @ _to_rgb(colours))[:3].tolist()
    return rows


def _as_in_jpeg(planes: list[Plane], colours: ColourSpace) -> list[Plane]:
    """Plane by plane, which is several times as fast as one transform, and allows for smaller chroma planes."""
    if colours == ColourSpace():
        return planes
    (y, u, v), ((gain, of_u, of_v, shift), *chroma_rows) = planes, _to_jpeg(colours)
    # What the colours add to the luma, around 128 so that it fits a byte.
    added = np.asarray(cv2.addWeighted(u, of_u, v, of_v, 128 * (1 - of_u - of_v)), np.uint8)
    luma = cv2.addWeighted(y, gain, resize(added, y.shape[1], y.shape[0]), 1, shift - 128 * (1 - of_u - of_v))
    chroma = (cv2.addWeighted(u, row[1], v, row[2], row[3]) for row in chroma_rows)
    return [np.asarray(plane, np.uint8) for plane in (luma, *chroma)]
