"""Makes a frame ready for the broker: gates it on motion, shrinks it and encodes it."""

import dataclasses

import numpy as np

from dualplane.media.errors import BadFrame
from dualplane.media.frames.encoded import EncodedFrame, encode_within_limit
from dualplane.media.frames.motion import MotionGate
from dualplane.media.images.codec import Pixels, decode_image, shrink
from dualplane.schemas.limits import MAX_FRAME_BYTES
from dualplane.schemas.site.cameras import MotionOptions


class FrameEncoder:
    """Applies one source's `max_side` and motion gate to its frames."""

    def __init__(self, max_side: int | None, motion: MotionOptions | None) -> None:
        self.max_side = max_side
        self.motion = motion
        self.gate = MotionGate(motion) if motion else None

    def encode(self, pixels: Pixels, offset_s: float, encoded: bytes | None = None) -> EncodedFrame:
        """The camera's own encoding is kept where it will do, which saves time and quality."""
        pixels = np.ascontiguousarray(pixels)
        size = pixels.shape[1], pixels.shape[0]
        if self.gate and not self.gate.passes(pixels, offset_s):
            return EncodedFrame(b"", offset_s, size=size, still=True)
        if self.max_side and max(size) > self.max_side:
            pixels, encoded = shrink(pixels, self.max_side), None
        if encoded is None or len(encoded) > MAX_FRAME_BYTES:
            encoded = encode_within_limit(pixels)
        return EncodedFrame(encoded, offset_s, size=size)

    def reencode(self, frame: EncodedFrame) -> EncodedFrame:
        try:
            pixels = decode_image(frame.image)
        except BadFrame:
            return frame  # The worker says what is wrong with it.
        return dataclasses.replace(self.encode(pixels, frame.offset_s, frame.image), name=frame.name)
