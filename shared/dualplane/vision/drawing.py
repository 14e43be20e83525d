"""Draws a prediction on its frame, so that a person can see whether the options are right."""

import colorsys
import zlib

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dualplane.media.images.codec import decode_image, encode_jpeg
from dualplane.vision.decoders.base import Prediction

_CLASSES_SHOWN = 3
_LEAST_POINT_SCORE = 0.5
_Rgb = tuple[int, ...]


def draw_preview(image: bytes, prediction: Prediction) -> bytes:
    """A JPEG of the upright frame, at its own size."""
    canvas = Image.fromarray(decode_image(image))
    draw = ImageDraw.Draw(canvas)
    line_px = max(2, max(canvas.size) // 400)
    text_px = 6 * line_px
    draw.font = ImageFont.load_default(text_px)
    for found in reversed(prediction.detections):  # The best ends up on top.
        colour = _colour(found.label)
        draw.rectangle(found.box, outline=colour, width=line_px // 2 if found.outline else line_px)
        if found.outline:
            draw.line([*found.outline, found.outline[0]], fill=colour, width=line_px, joint="curve")
        for x, y, score in found.keypoints:
            if score >= _LEAST_POINT_SCORE:
                draw.circle((x, y), 1.5 * line_px, fill=colour, outline="black")
        _caption(draw, (found.box[0], max(0, found.box[1] - text_px)), f"{found.label} {found.score:.2f}", colour)
    for row, each in enumerate(prediction.classes[:_CLASSES_SHOWN]):
        _caption(draw, (0, row * (text_px + line_px)), f"{each.label} {each.score:.2f}", _colour(each.label))
    return encode_jpeg(np.asarray(canvas))


def _caption(draw: ImageDraw.ImageDraw, corner: tuple[float, float], text: str, colour: _Rgb) -> None:
    draw.rectangle(draw.textbbox(corner, text), fill=colour)
    draw.text(corner, text, fill="black")


def _colour(label: str) -> _Rgb:
    hue = zlib.crc32(label.encode(errors="replace")) % 360 / 360
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))
