"""What an output sends for a batch of results. Pure."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dualplane.schemas.names import matches
from dualplane.schemas.records import OutputRecord
from dualplane.schemas.results import Result, ResultBatch

_MAX_RUNS = 10_000


@dataclass(frozen=True)
class Parcel:
    """One request, or one MQTT message."""

    id: str
    stream: str
    run: str
    position: tuple[int, int]
    """The frame's seq, and the event's place among that frame's."""
    type: str
    body: bytes


def parcels_of(batch: ResultBatch, output: OutputRecord) -> Iterator[Parcel]:
    spec = output.spec
    for result in batch.outcomes:
        if not isinstance(result, Result) or not matches(output.pattern, result.stream):
            continue
        wanted = [
            (index, each) for index, each in enumerate(result.events) if each.type in (spec.events or [each.type])
        ]
        if spec.send == "events":
            frame = result.model_dump(mode="json", include={"stream", "run", "seq", "captured_at"})
            for index, event in wanted:
                yield _parcel(result, index, event.type, frame | event.model_dump(mode="json", exclude_none=True))
        elif wanted or spec.wants_every_result:
            yield _parcel(result, -1, "result", result.model_dump(mode="json"))


def _parcel(result: Result, index: int, kind: str, fields: dict[str, Any]) -> Parcel:
    name = hashlib.sha256(json.dumps([result.stream, result.run, result.seq, index, kind]).encode()).hexdigest()[:32]
    body = json.dumps({"id": name, "type": kind, **fields}, separators=(",", ":")).encode()
    return Parcel(name, result.stream, result.run, (result.seq, index), kind, body)


class Watermarks:
    """How far each run has been dealt with. Skipped seqs are normal here: most frames have no event."""

    def __init__(self) -> None:
        self._marks: dict[tuple[str, str], tuple[int, int]] = {}

    def is_repeat(self, parcel: Parcel) -> bool:
        mark = self._marks.get((parcel.stream, parcel.run))
        return mark is not None and parcel.position <= mark

    def note(self, parcel: Parcel) -> None:
        self._marks.pop((parcel.stream, parcel.run), None)
        self._marks[parcel.stream, parcel.run] = parcel.position
        if len(self._marks) > _MAX_RUNS:
            del self._marks[next(iter(self._marks))]
