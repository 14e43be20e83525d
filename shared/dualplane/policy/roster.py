"""Who is alive, and what each last reported."""

import math
from dataclasses import dataclass
from functools import cached_property

from dualplane.schemas.control import Heartbeat, ModelReport, StreamReport

HEARTBEAT_PERIOD_S = 0.25
SILENCE_LIMIT_S = 1.25
GRACE_S = 4.0
"""After we start, or were cut off ourselves, the others get this long to be heard."""

SETTLE_S = 0.75
"""How long to listen before deciding, so that the first worker to be heard does not get everything."""

_DEAF_LIMIT_S = 1.0
_FORGET_S = 600.0


@dataclass(frozen=True)
class Member:
    heartbeat: Heartbeat
    heard_s: float
    former: tuple[str, int] | None = None
    """The host and pid that used this name before."""
    clashed_s: float = -math.inf

    @property
    def name(self) -> str:
        return self.heartbeat.name

    @property
    def has_twin(self) -> bool:
        """Two processes are taking turns under its name. After a restart, the former one does not come back."""
        return self.heard_s - self.clashed_s < SILENCE_LIMIT_S

    def heard_again(self, heartbeat: Heartbeat, now_s: float) -> "Member":
        before, now = (self.heartbeat.host, self.heartbeat.pid), (heartbeat.host, heartbeat.pid)
        if now == before:
            return Member(heartbeat, now_s, self.former, self.clashed_s)
        return Member(heartbeat, now_s, before, now_s if now == self.former else self.clashed_s)

    @cached_property
    def streams(self) -> dict[str, StreamReport]:
        return {report.stream: report for report in self.heartbeat.streams}

    @cached_property
    def models(self) -> dict[str, ModelReport]:
        return {report.identity: report for report in self.heartbeat.models}

    @property
    def device(self) -> str:
        return self.heartbeat.devices[0].name if self.heartbeat.devices else ""

    @property
    def slots(self) -> int:
        return max(1, sum(device.slots for device in self.heartbeat.devices))

    def runs(self, stream: str) -> bool:
        return stream in self.streams and self.streams[stream].state == "running"


class Roster:
    """Time here moves on only when our own heartbeat comes back to us.

    While it does not, the fault may be ours or the network's, and nobody's silence counts against them.
    """

    def __init__(self, own_role: str, own_name: str) -> None:
        self._own = (own_role, own_name)
        self._members: dict[tuple[str, str], Member] = {}
        self._service_s: dict[str, dict[str, float]] = {}
        self._echo_s: float | None = None
        self._listening_since_s = 0.0

    def hear(self, heartbeat: Heartbeat, now_s: float) -> None:
        if heartbeat.gone:
            self._members.pop((heartbeat.role, heartbeat.name), None)
            return
        known = self.find(heartbeat.role, heartbeat.name)
        member = known.heard_again(heartbeat, now_s) if known else Member(heartbeat, now_s)
        self._members[heartbeat.role, heartbeat.name] = member
        for model in heartbeat.models:
            if model.service_s is not None:
                self._service_s.setdefault(model.identity, {})[member.device] = model.service_s
        if (heartbeat.role, heartbeat.name) == self._own:
            if not self.hears_itself(now_s):
                self._listening_since_s = now_s
            self._echo_s = now_s
            self._members = {key: kept for key, kept in self._members.items() if now_s - kept.heard_s < _FORGET_S}

    def hears_itself(self, now_s: float) -> bool:
        return self._echo_s is not None and now_s - self._echo_s <= _DEAF_LIMIT_S

    def is_current(self, now_s: float) -> bool:
        """Whether it is fit to decide on."""
        return self.hears_itself(now_s) and self.listened_s >= SETTLE_S

    @property
    def listened_s(self) -> float:
        """For how long we have heard the network without a break."""
        return 0.0 if self._echo_s is None else self._echo_s - self._listening_since_s

    def members(self) -> list[Member]:
        """The silent ones too."""
        return [self._members[key] for key in sorted(self._members)]

    def find(self, role: str, name: str | None) -> Member | None:
        return self._members.get((role, name or ""))

    def is_heard(self, member: Member) -> bool:
        return (self._echo_s or 0.0) - member.heard_s <= SILENCE_LIMIT_S

    def alive(self, role: str) -> list[Member]:
        return [member for member in self.members() if member.heartbeat.role == role and self.is_heard(member)]

    def is_dead(self, role: str, name: str) -> bool:
        member = self.find(role, name)
        if member is not None and self.is_heard(member):
            return False
        heard_since_break = member is not None and member.heard_s >= self._listening_since_s
        return heard_since_break or self.listened_s > GRACE_S

    def none_left(self, role: str) -> bool:
        return self.listened_s > GRACE_S and not self.alive(role)

    def service_s(self, identity: str, worker: Member) -> float | None:
        """The worker's own measurement, else one from the same kind of device, else the slowest known."""
        if (own := worker.models.get(identity)) and own.service_s is not None:
            return own.service_s
        known = self.measurements(identity)
        return known.get(worker.device) or max(known.values(), default=None)

    def measurements(self, identity: str) -> dict[str, float]:
        """By device. They outlive the worker that made them, and the model's unloading."""
        return self._service_s.get(identity, {})
