"""What webhooks and MQTT have in common: the messages that are made of results, and how sending one fails."""

import asyncio
import json
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

from dualplane.schemas.codec import decode
from dualplane.schemas.names import matches
from dualplane.schemas.records.keys import wrong_key
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.results import Event, Result, ResultBatch, RunNotice, result_id, with_event_ids

CALL_TIMEOUT_S = 10.0
TRIES_IF_BROKEN = 20
"""Or one message that crashes the receiver would block all the later ones."""
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0


class Subject(NamedTuple):
    """What has a cool-down of its own."""

    stream: str
    place: str
    """The zone or the line, if there is one."""
    type: str


class Trigger(NamedTuple):
    """An event for which a message is sent, or its frame if the output sends every result."""

    subject: Subject
    at: float | None
    camera_state: str | None = None


@dataclass(frozen=True)
class OutputMessage:
    """One webhook request, or one MQTT message."""

    id: str
    stream: str
    type: str
    body: bytes
    triggers: tuple[Trigger, ...] = ()
    jpeg: bytes | None = field(default=None, repr=False)
    """For an MQTT output's `picture_topic`."""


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
    wanted = [each for each in result.events if is_selected(each, selection)]
    if selection.send == "events":
        frame = result.model_dump(mode="json", include={"stream", "run", "seq", "captured_at"})
        for event in wanted:
            size = result.model_dump(include={"width", "height"}, exclude_none=True) if event.box else {}
            fields = frame | size | event.model_dump(mode="json", exclude_none=True)
            yield _message(str(event.id), event.type, fields, [_trigger(result, event)])
    elif wanted or selection.wants_every_result:
        whole = Trigger(Subject(result.stream, "", "result"), result.captured_at)
        triggers = [_trigger(result, each) for each in wanted] or [whole]
        yield _message(result_id(result), "result", result.model_dump(mode="json", exclude={"muted"}), triggers)


def is_selected(event: Event, selection: Selection) -> bool:
    """An event that lacks what a filter looks at, as `camera` lacks a zone, passes only if `events` names its type."""
    zones, lines, labels = selection.zones, selection.lines, selection.labels
    if selection.events:
        filters = ((zones, event.zone), (lines, event.line), (labels, event.label))
        return event.type in selection.events and all(not only or its in (None, *only) for only, its in filters)
    is_there = not (zones or lines) or event.zone in zones or event.line in lines
    return is_there and (not labels or event.label in labels)


def _trigger(result: Result, event: Event) -> Trigger:
    at = result.captured_at if event.captured_at is None else event.captured_at
    return Trigger(Subject(result.stream, event.zone or event.line or "", event.type), at, event.state)


def _message(name: str, kind: str, fields: dict[str, Any], triggers: list[Trigger]) -> OutputMessage:
    body = compact_json({"id": name, "type": kind, **fields})
    return OutputMessage(name, fields["stream"], kind, body, tuple(triggers))


def compact_json(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


class SendFailed(Exception):
    """The endpoint did not take a message. The text has no part of the URL or the reply, which may hold a token."""

    def __init__(self, message: str, *, tries: int | None = None, wait_s: float = 0.0) -> None:
        super().__init__(message)
        self.tries = tries
        """After so many such failures the message is rejected. None where the message cannot be the cause."""
        self.wait_s = wait_s


class Sink(Protocol):
    """A connection to an output's endpoint."""

    @property
    def problem(self) -> str | None:
        """What is known to be wrong without sending anything."""

    async def run(self) -> None:
        """Holds the connection until it is cancelled."""

    async def send(self, message: OutputMessage) -> None:
        """Returns once the endpoint has taken it, or raises `SendFailed`."""


class ClosedSink:
    """Stands in for an endpoint whose URL cannot be unsealed. Its messages wait, as if it were down."""

    problem: str | None = wrong_key("outputs")

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def send(self, message: OutputMessage) -> None:
        raise SendFailed(wrong_key("outputs"))


def retry_pause_s(failures: int, chance: float) -> float:
    """After so many failures in a row. `chance`, from 0 to 1, keeps outputs from retrying in step."""
    return min(_FIRST_PAUSE_S * 2.0 ** min(failures - 1, 16), _LONGEST_PAUSE_S) * (1 + chance) / 2


def describe_failure(error: BaseException) -> str:
    """A network failure in our own words, because a library's may quote the URL."""
    cause: BaseException | None = error
    while cause is not None:
        match cause:
            case ssl.SSLCertVerificationError():
                return "its certificate is not trusted; check the host's name, or set DUALPLANE_TLS_CA"
            case ssl.SSLError() if not isinstance(cause, ssl.SSLWantReadError):
                return "TLS failed; check that the port speaks it"
            case socket.gaierror():
                return "its host's name is not known; check the URL"
            case TimeoutError():
                return f"it did not answer within {CALL_TIMEOUT_S:g} s; check that it runs"
            case ConnectionRefusedError():
                return "it refuses connections; check that it runs, and the port"
        cause = cause.__cause__ or cause.__context__
    return "the connection failed; check that it runs, and the URL"
