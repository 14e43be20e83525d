"""Puts returned results back in order. Pure.

A quorum queue gives returned messages ahead of the others, but in the order in which they came back. So a reader
gathers all of them, with a wider prefetch if need be, and sorts their outcomes.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from dualplane.runtime.delivery.sequencer import ResultSequencer
from dualplane.schemas.limits import MIB
from dualplane.schemas.wire.results import Gap, Result, ResultBatch, RunNotice

MAX_WINDOW = 16_384
MAX_WINDOW_BYTES = 64 * MIB

_GROWTH = 4
_QUIET_S = 0.1
_MISCOUNTED_QUIET_S = 1.0
"""More came than the broker had counted, because another client still held them. Only silence says that all have."""
_PATIENCE_S = 5.0
"""Fewer came than it had counted. A reader that hears nothing for so long goes on with what it has."""


class Returned(NamedTuple):
    tag: int
    message: ResultBatch | RunNotice


class Part(NamedTuple):
    message: ResultBatch | RunNotice
    completes: int | None
    """The tag of the message of which this is the last part."""


class Window(NamedTuple):
    """What a reader knows of its consumer while it gathers."""

    prefetch: int
    held: int
    held_bytes: int
    to_come: int
    """How many of the messages that waited at the start have not arrived. Negative if more have."""
    quiet_s: float

    @property
    def wider(self) -> int:
        affordable = MAX_WINDOW_BYTES * self.held // max(self.held_bytes, 1)
        return min(self.prefetch * _GROWTH, MAX_WINDOW, affordable)


def next_step(window: Window) -> Literal["sort_all", "sort_some", "widen"] | float:
    """For a reader that holds only returned messages. A number is how many seconds to wait for more."""
    if window.held >= window.prefetch:
        if window.to_come == 0:
            return "sort_all"
        return "widen" if window.wider > window.prefetch else "sort_some"
    if window.to_come <= 0:
        enough_s = _MISCOUNTED_QUIET_S if window.to_come else _QUIET_S
        return "sort_all" if window.quiet_s >= enough_s else enough_s
    return "sort_some" if window.quiet_s >= _PATIENCE_S else _PATIENCE_S


class _Piece(NamedTuple):
    """One result with the gaps that lead up to it, or gaps alone."""

    tag: int
    outcomes: list[Result | Gap]

    @property
    def place(self) -> tuple[int, bool]:
        last = self.outcomes[-1]
        return (last.seq, True) if isinstance(last, Result) else (last.before, False)

    @property
    def captured_at(self) -> float | None:
        last = self.outcomes[-1]
        return last.captured_at if isinstance(last, Result) else None


def in_order(returned: Sequence[Returned], sequencer: ResultSequencer) -> list[Part]:
    """Notices first. Then each run by `seq`, a stream's runs by age, and streams side by side by time."""
    runs = defaultdict[tuple[str, str], list[_Piece]](list)
    whole: list[Returned] = []
    for tag, message in returned:
        pieces = list(_pieces(tag, message, sequencer)) if isinstance(message, ResultBatch) else []
        for piece in pieces:
            runs[piece.outcomes[0].stream, piece.outcomes[0].run].append(piece)
        if not pieces:
            whole.append(Returned(tag, message))

    def age(stream: str, run: str) -> tuple[int, float]:
        begun = sequencer.begun_runs(stream)
        times = (piece.captured_at for piece in runs.get((stream, run), ()) if piece.captured_at is not None)
        return begun.index(run) if run in begun else len(begun), min(times, default=math.inf)

    def turn(each: Returned) -> tuple[bool, tuple[int, float]]:
        notice = each.message
        if isinstance(notice, RunNotice):
            return notice.count is not None, age(notice.stream, notice.run)
        return False, (0, 0.0)

    streams = defaultdict[str, list[_Piece]](list)
    for stream, run in sorted(runs, key=lambda key: age(*key)):
        streams[stream] += sorted(runs[stream, run], key=lambda piece: piece.place)
    merged = list(heapq.merge(*streams.values(), key=lambda piece: piece.captured_at or 0.0))
    last_of = {piece.tag: piece for piece in merged}
    return [Part(message, tag) for tag, message in sorted(whole, key=turn)] + [
        Part(ResultBatch(outcomes=piece.outcomes), piece.tag if last_of[piece.tag] is piece else None)
        for piece in merged
    ]


def _pieces(tag: int, batch: ResultBatch, sequencer: ResultSequencer) -> Iterator[_Piece]:
    begun: dict[tuple[str, str], _Piece] = {}
    for outcome in batch.outcomes:
        if sequencer.is_for_us(outcome):
            begun.setdefault((outcome.stream, outcome.run), _Piece(tag, [])).outcomes.append(outcome)
            if isinstance(outcome, Result):
                yield begun.pop((outcome.stream, outcome.run))
    yield from begun.values()
