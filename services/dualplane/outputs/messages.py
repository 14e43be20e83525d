"""Turns a batch of results into the messages that an output sends. Pure."""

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
    """One webhook request, or one MQTT message."""

    id: str
    stream: str
    type: str
    body: bytes


def messages_in(body: bytes, selection: Selection) -> list[OutputMessage]:
    """`body` is one delivery from the output's queue. Raises `Malformed`."""
    batch = cast(ResultBatch | RunNotice, decode(body, ResultBatch, RunNotice))
    return [
        message
        for result in (batch.outcomes if isinstance(batch, ResultBatch) else ())
        if isinstance(result, Result) and matches(selection.pattern, result.stream)
        for message in _messages_of(with_event_ids(result), selection)
    ]


def _messages_of(result: Result, selection: Selection) -> Iterator[OutputMessage]:
    wanted = [each for each in result.events if not selection.events or each.type in selection.events]
    if selection.send == "events":
        frame = result.model_dump(mode="json", include={"stream", "run", "seq", "captured_at"})
        for event in wanted:
            yield _message(str(event.id), event.type, frame | event.model_dump(mode="json", exclude_none=True))
    elif wanted or selection.wants_every_result:
        yield _message(result_id(result), "result", result.model_dump(mode="json"))


def _message(name: str, kind: str, fields: dict[str, Any]) -> OutputMessage:
    body = json.dumps({"id": name, "type": kind, **fields}, separators=(",", ":")).encode()
    return OutputMessage(name, fields["stream"], kind, body)
