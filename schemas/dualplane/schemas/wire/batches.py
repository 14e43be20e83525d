"""The body of a message in a frame queue: one `Frame`, an `EndOfRun`, or a batch of frames.

A batch is a byte that msgpack never uses, the length of a `FrameBatch` as four bytes, that message, and then the
images one after another. The broker takes or refuses a message whole, so a batch needs one confirm and keeps its order.
"""

import itertools
from collections.abc import Sequence
from typing import Annotated, ClassVar, cast

from pydantic import Field, NonNegativeInt

from dualplane.schemas.codec import Malformed, Message, decode, encode
from dualplane.schemas.limits import MIB
from dualplane.schemas.wire.frames import EndOfRun, Frame, FrameHeader

MAX_BATCH_FRAMES = 32
MAX_BATCH_BYTES = MIB
"""Of images. A larger frame travels alone."""

_MARK = b"\xc1"
_HEADER_AT = len(_MARK) + 4


class FrameBatch(Message):
    """Frames of one run, in order."""

    kind: ClassVar[str] = "frames"
    frames: Annotated[list[FrameHeader], Field(min_length=1, max_length=MAX_BATCH_FRAMES)]
    image_bytes: list[NonNegativeInt]
    """The length of each frame's image."""


def pack_frames(frames: Sequence[Frame]) -> bytes:
    if len(frames) == 1:
        return encode(frames[0])
    images = [frame.image for frame in frames]
    header = encode(FrameBatch(frames=list(frames), image_bytes=list(map(len, images))))
    return b"".join([_MARK, len(header).to_bytes(4), header, *images])


def unpack_frames(body: bytes) -> EndOfRun | list[tuple[FrameHeader, bytes]]:
    """Each frame with its image."""
    if not body.startswith(_MARK):
        message = cast(Frame | EndOfRun, decode(body, Frame, EndOfRun))
        return [(message, message.image)] if isinstance(message, Frame) else message
    images_at = _HEADER_AT + int.from_bytes(body[len(_MARK) : _HEADER_AT])
    batch = decode(body[_HEADER_AT:images_at], FrameBatch)
    edges = list(itertools.accumulate(batch.image_bytes, initial=images_at))
    if len(batch.image_bytes) != len(batch.frames) or edges[-1] != len(body):
        raise Malformed("a batch's images are not as long as it says")
    return list(zip(batch.frames, (body[start:end] for start, end in itertools.pairwise(edges)), strict=True))
