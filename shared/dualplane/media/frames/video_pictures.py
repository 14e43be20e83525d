"""Makes a `Picture` of a frame that PyAV has decoded."""

from fractions import Fraction

import av
import numpy as np
from av.video.plane import VideoPlane

from dualplane.media.frames.pictures import ColourSpace, Picture, Plane, RgbPicture, YuvPicture
from dualplane.media.frames.pixel_aspect import SQUARE

_PLANAR = frozenset(f"{family}{layout}p" for family in ("yuv", "yuvj") for layout in (420, 422, 444))
_FULL_RANGE = 2
_BT601, _BT709, _BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
_MATRICES = {1: _BT709, 2: _BT601, 5: _BT601, 6: _BT601, 9: _BT2020}
"""By their numbers in H.273. A video that names none has 2, and is read as FFmpeg reads it."""


def picture_of(frame: av.VideoFrame, aspect: Fraction = SQUARE) -> Picture:
    """The usual formats are not copied. May raise `av.FFmpegError` for the others."""
    name, turns, matrix = frame.format.name, round(frame.rotation / 90), _MATRICES.get(frame.colorspace)
    if matrix is None or not (name in _PLANAR or name == "nv12") or any(each.line_size < 0 for each in frame.planes):
        return RgbPicture(np.asarray(frame.to_ndarray(format="rgb24", threads=1), np.uint8), turns, aspect)
    luma, *chroma = frame.planes
    planes = [_view(luma), *(_view(each, is_interleaved=name == "nv12") for each in chroma)]
    return YuvPicture(planes, ColourSpace(*matrix, frame.color_range == _FULL_RANGE or "j" in name), turns, aspect)


def _view(plane: VideoPlane, *, is_interleaved: bool = False) -> Plane:
    if is_interleaved:
        return np.ndarray((plane.height, plane.width, 2), np.uint8, memoryview(plane), 0, (plane.line_size, 2, 1))
    return np.ndarray((plane.height, plane.width), np.uint8, memoryview(plane), 0, (plane.line_size, 1))
