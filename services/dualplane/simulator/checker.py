"""Judges what producers were told against what a subscriber saw. It shares no logic with the services."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Name(NamedTuple):
    stream: str
    run: str
    seq: int


class Seen(NamedTuple):
    name: Name
    status: str
    echo: object
    """Something in the result that only this frame could have caused."""
    track_ids: tuple[int, ...] = ()


@dataclass
class History:
    lossless: set[str] = field(default_factory=set)
    offered: dict[Name, tuple[str, object]] = field(default_factory=dict)
    """Each frame that a producer tried to send, with the status and the echo that running it gives."""
    accepted: set[Name] = field(default_factory=set)
    abandoned: set[tuple[str, str]] = field(default_factory=set)
    """Live runs whose producer died and whose queue then shed or lost frames. Nobody knows where they ended."""
    seen: list[Seen] = field(default_factory=list)

    def owed(self) -> list[Name]:
        """Accepted frames that have no outcome yet."""
        answered = {each.name for each in self.seen}
        last = {name[:2]: name.seq for name in sorted(answered)}
        return sorted(
            name
            for name in self.accepted - answered
            if name[:2] not in self.abandoned or name.seq < last.get(name[:2], -1)
        )


@dataclass(frozen=True)
class Verdict:
    lost: list[Name]
    repeated: list[Name]
    reordered: list[Name]
    wrong: list[str]

    @property
    def faults(self) -> list[str]:
        named = {"lost": self.lost, "repeated": self.repeated, "reordered": self.reordered}
        return [f"{len(names)} {what}, first {names[0]}" for what, names in named.items() if names] + self.wrong


def judge(history: History) -> Verdict:
    shed = [each.name for each in history.seen if each.status in ("late", "dropped")]
    return Verdict(
        lost=history.owed() + [name for name in shed if name.stream in history.lossless],
        repeated=[name for name, times in Counter(each.name for each in history.seen).items() if times > 1],
        reordered=_reordered(history),
        wrong=_wrong(history) + _reused_track_ids(history),
    )


def _reordered(history: History) -> list[Name]:
    highest: dict[tuple[str, str], int] = {}
    late_comers = []
    for name, *_ in history.seen:
        if name.seq < highest.get(name[:2], -1):
            late_comers.append(name)
        highest[name[:2]] = max(name.seq, highest.get(name[:2], -1))
    return late_comers


def _wrong(history: History) -> list[str]:
    faults = []
    for each in history.seen:
        if each.name not in history.offered:
            faults.append(f"{each.name} has an outcome, but was never sent")
        elif each.status not in ("late", "dropped") and (each.status, each.echo) != history.offered[each.name]:
            faults.append(f"{each.name} gave {(each.status, each.echo)}, not {history.offered[each.name]}")
    return faults


def _reused_track_ids(history: History) -> list[str]:
    """For a scene of one object: once it has had a new id, an earlier one never comes back."""
    ids_in_turn: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for each in history.seen:
        turns = ids_in_turn[each.name[:2]]
        if len(each.track_ids) == 1 and turns[-1:] != [*each.track_ids]:
            turns += each.track_ids
    return [f"{run} used a track id twice: {ids}" for run, ids in ids_in_turn.items() if len(set(ids)) < len(ids)]
