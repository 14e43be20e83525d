"""Says since when each problem has lasted. Pure."""

from collections.abc import Iterable, Mapping

from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem

_LULL_S = 5.0
"""A problem that is back within this time is the same problem."""
_FIRST_LULL_S = 30.0
"""What an earlier gateway knew is kept for as long as we may need to find it out again."""


class Onsets:
    """Unix times. A stream's is its own, so it stays when others join or leave its problem."""

    def __init__(self, stored: Mapping[str, float], now: float) -> None:
        self.since = dict(stored)
        self._kept_until = dict.fromkeys(stored, now + _FIRST_LULL_S)

    def stamp(
        self, problems: Iterable[Problem], now: float, still_since: Mapping[str, float] | None = None
    ) -> list[Problem]:
        """`still_since` has the time of each stream that stands still."""
        stamped = []
        for problem in problems:
            keys = _keys(problem)
            own = still_since if still_since and problem.cause in (causes.IDLE, causes.STALLED) else {}
            for key, about in keys.items():
                self.since.setdefault(key, own.get(about) or problem.since or now)
                self._kept_until[key] = now + _LULL_S
            stamped.append(problem.model_copy(update={"since": min(self.since[key] for key in keys)}))
        self._kept_until = {key: until for key, until in self._kept_until.items() if until >= now}
        self.since = {key: self.since[key] for key in self._kept_until}
        return stamped


def _keys(problem: Problem) -> dict[str, str]:
    """Each with what it is about."""
    if problem.cause == causes.BROKER_ALARM:  # Of which one broker can have two.
        return {f"{problem.cause} {problem.message}": problem.subject}
    by_stream = problem.tenant is not None and problem.cause != causes.SUBSCRIPTION
    return {f"{problem.cause} {about}": about for about in (by_stream and problem.streams) or [problem.subject]}
