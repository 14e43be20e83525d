"""Which services are alive, and what each said in its last heartbeat."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from dualplane.schemas.control.heartbeat import DeviceReport, Heartbeat, ModelReport, StreamReport
from dualplane.schemas.records.cluster import ProfileRecord

HEARTBEAT_PERIOD_S = 0.25
"""While anything changes."""
OVERDUE_LIMIT_S = 1.0
"""A service is dead when its heartbeat is this late."""
SILENCE_LIMIT_S = HEARTBEAT_PERIOD_S + OVERDUE_LIMIT_S
GRACE_S = 4.0
"""After we start, or were cut off ourselves, the others get this long to be heard."""

SETTLE_S = 0.75
"""How long to listen before deciding, so that the first worker to be heard does not get everything."""

_STEADY_PERIOD_S = 0.5
_LONGEST_PERIOD_S = 1.0
_SLOWER_ROLES = ("history", "ingest", "migrator", "outputs", "predictor")
_CUT_OFF_LIMIT_S = 1.0
_VERDICT_DELAY_S = 0.01
_FORGET_S = 600.0
_UNKNOWN_DEVICE = DeviceReport(id="cpu", name="", slots=1)


def steady_period_s(role: str, *, has_streams: bool = False) -> float:
    """Between heartbeats while nothing changes. It is longer for those whose death moves no stream."""
    is_slower = role in _SLOWER_ROLES and not has_streams
    return _LONGEST_PERIOD_S if is_slower else _STEADY_PERIOD_S


@dataclass(frozen=True)
class Member:
    """One service, as its last heartbeat describes it."""

    heartbeat: Heartbeat
    heard_s: float
    former: tuple[str, int] | None = None
    """The host and pid that used this name before."""
    clashed_s: float = -math.inf
    restarted_s: float = -math.inf

    @property
    def name(self) -> str:
        return self.heartbeat.name

    @property
    def silence_limit_s(self) -> float:
        return self.heartbeat.period_s + OVERDUE_LIMIT_S

    @property
    def has_name_clash(self) -> bool:
        """Two processes send heartbeats under its name. After a restart, the former one does not come back."""
        return self.heard_s - self.clashed_s < self.silence_limit_s

    @property
    def has_just_restarted(self) -> bool:
        return self.heard_s - self.restarted_s < 2 * HEARTBEAT_PERIOD_S and not self.has_name_clash

    def heard_again(self, heartbeat: Heartbeat, now_s: float) -> "Member":
        before, now = (self.heartbeat.host, self.heartbeat.pid), (heartbeat.host, heartbeat.pid)
        if now == before:
            return Member(heartbeat, now_s, self.former, self.clashed_s, self.restarted_s)
        return Member(heartbeat, now_s, before, now_s if now == self.former else self.clashed_s, now_s)

    @cached_property
    def streams(self) -> dict[str, StreamReport]:
        return {report.stream: report for report in self.heartbeat.streams}

    @cached_property
    def models(self) -> dict[str, ModelReport]:
        return {report.identity: report for report in self.heartbeat.models}

    @cached_property
    def load_failures(self) -> dict[str, str | None]:
        """The reasons, by the model's identity."""
        return {report.identity: report.reason for report in self.heartbeat.models if report.state == "failed"}

    @cached_property
    def devices(self) -> list[DeviceReport]:
        """Its working devices. The list is never empty."""
        working = [device for device in self.heartbeat.devices if device.slots > 0 and not device.fault]
        return working or [_UNKNOWN_DEVICE]

    @cached_property
    def device(self) -> str:
        """Equal for workers whose slots are equally fast on average: the same kinds of device, in the same numbers."""
        slots = Counter[str]()
        for device in self.heartbeat.devices:
            slots[device.name] += device.slots
        return " + ".join(f"{name} x{slots[name]}" if len(slots) > 1 else name for name in sorted(slots))

    def times_s(self, identity: str) -> dict[str, float]:
        """For how long a frame occupies a slot, by device id. Empty unless this worker has measured it."""
        report = self.models.get(identity)
        if report is None or not report.service_s:
            return {}
        usages = {device: usage.service_s for device, usage in report.devices.items()}
        return {device.id: usages.get(device.id) or report.service_s for device in self.devices}

    def gpu_s(self, identity: str) -> dict[str, float]:
        """Likewise, the part of that time that is a GPU's own. All of it, if the worker does not say."""
        times_s = self.times_s(identity)
        timings = self.models[identity].devices if times_s else {}
        stated = {device: each.gpu_s for device, each in timings.items() if each.gpu_s} | {"cpu": 0.0}
        return {device: stated.get(device, whole_s) for device, whole_s in times_s.items()}

    def runs(self, stream: str) -> bool:
        return stream in self.streams and self.streams[stream].state == "running"


class Membership:
    """The services whose heartbeats we hear. Its time moves on only when our own heartbeat comes back to us.

    While it does not, the fault may be ours or the network's, and nobody's silence counts against them.
    """

    def __init__(self, own_role: str, own_name: str) -> None:
        self._own = (own_role, own_name)
        self._members: dict[tuple[str, str], Member] = {}
        self._left_s: dict[tuple[str, str], float] = {}
        self._service_s: dict[str, dict[str, float]] = {}
        self._device_s: dict[str, dict[str, float]] = {}
        self._gpu_s: dict[str, dict[str, float]] = {}
        self._own_heard_s: float | None = None
        self._own_gap_limit_s = _CUT_OFF_LIMIT_S
        self._listening_since_s = 0.0
        self._unanswered = 0

    def note_sent(self) -> None:
        """Our own heartbeat is on its way."""
        self._unanswered += 1

    @property
    def awaits_own(self) -> bool:
        """Our last heartbeat has not come back."""
        return self._unanswered > 0

    def next_verdict_s(self, now_s: float) -> float:
        """When our own heartbeat would first show a death, if nobody were heard until then."""
        due = (each.heard_s + each.silence_limit_s + _VERDICT_DELAY_S for each in self._members.values())
        return min((due_s for due_s in due if due_s > now_s), default=math.inf)

    def hear(self, heartbeat: Heartbeat, now_s: float) -> None:
        if heartbeat.gone:
            self._members.pop((heartbeat.role, heartbeat.name), None)
            if not any(device.fault for device in heartbeat.devices):  # Else nobody asked it to go.
                self._left_s[heartbeat.role, heartbeat.name] = now_s
            return
        known = self.find(heartbeat.role, heartbeat.name)
        member = known.heard_again(heartbeat, now_s) if known else Member(heartbeat, now_s)
        self._members[heartbeat.role, heartbeat.name] = member
        for model in heartbeat.models:
            if model.service_s is not None:
                self._service_s.setdefault(model.identity, {})[member.device] = model.service_s
            if times_s := member.times_s(model.identity):
                by_name = {device.name: times_s[device.id] for device in member.devices}
                self._device_s.setdefault(model.identity, {}).update(by_name)
                gpu_s = member.gpu_s(model.identity)
                by_name = {device.name: gpu_s[device.id] for device in member.devices}
                self._gpu_s.setdefault(model.identity, {}).update(by_name)
        if (heartbeat.role, heartbeat.name) == self._own:
            if not self.hears_itself(now_s):
                self._listening_since_s = now_s
            self._own_heard_s, self._unanswered = now_s, 0
            self._own_gap_limit_s = max(_CUT_OFF_LIMIT_S, heartbeat.period_s + _CUT_OFF_LIMIT_S / 2)
            self._members = {key: kept for key, kept in self._members.items() if now_s - kept.heard_s < _FORGET_S}
            self._left_s = {key: left_s for key, left_s in self._left_s.items() if now_s - left_s < _FORGET_S}

    def copy(self) -> "Membership":
        """A snapshot, which later heartbeats do not change."""
        frozen = copy.copy(self)
        frozen._members = dict(self._members)
        frozen._service_s, frozen._device_s = copy.deepcopy((self._service_s, self._device_s))
        frozen._gpu_s = copy.deepcopy(self._gpu_s)
        return frozen

    def hears_itself(self, now_s: float) -> bool:
        """Whether our view is fresh. After a pause of our own it is not, though NATS works; see `is_cut_off`."""
        return self._own_heard_s is not None and now_s - self._own_heard_s <= self._own_gap_limit_s

    @property
    def cut_off_s(self) -> float:
        """For how long our own heartbeats have not come back. They are counted, so that our own pause is no outage."""
        return self._unanswered * HEARTBEAT_PERIOD_S

    @property
    def is_cut_off(self) -> bool:
        """Whether NATS is out of our reach."""
        return self.cut_off_s > _CUT_OFF_LIMIT_S

    def is_current(self, now_s: float) -> bool:
        """Whether it is fresh and complete enough to decide on."""
        return self.hears_itself(now_s) and self.listened_s >= SETTLE_S

    @property
    def listened_s(self) -> float:
        """For how long we have heard the network without a break."""
        return 0.0 if self._own_heard_s is None else self._own_heard_s - self._listening_since_s

    def members(self) -> list[Member]:
        """Including those that have fallen silent."""
        return [self._members[key] for key in sorted(self._members)]

    def of_role(self, role: str) -> list[Member]:
        """Including those that have fallen silent."""
        return [member for member in self.members() if member.heartbeat.role == role]

    def find(self, role: str, name: str | None) -> Member | None:
        return self._members.get((role, name or ""))

    def is_heard(self, member: Member) -> bool:
        return self.silent_s(member) <= member.silence_limit_s

    def count_heard(self) -> int:
        return sum(map(self.is_heard, self._members.values()))

    def silent_s(self, member: Member) -> float:
        return (self._own_heard_s or 0.0) - member.heard_s

    def has_left(self, role: str, name: str) -> bool:
        """It has lately stopped in good order."""
        return (role, name) in self._left_s and self.find(role, name) is None

    def is_awaited(self, role: str) -> bool:
        """One of the role has not been heard since our own break, and may yet be."""
        return any(not self.is_dead(*key) for key in self._members if key[0] == role)

    def alive(self, role: str) -> list[Member]:
        return [member for member in self.of_role(role) if self.is_heard(member)]

    def is_dead(self, role: str, name: str) -> bool:
        member = self.find(role, name)
        if member is not None and self.is_heard(member):
            return False
        heard_since_break = member is not None and member.heard_s >= self._listening_since_s
        return heard_since_break or self.listened_s > GRACE_S

    def none_left(self, role: str) -> bool:
        return self.listened_s > GRACE_S and not self.alive(role)

    def service_s(self, identity: str, worker: Member, profiles: Mapping[str, ProfileRecord]) -> list[float]:
        """For each of the worker's devices, from the best source that there is, or 0. `profiles` are by device name."""
        if own := worker.times_s(identity):
            return list(own.values())
        known = (
            {name: profile.service_s for name, profile in profiles.items()}
            | self._device_s.get(identity, {})  # Another worker's measurement is better than an estimate.
            | {name: profile.service_s for name, profile in profiles.items() if profile.samples}
        )
        return [known.get(device.name) or max(known.values(), default=0.0) for device in worker.devices]

    def gpu_s(self, identity: str, worker: Member, profiles: Mapping[str, ProfileRecord]) -> list[float]:
        """The part of each `service_s` that is a GPU's own time. Until a worker has measured that, it is all of it."""
        if own := worker.gpu_s(identity):
            return list(own.values())
        measured = self._gpu_s.get(identity, {})
        # Without a profile's correction, which includes the waits of a busy GPU's slots for each other.
        known = {name: each.service_s / each.correction for name, each in profiles.items()} | measured

        def of_gpu(gpu: DeviceReport, whole_s: float) -> float:
            # An unknown one is like the slowest GPU. If only CPUs have been measured, its slots count as cores.
            return known.get(gpu.name) or max(measured.values(), default=whole_s) or whole_s / gpu.slots

        times_s = zip(worker.devices, self.service_s(identity, worker, profiles), strict=True)
        return [0.0 if device.id == "cpu" else of_gpu(device, whole_s) for device, whole_s in times_s]

    def measurements(self, identity: str) -> dict[str, float]:
        """By `Member.device`. They outlive the worker that made them, and the model's unloading."""
        return self._service_s.get(identity, {})
