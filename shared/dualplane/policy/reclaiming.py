"""Takes back what was lent. The workers lower a borrower's rates at once; where that is not enough, its streams are
moved, and those that fit nowhere are paused until there is room again.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from dualplane.policy.crowding import Crowding
from dualplane.policy.loads import Demand
from dualplane.policy.records import Records
from dualplane.policy.roster import Roster
from dualplane.policy.tenancy import Tenancy
from dualplane.schemas.control import GPU_MEMORY
from dualplane.schemas.names import is_internal
from dualplane.schemas.records import StreamRecord

MOVE_AFTER_S = 2.0
PAUSE_AFTER_S = 6.0
REST_S = 15.0
"""A stream is paused for at least so long, and tries a move once in this time."""

_MOVES_AT_ONCE = 8
_UNLOADING_S = 4.0
_RETRY_MEMORY_S = 600.0


@dataclass(frozen=True)
class Shift:
    """A move, or with no target a pause. For a paused stream, its return."""

    stream: str
    epoch: int
    target: str | None
    reason: str


@dataclass
class Reclaimer:
    """Remembers only since when it has waited, so a restart merely makes it wait again."""

    _crowded_since_s: dict[str, float] = field(default_factory=dict)
    _shifted_s: dict[str, float] = field(default_factory=dict)
    _lacking_since_s: dict[tuple[str, str], float] = field(default_factory=dict)
    _evicted_s: dict[str, float] = field(default_factory=dict)

    def advise(self, tenancy: Tenancy, records: Records, roster: Roster, now_s: float) -> list[Shift]:
        self._shifted_s = {stream: at_s for stream, at_s in self._shifted_s.items() if now_s - at_s < REST_S}
        self._evicted_s = {worker: at_s for worker, at_s in self._evicted_s.items() if now_s - at_s < _UNLOADING_S}
        scene = _Scene(tenancy, records, set(self._shifted_s), can_move=bool(roster.alive("migrator")))
        crowded = [worker for worker in tenancy.pool.workers if scene.crowding.wrongs_an_owner(worker)]
        self._crowded_since_s = {worker: self._crowded_since_s.get(worker, now_s) for worker in crowded}
        for worker, since_s in self._crowded_since_s.items():
            if now_s - since_s >= MOVE_AFTER_S:
                scene.move_away(worker)
            if now_s - since_s >= PAUSE_AFTER_S:
                scene.pause_borrowers(worker)
        for worker, identity in self._short_of_memory(tenancy, now_s):
            if worker not in self._evicted_s and scene.evict_a_model(worker, identity):
                self._evicted_s[worker] = now_s
        scene.resume_paused()
        self._shifted_s |= {shift.stream: now_s for shift in scene.shifts}
        return scene.shifts

    def _short_of_memory(self, tenancy: Tenancy, now_s: float) -> list[tuple[str, str]]:
        """Only for a while, since the model may be too large for even an empty GPU."""
        known = {key: at_s for key, at_s in self._lacking_since_s.items() if now_s - at_s < _RETRY_MEMORY_S}
        lacking = []
        for worker in tenancy.pool.workers.values():
            for report in worker.member.heartbeat.models:
                key = (worker.name, report.identity)
                if report.state == "ready":
                    known.pop(key, None)
                elif report.lacks_memory and MOVE_AFTER_S <= now_s - known.setdefault(key, now_s) < REST_S:
                    lacking.append(key)
        self._lacking_since_s = known
        return lacking


class _Scene:
    def __init__(self, tenancy: Tenancy, records: Records, resting: set[str], *, can_move: bool) -> None:
        self.shifts: list[Shift] = []
        self.crowding = Crowding(tenancy)
        self._tenancy = tenancy
        self._pool = tenancy.pool
        self._records = records
        self._resting = resting
        self._can_move = can_move

    def move_away(self, worker: str) -> None:
        """Borrowers first. Owners whose guarantees have met on one worker part too."""
        moves = sum(bool(self._records.assignment(stream).move) for stream in self._pool.placed) + len(self.shifts)
        for stream, demand in self._least_entitled(worker):
            if moves >= _MOVES_AT_ONCE or not self.crowding.wrongs_an_owner(worker):
                return
            if target := self._refuge(stream, demand, worker):
                self._shift(stream, worker, target, f"{worker} was needed for a tenant's guarantee")
                moves += 1

    def pause_borrowers(self, worker: str) -> None:
        while self.crowding.wrongs_an_owner(worker):
            owners = self.crowding.owners(worker, list(self.crowding.streams[worker].values()))
            debtors = (each for each in self._least_entitled(worker) if self.crowding.debt(each[1].tenant))
            stream, demand = next((each for each in debtors if owners - {each[1].tenant}), (None, None))
            if stream is None or demand is None or self._refuge(stream, demand, worker):
                return
            self._shift(stream, worker, None, _paused("the capacity", "lower min_fps"))

    def evict_a_model(self, worker: str, wanted: str) -> bool:
        """One that only borrowers use, for a tenant that has less GPU memory than it is guaranteed."""
        owners = {demand.tenant for demand in self._waiting_for(wanted, worker) if self._is_owed_memory(demand.tenant)}
        debts = {
            identity: min(self.crowding.debt(tenant, in_memory=True) for tenant in users)
            for identity, report in self._pool.workers[worker].member.models.items()
            if report.state == "ready" and (users := self._tenancy.users_of(identity, worker))
        }
        victim = max(debts, key=debts.__getitem__, default=None)
        if not owners or victim is None or not debts[victim]:
            return False
        for stream, demand in list(self.crowding.streams[worker].items()):
            if victim in (demand.model_identity, demand.second_identity):
                target = self._refuge(stream, demand, worker)
                reason = f"{worker}'s GPU memory was needed" if target else _paused("the GPU memory", "share a model")
                self._shift(stream, worker, target, reason)
        return True

    def resume_paused(self) -> None:
        paused = [
            (stream, demand)
            for stream in self._records.of(StreamRecord).values()
            if self._records.assignment(stream.name).paused and stream.name not in self._resting
            if (demand := self._pool.demand(stream))
        ]
        for stream, demand in sorted(paused, key=lambda each: (self._debt(each[1]), -each[0].spec.priority)):
            sending = replace(demand, offered_fps=demand.expected_fps)  # Nobody measures it now.
            if target := self._emptiest(sending, self._pool.workers):
                self.crowding.add(stream.name, sending, target)
                self.shifts.append(Shift(stream.name, self._records.epoch(stream.name), target, "there was room again"))

    def _least_entitled(self, worker: str) -> list[tuple[str, Demand]]:
        """Those that stay where they are and take something."""
        streams = self._records.of(StreamRecord)
        settled = [
            (stream, demand)
            for stream, demand in self.crowding.streams[worker].items()
            if demand.offered_fps and not is_internal(stream) and self._is_settled(stream, worker)
        ]
        debts = {tenant: self.crowding.debt(tenant) for tenant in {demand.tenant for _, demand in settled}}
        return sorted(settled, key=lambda each: (-debts[each[1].tenant], streams[each[0]].spec.priority, each[0]))

    def _is_settled(self, stream: str, worker: str) -> bool:
        assignment = self._records.assignment(stream)
        return assignment.worker == worker and not assignment.move

    def _refuge(self, stream: str, demand: Demand, worker: str) -> str | None:
        if not self._can_move or stream in self._resting:
            return None
        return self._emptiest(demand, self._pool.workers.keys() - {worker})

    def _emptiest(self, demand: Demand, workers: Iterable[str]) -> str | None:
        able = [
            each
            for each in map(self._pool.workers.__getitem__, sorted(workers))
            if not self._pool.objection(demand, each, admitted=True) and self.crowding.has_room(demand, each.name)
        ]
        in_time = [each for each in able if self._pool.is_in_time(demand, each)]
        return min((each.name for each in in_time or able), key=self.crowding.fullness, default=None)

    def _waiting_for(self, identity: str, worker: str) -> Iterator[Demand]:
        for stream in self._records.of(StreamRecord).values():
            assignment, demand = self._records.assignment(stream.name), self._pool.demand(stream)
            is_ours = assignment.worker in (None, worker) and not assignment.paused
            if demand and is_ours and identity in (demand.model_identity, demand.second_identity):
                yield demand

    def _is_owed_memory(self, tenant: str) -> bool:
        return self._tenancy.gpu_memory(tenant) < self._tenancy.claim(tenant, {}).guaranteed.get(GPU_MEMORY, -math.inf)

    def _debt(self, demand: Demand) -> float:
        return self.crowding.debt(demand.tenant)

    def _shift(self, stream: str, worker: str, target: str | None, reason: str) -> None:
        demand = self.crowding.streams[worker][stream]
        self.crowding.remove(stream, worker)
        if target:
            self.crowding.add(stream, demand, target)
        self.shifts.append(Shift(stream, self._records.epoch(stream), target, reason))


def _paused(what: str, fix: str) -> str:
    return f"it is paused, because another tenant needs {what} that it borrowed; {fix}, raise its guarantee, or wait"
