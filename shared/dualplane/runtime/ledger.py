"""Turns the wire, which repeats and leaves gaps, into one outcome for every frame, in order. Pure."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dualplane.schemas.names import matches, tenant_of
from dualplane.schemas.records import RunPosition
from dualplane.schemas.results import DROPPED, SHED_BY_BROKER, Gap, Result, ResultBatch, RunNotice

MAX_GAP = 10_000_000
"""A longer gap is reported by its end only, or a producer that miscounts could keep a subscriber busy for years."""

STREAMS_REMEMBERED = 20_000
"""Nobody tells a subscriber that a stream was deleted, so it forgets the one that has been silent for longest."""

_RUNS_REMEMBERED = 64
_LEGS_REMEMBERED = 16
_RUNS_IN_CURSOR = 4
_MISSED = "this subscriber fell behind, and the broker shed the result"


@dataclass
class _Run:
    next_seq: int
    count: int | None = None
    resumed: bool = False
    """From a cursor. A later reader may have gone further and crashed, so it shows repeats but not gaps."""
    leg: int = 0
    earlier_legs: dict[int, int] = field(default_factory=dict)
    """The next `seq` of each, by its first. Their frames wait on a broker that the producer has left."""


class Ledger:
    """Its state moves on with each result that is taken from it, so a gap of any length costs no memory."""

    def __init__(self, pattern: str, cursor: Iterable[RunPosition] = ()) -> None:
        self._pattern = pattern
        self._runs = OrderedDict[str, dict[str, _Run]]()
        """For each stream, oldest first."""
        for position in cursor:
            runs = self._runs_of(position.stream)
            if position.run in runs:
                runs[position.run].earlier_legs[position.leg] = position.next_seq
            else:
                runs[position.run] = _Run(position.next_seq, resumed=True, leg=position.leg)

    def read(self, message: ResultBatch | RunNotice) -> Iterator[Result]:
        if isinstance(message, RunNotice):
            if matches(self._pattern, message.stream):
                self._note(message)
            return
        for outcome in message.outcomes:
            if outcome.stream in self._runs or matches(self._pattern, outcome.stream):
                yield from self._account(outcome)

    def cursor(self, tenant: str) -> list[RunPosition]:
        """The run that each stream is in, and the next few."""
        positions = []
        for stream, runs in self._runs.items():
            if tenant_of(stream) == tenant:
                known = list(runs.items())
                current = max((index for index, (_, run) in enumerate(known) if run.next_seq), default=0)
                positions += [
                    RunPosition(stream=stream, run=name, next_seq=next_seq, leg=leg)
                    for name, run in known[current : current + _RUNS_IN_CURSOR]
                    for leg, next_seq in ((run.leg, run.next_seq), *run.earlier_legs.items())
                ]
        return positions

    def _runs_of(self, stream: str) -> dict[str, _Run]:
        runs = self._runs.setdefault(stream, {})
        self._runs.move_to_end(stream)
        if len(self._runs) > STREAMS_REMEMBERED:
            self._runs.popitem(last=False)
        return runs

    def _note(self, notice: RunNotice) -> None:
        runs = self._runs_of(notice.stream)
        if notice.count is None:
            runs.setdefault(notice.run, _Run(next_seq=0))
            if len(runs) > _RUNS_REMEMBERED:
                self._forget_one(runs)
        elif notice.run in runs:
            runs[notice.run].count = notice.count

    def _account(self, outcome: Result | Gap) -> Iterator[Result]:
        stream, name = outcome.stream, outcome.run
        if isinstance(outcome, Gap):
            start = outcome.before if outcome.first is None else outcome.first
        else:
            start = outcome.seq
        leg = outcome.leg if isinstance(outcome, Result) else 0
        run = self._find(stream, name, start, leg)
        if isinstance(outcome, Result) and leg < run.leg:
            yield from _account_for_stranded(run, outcome)
            return
        if leg > run.leg:
            _begin_leg(run, leg)
        if run.resumed:
            run.next_seq, run.resumed = max(run.next_seq, start), False
        # The frame queue is first in, first out: once a run is answered, the runs before it are over.
        for earlier_name, earlier in self._runs[stream].items():
            if earlier is run:
                break
            if not earlier.resumed:
                yield from _drop(stream, earlier_name, earlier, earlier.count or 0, SHED_BY_BROKER)
        if isinstance(outcome, Gap):
            yield from _drop(stream, name, run, outcome.first or 0, _MISSED)
            yield from _drop(stream, name, run, outcome.before, outcome.reason)
        elif outcome.seq >= run.next_seq:
            yield from _drop(stream, name, run, outcome.seq, _MISSED)
            run.next_seq = outcome.seq + 1
            yield outcome

    def _find(self, stream: str, name: str, start: int, leg: int) -> _Run:
        runs = self._runs_of(stream)
        if name not in runs:
            # It opened before we subscribed: it is older than any that we saw open, and we owe nothing before `start`.
            if len(runs) >= _RUNS_REMEMBERED:
                self._forget_one(runs)
            begun = {known: run for known, run in runs.items() if run.next_seq}
            runs = self._runs[stream] = {**begun, name: _Run(start, leg=leg), **runs}
        return runs[name]

    @staticmethod
    def _forget_one(runs: dict[str, _Run]) -> None:
        """The oldest finished run; failing that the newest but one, never the run that is being answered."""
        begun = [name for name, run in runs.items() if run.next_seq]
        del runs[begun[0] if len(begun) > 1 else list(runs)[-2]]


def _begin_leg(run: _Run, leg: int) -> None:
    run.earlier_legs[run.leg] = run.next_seq
    if len(run.earlier_legs) > _LEGS_REMEMBERED:
        del run.earlier_legs[min(run.earlier_legs)]
    run.leg, run.next_seq = leg, max(run.next_seq, leg)


def _account_for_stranded(run: _Run, result: Result) -> Iterator[Result]:
    """The frame on which the producer changed brokers may come through both, and is the later leg's."""
    legs = run.earlier_legs
    end = min(leg for leg in (*legs, run.leg) if leg > result.leg)
    # A leg that is new to us starts after any frame that the one before it has shown.
    start = legs.get(result.leg, max([result.leg, *(legs[leg] for leg in legs if leg < result.leg)]))
    if start <= result.seq < end:
        legs[result.leg] = result.seq + 1
        yield result


def _drop(stream: str, name: str, run: _Run, before: int, reason: str) -> Iterator[Result]:
    for seq in range(max(run.next_seq, before - MAX_GAP), before):
        run.next_seq = seq + 1
        yield Result(stream=stream, run=name, seq=seq, status=DROPPED, reason=reason)
