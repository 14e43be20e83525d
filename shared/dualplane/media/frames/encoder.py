"""Makes a frame ready for the broker: gates it on motion, shrinks it and encodes it. Pure."""

import dataclasses
from collections.abc import Callable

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
        if (sent := self._to_send(picture, offset_s)) is None:
            return EncodedFrame(b"", offset_s, size=picture.size, still=True)
        is_changed = sent is not picture or self.sizing.of(picture.size) != picture.size
        if encoded is None or is_changed or len(encoded) > MAX_FRAME_BYTES:
            encoded = sent.jpeg_for(self.sizing)
        return EncodedFrame(encoded, offset_s, size=picture.size)

    def pass_over(self, to_picture: Callable[[], Picture], offset_s: float) -> None:
        """For a frame that has been sent before, so that those after it come out as they would have."""
        if self.gate or self.sizing.has_still_background:
            self._to_send(to_picture(), offset_s)

    def reencode(self, frame: EncodedFrame) -> EncodedFrame:
        try:
            picture = RgbPicture(decode_image(frame.image))
        except BadFrame:
            return frame  # The worker says what is wrong with it.
        return dataclasses.replace(self.encode(picture, frame.offset_s, frame.image), name=frame.name)

    def _to_send(self, picture: Picture, offset_s: float) -> Picture | None:
        """None if the gate holds it back."""
        sent, has_moved, is_renewed = picture, False, False
        if self.sizing.has_still_background:
            size, frozen = self.sizing.of(picture.size), self.sizing.frozen_areas
            sent, has_moved = self.background.update(picture, size, offset_s, frozen)
            is_renewed = self.background.renewed_s == offset_s
        passes = not self.gate or self.gate.passes(picture.thumbnail, offset_s, has_moved=has_moved)
        return sent if passes or is_renewed else None
