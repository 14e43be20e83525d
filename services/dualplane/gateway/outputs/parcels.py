"""What an output sends for a batch of results. Pure."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from dualplane.schemas.codec import decode
from dualplane.schemas.names import matches
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.results import Result, ResultBatch, RunNotice, result_id, with_event_ids


@dataclass(frozen=True)
class OutputMessage:
    """One request, or one MQTT message."""

    id: str
    stream: str
    type: str
    body: bytes


def parcels_in(body: bytes, selection: Selection) -> list[OutputMessage]:
    """Of one message of the queue. Raises `Malformed`."""
    message = cast(ResultBatch | RunNotice, decode(body, ResultBatch, RunNotice))
    return [
        parcel
        for result in (message.outcomes if isinstance(message, ResultBatch) else ())
        if isinstance(result, Result) and matches(selection.pattern, result.stream)
        for parcel in _parcels_of(with_event_ids(result), selection)
    ]


def _parcels_of(result: Result, selection: Selection) -> Iterator[OutputMessage]:
    wanted = [each for each in result.events if not selection.events or each.type in selection.events]
    if selection.send == "events":
        frame = result.model_dump(mode="json", include={"stream", "run", "seq", "captured_at"})
        for event in wanted:
            yield _parcel(str(event.id), event.type, frame | event.model_dump(mode="json", exclude_none=True))
    elif wanted or selection.wants_every_result:
        yield _parcel(result_id(result), "result", result.model_dump(mode="json"))


def _parcel(name: str, kind: str, fields: dict[str, Any]) -> OutputMessage:
    body = json.dumps({"id": name, "type": kind, **fields}, separators=(",", ":")).encode()
    return OutputMessage(name, fields["stream"], kind, body)
