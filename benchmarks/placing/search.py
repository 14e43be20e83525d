"""The search for the most streams that are held: steps until it is bracketed, and then bisection."""

from dataclasses import dataclass, field
from typing import NamedTuple

_STEP = 1.22
_RESOLUTION = 0.05


class Trial(NamedTuple):
    streams: int
    held: bool
    p99_ms: int | None = None
    failure: str | None = None
    moves: int = 0


@dataclass
class Search:
    first: int
    trials: list[Trial] = field(default_factory=list)

    @property
    def held(self) -> int:
        return max((trial.streams for trial in self.trials if trial.held), default=0)

    def next_streams(self) -> int | None:
        """None once the most that held and the fewest that failed are neighbours, or within 5%."""
        failed = min((trial.streams for trial in self.trials if not trial.held), default=None)
        if failed is None:
            return max(self.first, round(_STEP * self.held), self.held + 1)
        if failed - self.held <= max(1, round(_RESOLUTION * self.held)):
            return None
        return (self.held + failed) // 2 if self.held else int(failed / _STEP)
