"""Makes a frame ready for the broker: gates it on motion, shrinks it and encodes it. Pure."""

import dataclasses

from dualplane.media.errors import BadFrame
from dualplane.media.frames.background import StillBackground
from dualplane.media.frames.encoded import EncodedFrame
from dualplane.media.frames.motion import MotionGate
from dualplane.media.frames.pictures import Picture, RgbPicture
from dualplane.media.frames.sizing import FrameSizing
from dualplane.media.images.codec import decode_image
from dualplane.schemas.limits import MAX_FRAME_BYTES
from dualplane.schemas.site.cameras import MotionOptions, Polygon


class FrameEncoder:
    """Applies one source's sizing and motion gate to its frames."""

    def __init__(self, sizing: FrameSizing, motion: MotionOptions | None, masks: tuple[Polygon, ...] = ()) -> None:
        self.sizing = sizing
        self.motion = motion
        self.masks = masks
        self.gate = MotionGate(motion, masks) if motion else None
        self.background = StillBackground(motion or MotionOptions(), masks)

    def encode(self, picture: Picture, offset_s: float, encoded: bytes | None = None) -> EncodedFrame:
        """The camera's own encoding is kept where it will do, which saves time and quality."""
        sizing, sent, has_moved, is_renewed = self.sizing, picture, False, False
        if sizing.has_still_background:
            sent, has_moved = self.background.update(picture, sizing.of(picture.size), offset_s)
            encoded, is_renewed = None, self.background.renewed_s == offset_s
        if self.gate and not (self.gate.passes(picture.thumbnail, offset_s, has_moved=has_moved) or is_renewed):
            return EncodedFrame(b"", offset_s, size=picture.size, still=True)
        if encoded is None or sizing.of(picture.size) != picture.size or len(encoded) > MAX_FRAME_BYTES:
            encoded = sent.jpeg_for(sizing)
        return EncodedFrame(encoded, offset_s, size=picture.size)

    def reencode(self, frame: EncodedFrame) -> EncodedFrame:
        try:
            picture = RgbPicture(decode_image(frame.image))
        except BadFrame:
            return frame  # The worker says what is wrong with it.
        return dataclasses.replace(self.encode(picture, frame.offset_s, frame.image), name=frame.name)
