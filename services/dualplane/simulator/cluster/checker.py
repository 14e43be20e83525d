"""Judges what producers were told against what a subscriber saw. It shares no logic with the services."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.schemas.wire.results import Event

_SHED = ("late", "dropped")
_TRACKER_MEMORY = 30
_MAY_FOLLOW = {"enter": (None, "leave"), "dwell": ("enter",), "leave": ("enter", "dwell")}


class FrameId(NamedTuple):
    """What names one frame."""

    stream: str
    run: str
    seq: int


class SeenResult(NamedTuple):
    """A result that the subscriber got."""

    name: FrameId
    status: str
    echo: object
    """Something in the result that only this frame could have caused."""
    track_ids: tuple[int, ...] = ()
    events: tuple[Event, ...] = ()
    captured_at: float | None = None
    leg: int = 0
    """The `seq` from which on its run went through this frame's broker."""


class Occurrence(NamedTuple):
    """An event, without what names its stream and run."""

    seq: int
    event: Event


class RecordingSpec(NamedTuple):
    """A lossless recording. Its frames echo the numbers of its pictures."""

    pictures: int
    longest_step: int


@dataclass
class History:
    """What was sent and what was seen in one run."""

    lossless: set[str] = field(default_factory=set)
    offered: dict[FrameId, tuple[str, object]] = field(default_factory=dict)
    """Each frame that a producer tried to send, with the status and the echo that running it gives."""
    accepted: set[FrameId] = field(default_factory=set)
    abandoned: set[tuple[str, str]] = field(default_factory=set)
    """Live runs whose producer died and whose queue then shed or lost frames. Nobody knows where they ended."""
    seen: list[SeenResult] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)
    """How much had been seen when each reader began, after the crash of the one before."""
    recordings: dict[str, RecordingSpec | None] = field(default_factory=dict)
    """Streams that an ingest service plays. None for one that loops."""
    undisturbed: dict[str, list[Occurrence]] = field(default_factory=dict)
    """For lossless streams, the events that their frames give when nothing goes wrong."""
    closings: list[SeenResult] = field(default_factory=list)
    """The results that ended the visits of deleted streams."""
    pictures: dict[str, int | None] = field(default_factory=dict)
    """What each event's picture echoes. None if no broker had it when the event was first seen."""
    deleted: set[str] = field(default_factory=set)
    has_two_brokers: bool = False
    recovered: dict[FrameId, tuple[Event, ...]] = field(default_factory=dict)
    """The events that came after their frame's outcome, because they had waited on one of the two."""
    has_double_failure: bool = False
    """One of the two failed, and a process or a broker besides. The latest tracks may be out of reach."""

    def of(self, stream: str) -> list[SeenResult]:
        return [each for each in self.in_order() if each.name.stream == stream]

    def in_order(self) -> list[SeenResult]:
        """As they were seen. What waited on one of two brokers came late, and is put back where it belongs."""
        if not self.has_two_brokers:
            return self.seen
        began_at: dict[tuple[str, str], float] = {}
        for each in self.seen:
            if each.captured_at is not None:
                began_at.setdefault(each.name[:2], each.captured_at)
        seen = [each._replace(events=each.events + self.recovered.get(each.name, ())) for each in self.seen]
        return sorted(seen, key=lambda each: (began_at.get(each.name[:2], 0.0), each.name))

    def owed(self) -> list[FrameId]:
        """Frames that have no outcome yet, though they were accepted or a later one of a recording has."""
        answered = {each.name for each in self.seen}
        last = {name[:2]: name.seq for name in sorted(answered)}
        played = {FrameId(*run, seq) for run, end in last.items() if run[0] in self.recordings for seq in range(end)}
        return sorted(
            name
            for name in (self.accepted | played) - answered
            if (name[:2] not in self.abandoned or name.seq < last.get(name[:2], -1)) and not self._fell_between(name)
        )

    def is_beyond_reader(self, stream: str) -> bool:
        """Whether it is live, and a new reader could not know what a failed broker still held of it."""
        return self.has_double_failure and len(self.readers) > 1 and stream not in self.lossless

    def _fell_between(self, name: FrameId) -> bool:
        """Whether it is a live frame just after a crashed reader's last one. The next reader cannot see that gap."""
        if name.stream in self.lossless:
            return False
        if self.is_beyond_reader(name.stream):
            return True
        run = [(index, each.name.seq) for index, each in enumerate(self.seen) if each.name[:2] == name[:2]]
        before = max((index for index, seq in run if seq < name.seq), default=None)
        after = min((index for index, seq in run if seq > name.seq), default=len(self.seen))
        return before is not None and any(before < start <= after for start in self.readers)

    def has_ended(self, stream: str) -> bool:
        """Whether a recording's last picture has its result."""
        footage, pictures = self.recordings[stream], _pictures(self.of(stream))
        return footage is not None and footage.pictures - 1 in pictures


@dataclass(frozen=True)
class Verdict:
    """The promises that a run broke."""

    lost: list[FrameId]
    repeated: list[FrameId]
    reordered: list[FrameId]
    wrong: list[str]
    events_lost: list[str]
    events_repeated: list[str]

    @property
    def faults(self) -> list[str]:
        named = {what.replace("_", " "): names for what, names in vars(self).items() if what != "wrong"}
        return [f"{len(names)} {what}, first {names[0]}" for what, names in named.items() if names] + self.wrong


def judge(history: History) -> Verdict:
    shed = [each.name for each in history.seen if each.status in _SHED]
    events_lost, events_repeated = ([], []) if history.has_double_failure else _judge_events(history)
    reused = [] if history.has_double_failure else _reused_track_ids(history)
    return Verdict(
        lost=history.owed() + [name for name in shed if name.stream in history.lossless],
        repeated=[name for name, times in Counter(each.name for each in history.seen).items() if times > 1],
        reordered=_reordered(history),
        wrong=_wrong(history) + _playback_errors(history) + _picture_errors(history) + reused,
        events_lost=events_lost,
        events_repeated=events_repeated,
    )


def occurrences(seen: Iterable[SeenResult]) -> list[Occurrence]:
    unnamed = {"id": None, "picture": None}
    return [Occurrence(each.name.seq, event.model_copy(update=unnamed)) for each in seen for event in each.events]


def _reordered(history: History) -> list[FrameId]:
    """A lossless run that changes brokers keeps its order only within each leg."""
    highest: dict[tuple[str, str, int], int] = {}
    reordered = []
    for each in history.seen:
        name = each.name
        key = (name.stream, name.run, each.leg if name.stream in history.lossless else 0)
        if name.seq < highest.get(key, -1) and not history.is_beyond_reader(name.stream):
            reordered.append(name)
        highest[key] = max(name.seq, highest.get(key, -1))
    return reordered


def _wrong(history: History) -> list[str]:
    faults = []
    for each in history.seen:
        if each.name.stream in history.recordings:
            continue
        if each.name not in history.offered:
            faults.append(f"{each.name} has an outcome, but was never sent")
        elif each.status not in _SHED and (each.status, each.echo) != history.offered[each.name]:
            faults.append(f"{each.name} gave {(each.status, each.echo)}, not {history.offered[each.name]}")
    return faults


def _playback_errors(history: History) -> list[str]:
    """A recording has one run, in which no picture comes twice and none that is due is left out."""
    faults = []
    for stream, footage in history.recordings.items():
        seen = history.of(stream)
        if len(runs := {each.name.run for each in seen}) > 1:
            faults.append(f"{stream} started over: it has {len(runs)} runs")
        elif footage:
            steps = itertools.pairwise([-1, *_pictures(seen)])
            jumps = [step for step in steps if not 0 < step[1] - step[0] <= footage.longest_step]
            faults += [f"{stream} went from picture {before} to {after}" for before, after in jumps]
    return faults


def _picture_errors(history: History) -> list[str]:
    """A picture is published before its event, and shows that event's frame, even if a later result carries it."""
    faults = [f"the picture {name} came after its event" for name, echo in history.pictures.items() if echo is None]
    echoes = {each.name: each.echo for each in history.seen if each.status == "ok"}
    for each in history.in_order() if history.pictures else ():
        for event in each.events:
            own = each.name if event.seq is None else each.name._replace(seq=event.seq)
            if own in echoes and (shown := history.pictures.get(event.picture or "")) != echoes[own]:
                faults.append(f"{event.type} at {own} has the picture {shown}, not {echoes[own]}")
    return faults


def _pictures(seen: Iterable[SeenResult]) -> list[int]:
    return [each.echo for each in seen if isinstance(each.echo, int)]


def _reused_track_ids(history: History) -> list[str]:
    """For a scene of one object: once it has had a new id, an earlier one never comes back.

    A live stream that dropped frames may lose the object, and soon find it again with the track that it had.
    """
    sightings: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    faults, tracked = [], [each for each in history.in_order() if len(each.track_ids) == 1]
    for name, track_id in ((each.name, each.track_ids[0]) for each in tracked):
        earlier, memory = sightings[name[:2]], 1 if name.stream in history.lossless else _TRACKER_MEMORY
        if track_id not in earlier[-memory:] and track_id in earlier:
            faults.append(f"{name} used a track id twice: {track_id}")
        earlier.append(track_id)
    return faults


def _judge_events(history: History) -> tuple[list[str], list[str]]:
    """Those that are missing, and those that are too many. An event that differs counts as both."""
    lost, repeated = _unpaired(history)
    ids = Counter(event.id for each in (*history.in_order(), *history.closings) for event in each.events)
    repeated += [f"the id {name}" for name, times in ids.items() if times > 1]
    for stream, expected in history.undisturbed.items():
        due, given = Counter(expected), Counter(occurrences(history.of(stream)))
        lost += [f"{stream} {each}" for each in (due - given).elements()]
        repeated += [f"{stream} {each}" for each in (given - due).elements()]
    return lost, repeated


def _unpaired(history: History) -> tuple[list[str], list[str]]:
    """A visit is an `enter`, at most one `dwell`, and a `leave`. An object's crossings of a line alternate."""
    repeated: list[str] = []
    visits: dict[tuple[str, str, int | None], str] = {}
    directions: dict[tuple[str, str, int | None], str | None] = {}
    for each in (*history.in_order(), *history.closings):
        for event in each.events:
            key = (each.name.stream, event.zone or event.line or "", event.track_id)
            if event.type == "cross":
                is_due, directions[key] = directions.get(key) != event.direction, event.direction
            elif event.zone:
                is_due, visits[key] = visits.get(key) in _MAY_FOLLOW[event.type], event.type
            else:
                continue
            if not is_due:
                repeated.append(f"{event.type} of {key} at {each.name}")
    lost = [f"leave of {key}" for key, last in visits.items() if last != "leave" and key[0] in history.deleted]
    return lost, repeated
