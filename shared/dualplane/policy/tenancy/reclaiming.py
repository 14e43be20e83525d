"""Takes back what was lent. The workers lower a borrower's rates at once; where that is not enough, its streams are
moved, and those that fit nowhere are paused until there is room again.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import Demand
from dualplane.policy.tenancy.commitments import Commitments
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.schemas.names import is_internal
from dualplane.schemas.records.cluster import Assignment, ModelRecord, StreamRecord

MOVE_AFTER_S = 2.0
PAUSE_AFTER_S = 6.0
COOL_DOWN_S = 15.0
"""A stream is paused for at least so long, and tries a move once in this time."""

_TRYING_S = (2.0, 15.0)
"""From when its idle models have gone. Only for a while, since it may be too large for even an empty GPU."""
_UNLOADING_S = 4.0
_RETRY_S = 600.0
_MOVES_AT_ONCE = 8
_PAUSES_AT_ONCE = 256
_LONGEST_COOL_DOWN_S = 240.0


@dataclass
class ModelEvictor:
    """Chooses the borrower's model that gives up GPU memory, when an owner's cannot be loaded for lack of it."""

    _lacking_since_s: dict[tuple[str, str], float] = field(default_factory=dict)
    _evicted_s: dict[str, float] = field(default_factory=dict)
    _sizes_bytes: dict[str, int] = field(default_factory=dict)
    """Also of models that are unloaded, or two that are each too large for a guarantee would take turns for ever."""

    def plan(self, tenancy: Tenancy, records: Records, now_s: float) -> Iterator[tuple[str, str]]:
        """Each worker, and the identity of the model whose streams should leave it."""
        known, sizes = {each.identity for each in records.of(ModelRecord).values()}, self._sizes_bytes
        self._sizes_bytes = {model: size for model, size in (sizes | tenancy.model_bytes).items() if model in known}
        self._evicted_s = {worker: at_s for worker, at_s in self._evicted_s.items() if now_s - at_s < _UNLOADING_S}
        for worker, wanted in self._lacking(tenancy, now_s):
            if worker in self._evicted_s:
                continue
            claimants = _waiting_for(wanted, worker, tenancy, records)
            owed_bytes = max((-tenancy.borrowed_memory(tenant) for tenant in claimants), default=0.0)
            victim, borrowed_bytes = _most_borrowed(tenancy, worker)
            size_bytes = tenancy.gpus(worker) * self._sizes_bytes.get(wanted, 0)
            if victim and owed_bytes >= (size_bytes or borrowed_bytes):
                self._evicted_s[worker] = now_s
                yield worker, victim

    def _lacking(self, tenancy: Tenancy, now_s: float) -> list[tuple[str, str]]:
        known = {key: at_s for key, at_s in self._lacking_since_s.items() if now_s - at_s < _RETRY_S}
        lacking = []
        for worker in tenancy.pool.workers.values():
            for report in worker.member.heartbeat.models:
                key = (worker.name, report.identity)
                if report.state == "ready":
                    known.pop(key, None)
                elif report.lacks_memory and _TRYING_S[0] <= now_s - known.setdefault(key, now_s) < _TRYING_S[1]:
                    lacking.append(key)
        self._lacking_since_s = known
        return lacking


def _waiting_for(identity: str, worker: str, tenancy: Tenancy, records: Records) -> set[str]:
    tenants = set()
    for stream in records.of(StreamRecord).values():
        assignment = records.assignment(stream.name)
        demand = tenancy.pool.demand(stream) if assignment.worker in (None, worker) and not assignment.paused else None
        if demand and identity in demand.identities:
            tenants.add(demand.tenant)
    return tenants


def _most_borrowed(tenancy: Tenancy, worker: str) -> tuple[str | None, float]:
    """Of the models that only borrowers use there, and the least that one of them borrows."""
    borrowed = {
        identity: min(tenancy.borrowed_memory(tenant) for tenant in users)
        for identity, report in tenancy.pool.workers[worker].member.models.items()
        if report.state == "ready" and (users := tenancy.users_of(identity, worker))
    }
    victim = max(borrowed, key=borrowed.__getitem__, default=None)
    return (victim, borrowed[victim]) if victim and borrowed[victim] > 0 else (None, 0.0)


@dataclass(frozen=True)
class Reassignment:
    """A request to move a stream, to pause it (with no target), or to resume a paused one on the target."""

    stream: str
    epoch: int
    target: str | None
    reason: str


@dataclass
class Reclaimer:
    """Decides which borrowers make way. It remembers only since when it has waited, so a restart merely delays it."""

    _overfull_since_s: dict[str, float] = field(default_factory=dict)
    _cool_downs: dict[str, tuple[float, float]] = field(default_factory=dict)
    """When each stream's cool-down began, and its length."""
    _evictor: ModelEvictor = field(default_factory=ModelEvictor)

    def plan(self, tenancy: Tenancy, records: Records, membership: Membership, now_s: float) -> list[Reassignment]:
        oldest_s = 2 * _LONGEST_COOL_DOWN_S
        self._cool_downs = {stream: times for stream, times in self._cool_downs.items() if now_s - times[0] < oldest_s}
        cooling = {stream for stream, (since_s, length_s) in self._cool_downs.items() if now_s - since_s < length_s}
        round_ = _ReclaimRound(tenancy, records, cooling, can_move=bool(membership.alive("migrator")))
        overfull = [worker for worker in tenancy.pool.workers if round_.commitments.violates_guarantee(worker)]
        self._overfull_since_s = {worker: self._overfull_since_s.get(worker, now_s) for worker in overfull}
        for worker, since_s in self._overfull_since_s.items():
            if now_s - since_s >= MOVE_AFTER_S:
                round_.move_away(worker)
            if now_s - since_s >= PAUSE_AFTER_S:
                round_.pause_borrowers(worker)
        for worker, identity in self._evictor.plan(tenancy, records, now_s):
            round_.evict(worker, identity)
        for each in round_.reassignments:
            # One that is paused again and again stays away longer each time.
            before_s = self._cool_downs.get(each.stream, (0.0, 0.0))[1] if each.target is None else 0.0
            self._cool_downs[each.stream] = (now_s, min(max(COOL_DOWN_S, 2 * before_s), _LONGEST_COOL_DOWN_S))
        return [*round_.reassignments, *round_.resume_paused()]


class _ReclaimRound:
    def __init__(self, tenancy: Tenancy, records: Records, cooling: set[str], *, can_move: bool) -> None:
        self.reassignments: list[Reassignment] = []
        self.commitments = Commitments(tenancy)
        self._pool = tenancy.pool
        self._records = records
        self._cooling = cooling
        self._can_move = can_move
        self._moves = sum(bool(assignment.move) for assignment in records.of(Assignment).values())

    def move_away(self, worker: str) -> None:
        """Borrowers first. Owners whose guarantees have met on one worker part too."""
        for stream, demand in self._least_entitled(worker):
            if self._moves >= _MOVES_AT_ONCE or self.commitments.fullness(worker) <= 1:
                return
            if stream not in self._cooling and (target := self._other_worker(demand, worker)):
                self._reassign(stream, worker, target, f"{worker} was needed for a tenant's guarantee")

    def pause_borrowers(self, worker: str) -> None:
        """Not while one of them could still move."""
        owners = self.commitments.owners(self.commitments.streams[worker].values())
        for stream, demand in self._least_entitled(worker):
            if len(self.reassignments) >= _PAUSES_AT_ONCE or self.commitments.fullness(worker) <= 1:
                return
            if owners - {demand.tenant} and self.commitments.debt(demand.tenant):
                if self._other_worker(demand, worker):
                    return
                self._reassign(stream, worker, None, _paused("the capacity", "lower min_fps"))

    def evict(self, worker: str, identity: str) -> None:
        for stream, demand in list(self.commitments.streams[worker].items()):
            if identity in demand.identities and self._is_settled(stream, worker):
                target = self._other_worker(demand, worker)
                reason = f"{worker}'s GPU memory was needed" if target else _paused("the GPU memory", "share a model")
                self._reassign(stream, worker, target, reason)

    def resume_paused(self) -> list[Reassignment]:
        paused = [
            (stream, demand)
            for stream in self._records.of(StreamRecord).values()
            if self._records.assignment(stream.name).paused and stream.name not in self._cooling
            if (demand := self._pool.demand(stream))
        ]
        debts = {tenant: self.commitments.debt(tenant) for tenant in {demand.tenant for _, demand in paused}}
        returns, no_room = [], set()
        for stream, demand in sorted(paused, key=lambda each: (debts[each[1].tenant], -each[0].spec.priority)):
            sending = replace(demand, offered_fps=demand.reserved_fps or demand.min_fps)  # Nobody measures it now.
            if sending in no_room:
                continue
            owed = (each for each in self._pool.workers if self.commitments.is_owed_room(sending, each))
            if target := self._emptiest(sending, self._roomy) or self._best(sending, owed):
                self.commitments.add_resumed(stream.name, sending, target)
                epoch = self._records.epoch(stream.name)
                returns.append(Reassignment(stream.name, epoch, target, "there was room again"))
            else:
                no_room.add(sending)
        return returns

    @cached_property
    def _roomy(self) -> set[str]:
        return self.commitments.roomy_workers()

    def _least_entitled(self, worker: str) -> list[tuple[str, Demand]]:
        """Those that stay where they are and take something."""
        streams = self._records.of(StreamRecord)
        settled = [
            (stream, demand)
            for stream, demand in self.commitments.streams[worker].items()
            if demand.offered_fps and not is_internal(stream) and self._is_settled(stream, worker)
        ]
        debts = {tenant: self.commitments.debt(tenant) for tenant in {demand.tenant for _, demand in settled}}
        return sorted(settled, key=lambda each: (-debts[each[1].tenant], streams[each[0]].spec.priority, each[0]))

    def _is_settled(self, stream: str, worker: str) -> bool:
        assignment = self._records.assignment(stream)
        return assignment.worker == worker and not assignment.move

    def _other_worker(self, demand: Demand, worker: str) -> str | None:
        return self._emptiest(demand, self._roomy - {worker}) if self._can_move else None

    def _emptiest(self, demand: Demand, workers: Iterable[str]) -> str | None:
        return self._best(demand, (worker for worker in workers if self.commitments.has_room(demand, worker)))

    def _best(self, demand: Demand, workers: Iterable[str]) -> str | None:
        return min(self._pool.eligible(demand, sorted(workers)), key=self.commitments.fullness, default=None)

    def _reassign(self, stream: str, worker: str, target: str | None, reason: str) -> None:
        demand = self.commitments.streams[worker][stream]
        self.commitments.remove(stream, worker)
        if target:
            self.commitments.add(stream, demand, target)
            self._moves += 1
        self.reassignments.append(Reassignment(stream, self._records.epoch(stream), target, reason))


def _paused(what: str, fix: str) -> str:
    return f"it is paused, because another tenant needs {what} that it borrowed; {fix}, raise its guarantee, or wait"
