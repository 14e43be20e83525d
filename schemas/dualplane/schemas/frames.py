"""What travels from a producer to the stream's worker."""

import json
from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, JsonValue, StrictBytes

from dualplane.schemas.codec import Message
from dualplane.schemas.errors import InvalidInput, TooLarge
from dualplane.schemas.limits import MAX_META_BYTES

Run = Annotated[str, Field(min_length=1, max_length=64)]
Seq = Annotated[int, Field(ge=0, lt=2**53)]


def check_meta(meta: Mapping[str, object]) -> None:
    try:
        size_bytes = len(json.dumps(meta, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"meta must be plain JSON data: {error}") from None
    if size_bytes > MAX_META_BYTES:
        raise TooLarge(f"meta has {size_bytes} bytes as JSON and may have {MAX_META_BYTES}; send a key to it instead")


def _checked(meta: dict[str, JsonValue]) -> dict[str, JsonValue]:
    try:
        check_meta(meta)
    except InvalidInput as error:
        raise ValueError(str(error)) from None
    return meta


class Frame(Message):
    kind: ClassVar[str] = "frame"
    run: Run
    seq: Seq
    sent_at: float
    """Unix time by the cluster's clock, as well as the producer knows it. Deadlines count from here."""
    captured_at: float
    image: StrictBytes = Field(repr=False)
    meta: Annotated[dict[str, JsonValue], AfterValidator(_checked)] = {}


class EndOfRun(Message):
    """Follows a run's last frame, so that the worker notices if that frame was shed."""

    kind: ClassVar[str] = "end"
    run: Run
    count: Seq
