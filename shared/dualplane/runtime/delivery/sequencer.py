"""The broker can repeat, skip and reorder results. This removes repeats, and reports skipped frames. No I/O.

A hole is a range of frames that a reader has passed without an outcome. For runs and legs, see `producer.py`.
"""

from bisect import insort
from collections import OrderedDict, defaultdict
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dualplane.schemas.api.bodies import MAX_CURSOR_POSITIONS
from dualplane.schemas.names import matches, tenant_of
from dualplane.schemas.records.cluster import MAX_CURSOR_HOLES, Hole, RunPosition
from dualplane.schemas.wire.results import (
    DROPPED,
    RECOVERED,
    SHED_BY_BROKER,
    SKIPPED,
    SUBSCRIPTION_FULL,
    WITHHELD,
    Gap,
    Result,
    ResultBatch,
    RunNotice,
    with_event_ids,
)

MAX_GAP = 10_000_000
"""A longer gap is reported by its end only, or a producer that miscounts could keep a subscriber busy for years."""

_HOLES_REMEMBERED = 1024

Arrival = Literal["first", "sorted", "unsorted"]
"""Delivered for the first time; or again, in order with all else that was returned; or again, in any order."""

STREAMS_REMEMBERED = 20_000
"""Nobody tells a subscriber that a stream was deleted, so it forgets the one that has been silent for longest."""

_RUNS_REMEMBERED = 64
_RUNS_IN_CURSOR = 4
_EVENTFUL_REMEMBERED = 64
_MISSED = "this subscriber fell behind, and the broker shed the result"
_WAITED = "these events waited on a broker that had failed"
_NEVER_SENT = (SKIPPED, WITHHELD)
"""No result can turn up for a frame in such a gap."""


class Holes:
    """One run's holes, in order. One with a reason is to be reported as dropped, unless its results still come."""

    def __init__(self, holes: Iterable[Hole] = ()) -> None:
        self._holes: list[Hole] = []
        for hole in holes:
            self.add(*hole)

    @property
    def has_drops(self) -> bool:
        return any(hole.reason for hole in self._holes)

    def overlap(self, first: int, before: int) -> bool:
        return any(hole.first < before and first < hole.before for hole in self._holes)

    def add(self, first: int, before: int, reason: str | None = None) -> None:
        if first < before:
            self.remove(first, before)
            insort(self._holes, Hole(first, before, reason))
            self._holes = self.at_most(_HOLES_REMEMBERED)

    def remove(self, first: int, before: int) -> list[Hole]:
        """Returns what it took out."""
        kept: list[Hole] = []
        removed: list[Hole] = []
        for hole in self._holes:
            if hole.before <= first or before <= hole.first:
                kept.append(hole)
                continue
            removed.append(hole._replace(first=max(hole.first, first), before=min(hole.before, before)))
            ends = hole._replace(before=first), hole._replace(first=before)
            kept += [end for end in ends if end.first < end.before]
        self._holes = kept
        return removed

    def explain(self, first: int | None, before: int, reason: str) -> None:
        """Gives a gap's reason to the holes in it. Without `first`, only to those known to be lost."""
        if (first or 0) < before:
            for hole in self.remove(first or 0, before):
                self.add(hole.first, hole.before, reason if first is not None or hole.reason else None)

    def take_drops(self, first: int, before: int) -> Iterator[tuple[int, str]]:
        """Each `seq` in the range that has a reason. It leaves the holes as it is taken."""
        for hole in [*self._holes]:
            if hole.reason:
                start, end = max(hole.first, first), min(hole.before, before)
                for seq in range(max(start, end - MAX_GAP), end):
                    self.remove(start, seq + 1)
                    yield seq, hole.reason

    def at_most(self, count: int) -> list[Hole]:
        """The oldest are joined into one, which may repeat a result but loses none."""
        if (excess := len(self._holes) - count) <= 0:
            return [*self._holes]
        return [Hole(self._holes[0].first, self._holes[excess].before), *self._holes[excess + 1 :]]


@dataclass
class _RunProgress:
    """How far a reader has come in one run."""

    stream: str
    name: str
    next_seq: int = 0
    """Each frame below it has had its outcome, or is in a hole."""
    holes: Holes = field(default_factory=Holes)
    leg: int = 0
    count: int | None = None
    is_ours: bool = False
    """No earlier reader can have taken its results from `next_seq` on, so whatever is missing there was lost."""
    is_seen_here: bool = False
    """This reader has seen it come as far as `next_seq`. A cursor does not count: a later reader may have gone on."""
    is_ordered: bool = False
    """Its notice came in order, so the runs that follow it in the sequencer are later ones."""
    eventful: dict[Hashable, list[int]] = field(default_factory=dict)
    """For each queue that has fed it, the highest `seq`s that came from there with events, in order."""


class ResultSequencer:
    """Turns the messages of results queues into exactly one outcome for each frame.

    Its state moves on with each result that is taken from it, so a gap of any length costs no memory.
    """

    def __init__(self, pattern: str, cursor: Iterable[RunPosition] = (), *, durable: str | None = None) -> None:
        """`durable` is the name of a durable subscription's queue, which is the same in every tenant."""
        self._pattern = pattern
        self._durable = durable
        self._runs = OrderedDict[str, dict[str, _RunProgress]]()
        """For each stream, oldest first."""
        self._caught_up: set[Hashable] = set()
        """The queues in which nothing is left of what earlier readers had taken."""
        self._unreported: defaultdict[Hashable, dict[tuple[str, str], _RunProgress]] = defaultdict(dict)
        """By queue, the runs with drops that wait until it is certain that no result comes for them."""
        self.resume(cursor)

    def resume(self, cursor: Iterable[RunPosition]) -> None:
        """In a cursor without holes, the frames between a run's legs wait on another broker."""
        positions = defaultdict[tuple[str, str], list[RunPosition]](list)
        for position in cursor:
            positions[position.stream, position.run].append(position)
        for (stream, name), legs in positions.items():
            run = _RunProgress(stream, name)
            for position in sorted(legs, key=lambda each: each.leg):
                for hole in [Hole(run.next_seq, position.leg)] if position.holes is None else position.holes:
                    run.holes.add(*hole)
                run.leg, run.next_seq = position.leg, max(run.next_seq, position.next_seq)
            self._runs_of(stream).setdefault(name, run)

    def cursor(self, tenant: str) -> list[RunPosition]:
        """Each stream's last few runs. What it leaves out may be repeated, but is not lost."""
        positions = [
            RunPosition(
                stream=stream,
                run=run.name,
                next_seq=run.next_seq,
                leg=run.leg,
                holes=run.holes.at_most(MAX_CURSOR_HOLES),
            )
            for stream, runs in self._runs.items()
            if tenant_of(stream) == tenant
            for run in [run for run in runs.values() if run.next_seq][-_RUNS_IN_CURSOR:]
        ]
        return positions[-MAX_CURSOR_POSITIONS:]

    def read(
        self, message: ResultBatch | RunNotice, arrival: Arrival = "first", queue: Hashable = None
    ) -> Iterator[Result]:
        """`queue` tells apart the queues that feed this sequencer, each of which has an order of its own."""
        if arrival == "first":
            yield from self.catch_up(queue)
        is_ours = queue in self._caught_up or not self._durable
        if isinstance(message, RunNotice):
            self._read_notice(message, is_ordered=arrival == "first")
            return
        for index, outcome in enumerate(message.outcomes):
            if not self.is_for_us(outcome):
                continue
            run = self._find(outcome.stream, outcome.run)
            leg = outcome.leg if isinstance(outcome, Result) else _leg_of(outcome, message.outcomes[index:], run)
            if leg > run.leg:  # It comes through another broker, where an earlier reader may have gone further.
                run.leg = leg
                if self._durable:
                    run.is_ours = run.is_seen_here = False
            advances = _end(outcome) >= run.next_seq
            if advances and arrival != "unsorted":
                yield from self._end_runs_before(run, arrival, queue)
            run.eventful.setdefault(queue, [])
            is_new = yield from _apply_outcome(run, outcome, leg, arrival)
            if isinstance(outcome, Result) and outcome.events:
                yield from _recover_events(run, outcome, queue, is_new=is_new)
            run.is_ours |= is_ours and advances
            run.is_seen_here |= advances
            if arrival == "unsorted" and run.holes.has_drops:
                self._unreported[queue][run.stream, run.name] = run

    def catch_up(self, queue: Hashable = None) -> Iterator[Result]:
        """For when every returned message of the queue has been read."""
        self._caught_up.add(queue)
        for run in self._unreported.pop(queue, {}).values():
            yield from _drops(run, 0, run.next_seq)

    def follows_on(self, message: ResultBatch | RunNotice) -> bool:
        """Whether a returned message can be read now, whatever else was returned: it only repeats or continues."""
        if isinstance(message, RunNotice):
            return not self.wants(message.stream) or message.run in self._runs.get(message.stream, ())
        next_seqs: dict[str, int] = {}
        for outcome in message.outcomes:
            if self.is_for_us(outcome):
                if self.begun_runs(outcome.stream)[-1:] != [outcome.run]:
                    return False
                run, end = self._runs[outcome.stream][outcome.run], _end(outcome)
                next_seq, is_result = next_seqs.get(run.stream, run.next_seq), isinstance(outcome, Result)
                if end > next_seq or run.holes.has_drops or run.holes.overlap(_start(outcome), end + is_result):
                    return False
                next_seqs[run.stream] = max(next_seq, end + is_result)
        return True

    def is_for_us(self, outcome: Result | Gap) -> bool:
        """A gap may be about another queue on the same route."""
        if isinstance(outcome, Gap) and outcome.reason == SUBSCRIPTION_FULL:
            is_named = not outcome.queues or self._durable in outcome.queues
            return bool(self._durable) and is_named and self.wants(outcome.stream)
        return self.wants(outcome.stream)

    def wants(self, stream: str) -> bool:
        return stream in self._runs or matches(self._pattern, stream)

    def begun_runs(self, stream: str) -> list[str]:
        """Those that have had an outcome, oldest first."""
        return [name for name, run in self._runs.get(stream, {}).items() if run.next_seq]

    def _runs_of(self, stream: str) -> dict[str, _RunProgress]:
        runs = self._runs.setdefault(stream, {})
        self._runs.move_to_end(stream)
        if len(self._runs) > STREAMS_REMEMBERED:
            self._runs.popitem(last=False)
        return runs

    def _read_notice(self, notice: RunNotice, *, is_ordered: bool) -> None:
        if not self.wants(notice.stream):
            return
        runs = self._runs_of(notice.stream)
        if notice.count is None:
            # A producer may repeat the notice, after results that an earlier reader has had.
            run = _RunProgress(
                notice.stream, notice.run, is_ours=not self._durable, is_seen_here=True, is_ordered=is_ordered
            )
            runs.setdefault(notice.run, run)
            if len(runs) > _RUNS_REMEMBERED:
                _forget_one(runs)
        elif notice.run in runs:
            runs[notice.run].count = notice.count

    def _find(self, stream: str, name: str) -> _RunProgress:
        runs = self._runs_of(stream)
        if name not in runs:
            # It opened before we subscribed, so it is older than any that we saw open.
            if len(runs) >= _RUNS_REMEMBERED:
                _forget_one(runs)
            begun = {known: run for known, run in runs.items() if run.next_seq}
            runs = self._runs[stream] = {**begun, name: _RunProgress(stream, name), **runs}
        return runs[name]

    def _end_runs_before(self, run: _RunProgress, arrival: Arrival, queue: Hashable) -> Iterator[Result]:
        """The frame queue is first in, first out: once a run is answered, the closed runs before it are over."""
        for earlier in self._runs[run.stream].values():
            if earlier is run:
                return
            if earlier.count and (earlier.is_ours if earlier.next_seq else earlier.is_ordered and arrival == "first"):
                earlier.holes.add(earlier.next_seq, earlier.count, SHED_BY_BROKER)
                earlier.next_seq = max(earlier.next_seq, earlier.count)
                earlier.eventful.setdefault(queue, [])
                yield from _drops(earlier, 0, earlier.count)


def _apply_outcome(
    run: _RunProgress, outcome: Result | Gap, leg: int, arrival: Arrival
) -> Generator[Result, None, bool]:
    """Returns whether it gave the outcome itself."""
    passed, end = run.next_seq, _end(outcome)
    if end > passed:
        own_from = min(max(passed, leg), end)  # The frames of earlier legs wait on another broker.
        run.holes.add(passed, own_from)
        is_lost = run.is_ours or (run.is_seen_here and isinstance(outcome, Gap) and outcome.first is None)
        run.holes.add(own_from, end, _MISSED if is_lost else None)
        run.next_seq = end
    # What a worker repeats of the leg that it is on was an earlier reader's, or is from before we subscribed.
    open_from = passed if arrival == "first" and leg == run.leg else 0
    if isinstance(outcome, Gap):
        first = None if outcome.first is None else max(outcome.first, open_from)
        run.holes.explain(first, end, outcome.reason)
        if arrival == "unsorted" and first is not None and outcome.reason in _NEVER_SENT:
            yield from _drops(run, first, end)
    if arrival != "unsorted":
        yield from _drops(run, leg, end)
    if isinstance(outcome, Result):
        is_new = end == run.next_seq or (end >= open_from and run.holes.remove(end, end + 1))
        run.next_seq = max(run.next_seq, end + 1)
        if is_new:
            yield with_event_ids(outcome)
            return True
    return False


def _recover_events(run: _RunProgress, result: Result, queue: Hashable, *, is_new: bool) -> Iterator[Result]:
    """A live run does not wait for a failed broker, so its frames there have had their outcomes when it returns.

    Their events then come under a name of their own, which no program takes for a repeat.
    """
    seqs = run.eventful[queue]
    is_forgotten = len(seqs) == _EVENTFUL_REMEMBERED and result.seq < seqs[0]
    if is_forgotten or any(result.seq in each for each in run.eventful.values()):
        return
    insort(seqs, result.seq)
    del seqs[:-_EVENTFUL_REMEMBERED]
    if not is_new and len(run.eventful) > 1 and not run.leg:  # With legs it is lossless, and keeps holes for them.
        update = {"run": f"{run.name}-{RECOVERED}", "status": RECOVERED, "reason": _WAITED}
        yield with_event_ids(result).model_copy(update=update)


def _drops(run: _RunProgress, first: int, before: int) -> Iterator[Result]:
    for seq, reason in run.holes.take_drops(first, before):
        yield Result(stream=run.stream, run=run.name, seq=seq, status=DROPPED, reason=reason)


def _start(outcome: Result | Gap) -> int:
    return outcome.first if isinstance(outcome, Gap) and outcome.first is not None else _end(outcome)


def _end(outcome: Result | Gap) -> int:
    return outcome.before if isinstance(outcome, Gap) else outcome.seq


def _leg_of(gap: Gap, following: Sequence[Result | Gap], run: _RunProgress) -> int:
    """A gap does not say. It came through the same broker as the result that it is sent with."""
    for outcome in following:
        if isinstance(outcome, Result) and (outcome.stream, outcome.run) == (gap.stream, gap.run):
            return outcome.leg
    return min(run.leg, _start(gap))


def _forget_one(runs: dict[str, _RunProgress]) -> None:
    """The oldest finished run; failing that the newest but one, never the run that is being answered."""
    begun = [name for name, run in runs.items() if run.next_seq]
    del runs[begun[0] if len(begun) > 1 else list(runs)[-2]]
