"""Puts returned results back in order: those that an earlier reader took and did not acknowledge. No I/O.

A quorum queue gives returned messages ahead of the others, but in the order in which they came back. So a reader
collects all of them, with a larger prefetch if need be, and sorts their outcomes.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from dualplane.runtime.delivery.sequencer import ResultSequencer
from dualplane.schemas.limits import MIB
from dualplane.schemas.wire.results import Gap, Result, ResultBatch, RunNotice

MAX_PREFETCH = 16_384
MAX_PREFETCH_BYTES = 64 * MIB

_PREFETCH_GROWTH = 4
_QUIET_S = 0.1
_MISCOUNTED_QUIET_S = 1.0
"""More came than the broker had counted, because another client still held them. Only silence says that all have."""
_GIVE_UP_S = 5.0
"""Fewer came than it had counted. A reader that hears nothing for so long goes on with what it has."""


class Returned(NamedTuple):
    """A message that the broker has delivered again, with its delivery tag."""

    tag: int
    message: ResultBatch | RunNotice


class Part(NamedTuple):
    """A piece of a returned message, to be read as a message of its own."""

    message: ResultBatch | RunNotice
    completes: int | None
    """The tag of the message of which this is the last part."""


class Progress(NamedTuple):
    """How far a reader has come with collecting the returned messages."""

    prefetch: int
    held: int
    held_bytes: int
    to_come: int
    """How many of the messages that waited at the start have not arrived. Negative if more have."""
    quiet_s: float

    @property
    def larger_prefetch(self) -> int:
        affordable = MAX_PREFETCH_BYTES * self.held // max(self.held_bytes, 1)
        return min(self.prefetch * _PREFETCH_GROWTH, MAX_PREFETCH, affordable)


def next_step(progress: Progress) -> Literal["sort_all", "sort_some", "raise_prefetch"] | float:
    """For a reader that holds only returned messages. A number is how many seconds to wait for more."""
    if progress.held >= progress.prefetch:
        if progress.to_come == 0:
            return "sort_all"
        return "raise_prefetch" if progress.larger_prefetch > progress.prefetch else "sort_some"
    if progress.to_come <= 0:
        enough_s = _MISCOUNTED_QUIET_S if progress.to_come else _QUIET_S
        return "sort_all" if progress.quiet_s >= enough_s else enough_s
    return "sort_some" if progress.quiet_s >= _GIVE_UP_S else _GIVE_UP_S


class _Piece(NamedTuple):
    """One result with the gaps that lead up to it, or gaps alone."""

    tag: int
    outcomes: list[Result | Gap]

    @property
    def position(self) -> tuple[int, bool]:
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

    def sort_key(each: Returned) -> tuple[bool, tuple[int, float]]:
        notice = each.message
        if isinstance(notice, RunNotice):
            return notice.count is not None, age(notice.stream, notice.run)
        return False, (0, 0.0)

    streams = defaultdict[str, list[_Piece]](list)
    for stream, run in sorted(runs, key=lambda key: age(*key)):
        streams[stream] += sorted(runs[stream, run], key=lambda piece: piece.position)
    merged = list(heapq.merge(*streams.values(), key=lambda piece: piece.captured_at or 0.0))
    last_of = {piece.tag: piece for piece in merged}
    return [Part(message, tag) for tag, message in sorted(whole, key=sort_key)] + [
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
