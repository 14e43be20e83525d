"""A frame in the form in which it is published. Needs only the base install."""

from dataclasses import dataclass, field

import numpy as np
import simplejpeg

from dualplane.schemas.limits import MAX_FRAME_BYTES

UNDECODABLE = b"not an image"
"""Stands in for a file that cannot be sent, so that it still gets an outcome: `bad_frame`."""

JPEG_QUALITY = 85


@dataclass(frozen=True)
class EncodedFrame:
    """An encoded image, and where it lies in its source."""

    image: bytes = field(repr=False)
    offset_s: float
    """Time from the start of the source."""
    name: str | None = None
    """The file's name, for an image."""
    size: tuple[int, int] | None = None
    """The source's own width and height, where the image may have others."""
    still: bool = False
    """The motion gate held it back, so it has no image."""
    captured_at: float | None = None
    """Unix time, once it is played."""
    last: bool = False
    """No more of the source can be read. Known once it is played."""

    @property
    def meta(self) -> dict[str, str | float]:
        """What lets a subscriber find the frame in its source again."""
        return {"file": self.name} if self.name else {"offset_s": round(self.offset_s, 3)}


def encode_within_limit(pixels: np.ndarray, subsampling: str = "420", best: int = JPEG_QUALITY) -> bytes:
    """Gives up quality before pixels, so that boxes nearly always refer to the source's own size."""
    while True:
        for quality in (best, 60, 35):
            data: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, colorsubsampling=subsampling)
            if len(data) <= MAX_FRAME_BYTES:
                return data
        pixels = pixels[::2, ::2]
