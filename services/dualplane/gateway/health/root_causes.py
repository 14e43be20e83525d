"""Says since when each problem has lasted, and leaves out the problems that another explains. Pure."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dualplane.gateway.health.services import NO_HISTORY_IS_STORED, NO_OUTPUT_IS_SENT
from dualplane.schemas.api import causes as c
from dualplane.schemas.api.status import Problem
from dualplane.schemas.names import tenant_of

_SLACK_S = 15.0
"""A symptom may be noticed this much earlier than its cause."""
_GAP_S = 5.0
"""A problem that is back within this time is the same problem."""
_FIRST_GAP_S = 30.0
"""What an earlier gateway knew is kept for as long as we may need to find it out again."""


class _Effects(NamedTuple):
    causes: frozenset[str]
    within_s: float = math.inf
    """A fault that the cluster works around explains only what began with it."""
    at_any_time: frozenset[str] = frozenset()
    """Symptoms that may show long before the cause does."""


_SLOW_OR_STOPPED = frozenset({c.NOT_RUNNING, c.STALLED, c.SLOWED, c.LATE, c.OVERLOAD})
_CUT_OFF = _SLOW_OR_STOPPED | {c.SOURCE, c.SPOOLING, c.UNPLACED}
_NO_BROKER = _CUT_OFF | {c.BROKER_LINK, c.BROKER_DEGRADED, c.UPKEEP, c.IDLE, c.OUTPUT}
_NO_STORE = frozenset({c.STORE_LINK, c.UPKEEP, c.UNPLACED})
_NO_NATS = _NO_STORE | {c.STORE_DOWN, c.SERVICE_DOWN, c.WORKER_DOWN}
_NO_DISK = _NO_BROKER | _NO_NATS | {c.BROKER_DOWN, c.NATS_DOWN, c.SERVICE_FAULT}

# Nearest causes first, so that each hands the streams that it hits on to a deeper one.
_EFFECTS = {
    c.KEY_LOST: _Effects(frozenset({c.SEALED})),
    c.WORKER_DOWN: _Effects(_SLOW_OR_STOPPED | {c.UNPLACED}, _SLACK_S),
    c.BROKER_LINK: _Effects(_CUT_OFF | {c.UPKEEP, c.OUTPUT}, _SLACK_S),
    c.BROKER_DEGRADED: _Effects(frozenset({c.BROKER_LINK, c.UPKEEP})),
    c.BROKER_ALARM: _Effects(_NO_BROKER),
    c.BROKER_DOWN: _Effects(_NO_BROKER),
    c.STORE_DOWN: _Effects(_NO_STORE),
    c.NATS_DOWN: _Effects(_NO_NATS),
    c.SERVICE_DISK_FULL: _Effects(frozenset({c.SERVICE_FAULT, c.SPOOLING}), 8 * _SLACK_S),
    # The broker may raise its alarm long before its statistics show us the disk.
    c.DISK_FULL: _Effects(_NO_DISK, at_any_time=frozenset({c.BROKER_ALARM})),
}

_STALE = "the cluster's management network is down, so these figures are old and nothing can be changed"
_NO_FRAMES = "the cluster takes no frames at the moment"
_FOR_EVERY_TENANT = {
    c.NATS_DOWN: _STALE,
    c.STORE_DOWN: "the cluster cannot store changes at the moment",
    c.BROKER_DOWN: _NO_FRAMES,
    c.BROKER_ALARM: _NO_FRAMES,
}
_OUTPUTS_WAIT = "the cluster sends no events at the moment, and they wait"
_HISTORY_WAITS = "the cluster stores no history at the moment, and what happens waits"
_FOR_THOSE_HIT = "a part of the cluster is out of order, and these streams suffer from it"


def root_causes(problems: Sequence[Problem]) -> list[Problem]:
    """Every problem must have its `since`. What was wrong before a fault began is not put down to it."""
    left = list(problems)
    for cause, effects in _EFFECTS.items():
        for root in [each for each in left if each.cause == cause]:
            symptoms = [each for each in left if _explains(root, effects, each)]
            streams = dict.fromkeys(stream for each in (root, *symptoms) for stream in each.streams)
            whole = root.model_copy(update={"streams": list(streams)})
            explained = set(map(id, symptoms))
            left = [whole if each is root else each for each in left if id(each) not in explained]
    return left


def for_tenant(problems: Sequence[Problem], tenant: str, *, has_outputs: bool = False) -> list[Problem]:
    """The tenant's own problems, and in plain words those of the cluster that hit it."""
    shown = []
    for problem in problems:
        streams = [stream for stream in problem.streams if tenant_of(stream) == tenant]
        if has_outputs and problem.tenant is None and NO_OUTPUT_IS_SENT in problem.message:
            shown.append(_reworded(problem, tenant, "outputs", _OUTPUTS_WAIT, []))
        if problem.tenant is None and NO_HISTORY_IS_STORED in problem.message:
            shown.append(_reworded(problem, tenant, "history", _HISTORY_WAITS, []))
        if problem.tenant == tenant:
            shown.append(problem)
        elif problem.tenant is None and (streams or problem.cause in _FOR_EVERY_TENANT):
            message = _FOR_EVERY_TENANT.get(problem.cause, _FOR_THOSE_HIT)
            if not any((each.subject, each.message) == ("cluster", message) for each in shown):
                shown.append(_reworded(problem, tenant, "cluster", message, streams))
    return root_causes(shown)


def _reworded(problem: Problem, tenant: str, subject: str, message: str, streams: list[str]) -> Problem:
    plain = {"subject": subject, "message": message, "fix": "tell the cluster's admin"}
    return problem.model_copy(update={"tenant": tenant, "streams": streams, **plain})


def _explains(root: Problem, effects: _Effects, other: Problem) -> bool:
    later_s = (other.since or 0.0) - (root.since or 0.0)
    return other.cause in effects.at_any_time or (
        other.cause in effects.causes and -_SLACK_S <= later_s <= effects.within_s
    )


class ProblemStartTimes:
    """When each problem began, in Unix time. A stream has its own, which stays when others join or leave."""

    def __init__(self, stored: Mapping[str, float], now: float) -> None:
        self.since = dict(stored)
        self._kept_until = dict.fromkeys(stored, now + _FIRST_GAP_S)

    def stamp(
        self, problems: Iterable[Problem], now: float, inactive_since: Mapping[str, float] | None = None
    ) -> list[Problem]:
        """`inactive_since` has the time of each stream that is idle or stalled."""
        stamped = []
        for problem in problems:
            keys = _keys(problem)
            own = inactive_since if inactive_since and problem.cause in (c.IDLE, c.STALLED) else {}
            for key, about in keys.items():
                self.since.setdefault(key, own.get(about) or problem.since or now)
                self._kept_until[key] = now + _GAP_S
            stamped.append(problem.model_copy(update={"since": min(self.since[key] for key in keys)}))
        self._kept_until = {key: until for key, until in self._kept_until.items() if until >= now}
        self.since = {key: self.since[key] for key in self._kept_until}
        return stamped


def _keys(problem: Problem) -> dict[str, str]:
    """The keys of its start times, each with the stream or subject that it is about."""
    if problem.cause == c.BROKER_ALARM:  # Of which one broker can have two.
        return {f"{problem.cause} {problem.message}": problem.subject}
    by_stream = problem.tenant is not None and problem.cause != c.SUBSCRIPTION
    return {f"{problem.cause} {about}": about for about in (by_stream and problem.streams) or [problem.subject]}
