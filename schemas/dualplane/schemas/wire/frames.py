"""What travels from a producer to the stream's worker."""

import json
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, JsonValue, StrictBytes

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.errors import InvalidInput, TooLarge
from dualplane.schemas.limits import MAX_META_BYTES, MAX_META_DEPTH

Run = Annotated[str, Field(min_length=1, max_length=64)]
Pixels = Annotated[int, Field(ge=1, le=2**16)]
Seq = Annotated[int, Field(ge=0, lt=2**53)]


def check_meta(meta: Mapping[str, object]) -> dict[str, JsonValue]:
    """`meta` as a subscriber will see it: tuples become lists, and keys become text."""
    if not meta:
        return {}
    try:
        text = json.dumps(dict(meta), allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
        if len(text) > MAX_META_BYTES:
            raise TooLarge(f"meta may have {MAX_META_BYTES} bytes as JSON, not {len(text)}; send a key to it")
        plain: dict[str, JsonValue] = json.loads(text, parse_int=_int64)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"meta must be a plain JSON object: {error}") from None
    if _depth(plain) > MAX_META_DEPTH:
        raise TooLarge(f"meta may be nested {MAX_META_DEPTH} deep; flatten it")
    return plain


def _int64(digits: str) -> int:
    if not -(2**63) <= int(digits) < 2**64:
        raise ValueError("a whole number must fit 64 bits")
    return int(digits)


def _depth(value: JsonValue) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return depth


def _checked(meta: dict[str, JsonValue]) -> dict[str, JsonValue]:
    try:
        return check_meta(meta)
    except InvalidInput as error:
        raise ValueError(str(error)) from None


class Origin(Value):
    """What the producer knows of a frame, beyond its image."""

    size: tuple[Pixels, Pixels] | None = None
    """The camera's own width and height, if the image was shrunk. The result refers to these."""
    status: Literal["still", "offline", "dropped"] | None = None
    """The frame has no image, and this is its outcome."""
    reason: Annotated[str, Field(max_length=1000)] | None = None
    camera_state: Annotated[str, Field(max_length=32)] | None = None
    """The camera has just entered this state, which becomes an event."""
    frozen: bool = False
    """The camera is in that state. Each frame says so, since the one that brings a change may be shed."""
    last: bool = False
    """The recording ends with this frame, and so does every visit."""
    left_over: bool = False
    """It comes from the spool of a run that has ended, so a later run may have overtaken it."""


class FrameHeader(Value):
    """All of a frame but its image."""

    run: Run
    seq: Seq
    sent_at: float
    """Unix time by the cluster's clock, as well as the producer knows it. Deadlines count from here."""
    captured_at: float
    meta: Annotated[dict[str, JsonValue], AfterValidator(_checked)] = {}
    origin: Origin | None = None
    leg: Seq = 0
    """The `seq` at which the producer last changed to another broker."""
    skipped: Seq = 0
    """So many frames just before it were sampled, and could be neither sent nor kept."""


class Frame(FrameHeader, Message):
    """One image of a stream, with its place in the run."""

    kind: ClassVar[str] = "frame"
    image: StrictBytes = Field(repr=False)


class SendPosition(Value):
    """What another producer needs, to go on with a run."""

    run: Run
    next_seq: Seq = 0
    leg: Seq = 0
    broker: str | None = None


class EndOfRun(Message):
    """Follows a producer's last frame, so that the worker notices if that frame was shed. A recording may go on."""

    kind: ClassVar[str] = "end"
    run: Run
    count: Seq


class Allowance(Message):
    """The rate to which an overloaded worker holds the producer of a live stream."""

    kind: ClassVar[str] = "allowance"
    run: Run
    fps: Annotated[float, Field(ge=0)]
