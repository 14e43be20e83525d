"""The frames of one run that a subscriber has passed without an outcome. Pure."""

from bisect import insort
from collections.abc import Iterable, Iterator

from dualplane.schemas.records.cluster import Hole

MAX_GAP = 10_000_000
"""A longer gap is reported by its end only, or a producer that miscounts could keep a subscriber busy for years."""

_HOLES_REMEMBERED = 1024


class Holes:
    """Ranges of `seq`, in order. One with a reason is to be reported as dropped, unless its results still come."""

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
