"""A frame as a small JPEG."""

from dualplane.media.images.codec import Pixels, decode_picture, encode_jpeg, resize

_QUALITY = 70


def thumbnail(image: bytes, side_px: int) -> bytes:
    """Upright, and without the frame's metadata. Raises `BadFrame`."""
    return thumbnail_of(decode_picture(image, lambda frame: max(frame) / side_px).pixels, side_px)


def thumbnail_of(pixels: Pixels, side_px: int) -> bytes:
    height, width = pixels.shape[:2]
    scale = min(side_px / max(width, height), 1.0)
    return encode_jpeg(resize(pixels, max(1, round(width * scale)), max(1, round(height * scale))), _QUALITY)
