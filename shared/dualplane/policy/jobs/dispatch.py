"""Which waiting jobs start, and which running ones make room. The scheduler and the replay both decide by this.

Jobs within their tenant's guarantee take what is free, and then what was lent. The rest is lent, with backfill.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dualplane.policy.jobs.backfill import Booking, MayUse
from dualplane.policy.jobs.queue import Needs, QueuedJob, Rules, is_overdue
from dualplane.policy.jobs.quotas import Queues, TenantUsage
from dualplane.policy.jobs.runners import RunnerBox, RunnerPool, RunningJob
from dualplane.policy.tenancy.guarantees import CPU

MOST_CONSIDERED = 600
"""Waiting jobs in one round, shared among their tenants. A long round would keep the scheduler from its streams."""

_LEAST_OF_A_TENANT = 8


def most_of_a_tenant(tenants: int) -> int:
    return max(MOST_CONSIDERED // max(tenants, 1), _LEAST_OF_A_TENANT)


@dataclass
class Decisions:
    """What one round has decided."""

    starts: dict[str, RunningJob] = field(default_factory=dict)
    victims: list[RunningJob] = field(default_factory=list)
    """They are to be told to leave, since a tenant needs their room for its guarantee."""
    claims: dict[str, str] = field(default_factory=dict)
    """The runner that is being cleared, by the job that it is for."""


class Dispatcher:
    """The runners and what each tenant holds of them. It may be built anew for each round, or kept and told of ends."""

    def __init__(self, boxes: Mapping[str, RunnerBox], usage: TenantUsage, rules: Rules, now: float) -> None:
        self._usage = usage
        self._rules = rules
        # An owner that waited for a better kind would leave idle the one that it has just had cleared.
        self._at_once = rules._replace(patience_s=None)
        self._runners = RunnerPool([box for box in boxes.values() if not box.is_silent], now)
        # While a runner restarts the pool seems smaller, and jobs within their guarantees would seem to borrow.
        self._may_take_back = not any(box.is_silent for box in boxes.values())

    def decide(self, queues: Queues, now: float) -> Decisions:
        """`queues` has each tenant's waiting jobs, in their order."""
        decisions, usage = Decisions(), self._usage
        may_borrow = usage.ceiling_rule(queues, now)
        if self._rules.matches_kinds:
            queues = self._runners.matched(queues)
        clearing = _Clearing(self._runners, usage, now)
        self._runners.open_all()
        for tenant in sorted(queues, key=lambda tenant: (self._rules.rank(queues[tenant][0]), tenant)):
            self._serve_owners(queues[tenant], may_borrow, clearing, decisions, now)
        if not self._runners.is_full():
            served = decisions.starts.keys() | decisions.claims.keys()
            rest = usage.in_lending_order(queues, served, self._rules.rank)
            self._note_starts(self._runners.start(rest, may_borrow, self._rules, now), decisions)
        return decisions

    def forecast(self, queues: Queues, decisions: Decisions, now: float) -> dict[str, Booking]:
        """When and where those should start that this round has left waiting."""
        served = decisions.starts.keys() | decisions.claims.keys()
        rest = self._usage.in_lending_order(queues, served, self._rules.rank)
        return self._runners.forecast(rest, self._usage.ceiling_rule(queues, now, served), self._rules, now)

    def preempt(self, running: RunningJob, now: float) -> None:
        """It keeps its room until it is removed."""
        running.leaving = True
        self._usage.note_leaving(running)
        self._runners.note_leaving(running, now)

    def remove(self, running: RunningJob) -> None:
        self._usage.remove(running)
        self._runners.remove(running)

    def _serve_owners(
        self, queue: Sequence[QueuedJob], may_borrow: MayUse, clearing: "_Clearing", decisions: Decisions, now: float
    ) -> None:
        usage, tenant = self._usage, queue[0].tenant
        promised = Counter[str]()
        kinds = usage.unused_guarantees(tenant)
        for job in queue:
            if not kinds:
                return
            mine = [kind for kind in kinds if kind in job.run_s]
            owned = [kind for kind in mine if usage.is_guaranteed(job, kind, promised[kind]) and may_borrow(job, kind)]
            if owned and self._start_owner(job, owned, may_borrow, decisions, now):
                continue
            if owned and self._may_take_back and self._runners.is_settled() and (found := clearing.find(job, owned)):
                box, kind, victims = found
                promised[kind] += usage.claim(job, kind)
                decisions.claims[job.id] = box.name
                self._runners.close(box)
                for victim in victims:
                    if decisions.starts.pop(victim.job.id, None):
                        self.remove(victim)  # It was only about to start.
                    else:
                        self.preempt(victim, now)
                        decisions.victims.append(victim)
                continue
            # Those behind it can only borrow, or a tenant's small jobs would starve its wide one.
            kept = [kind for kind in mine if is_overdue(job, now) or (kind not in owned and usage.could_own(job, kind))]
            kinds = [kind for kind in kinds if kind not in kept]

    def _start_owner(
        self, job: QueuedJob, owned: list[str], may_borrow: MayUse, decisions: Decisions, now: float
    ) -> bool:
        """To borrow another kind costs nobody their work, so that comes before taking back.

        Not for a job that has been preempted, which could otherwise borrow and lose its work without end.
        """
        choices: list[MayUse] = [lambda _, kind: kind in owned]
        if not job.was_preempted:
            choices.append(may_borrow)
        for allows in choices:
            self._note_starts(self._runners.start([job], allows, self._at_once, now), decisions)
            if job.id in decisions.starts:
                return True
        return False

    def _note_starts(self, started: Iterator[RunningJob], decisions: Decisions) -> None:
        for each in started:
            self._usage.add(each)
            decisions.starts[each.job.id] = each


class _Clearing:
    """Finds the box that can be cleared for an owner at the least harm."""

    def __init__(self, runners: RunnerPool, usage: TenantUsage, now: float) -> None:
        self._runners = runners
        self._usage = usage
        self._now = now
        self._promised: dict[str, list[tuple[str, Needs]]] = {}
        """By runner, the room that is being cleared for owners."""
        self._hopeless: set[tuple[str, Needs]] = set()

    def find(self, job: QueuedJob, kinds: Sequence[str]) -> tuple[RunnerBox, str, list[RunningJob]] | None:
        """The victims are those that have yet to be told to leave."""
        kinds = [kind for kind in kinds if (kind, job.needs) not in self._hopeless]
        borrowers = self._usage.borrowers() if kinds else set()
        options = [
            (self._harm(victims, kind), job.run_s[kind], box.name, kind, box, victims)
            for kind in kinds
            for box, room in self._runners.rooms(kind)
            if (victims := self._victims(job.needs, kind, box, room, borrowers)) is not None
        ]
        if not options:
            self._hopeless.update((kind, job.needs) for kind in kinds)
            return None
        *_, kind, box, victims = min(options)
        self._promised.setdefault(box.name, []).append((kind, job.needs))
        return box, kind, victims

    def _victims(
        self, needs: Needs, kind: str, box: RunnerBox, room: Needs, borrowers: set[str]
    ) -> list[RunningJob] | None:
        """Takes all the borrowers off the box, and puts back those that still fit, the most deserving first."""
        spare = _without(room, needs, counts_gpus=True)
        kept = [
            (each.kind, each.job.needs) for each in box.running if each.job.id not in borrowers and not each.leaving
        ]
        for its_kind, held in (*kept, *self._promised.get(box.name, ())):
            spare = spare and _without(spare, held, its_kind == kind)
        if spare is None:
            return None
        lent, victims = (each for each in box.running if each.job.id in borrowers), []
        for each in sorted(lent, key=lambda each: self._harm([each], kind), reverse=True):
            if left := _without(spare, each.job.needs, each.kind == kind):
                spare = left
            else:
                victims.append(each)
        return victims

    def _harm(self, victims: Sequence[RunningJob], kind: str) -> tuple[int, float]:
        """To stop a job for its cores would leave its GPUs idle. Then comes the work lost, as a job starts afresh."""
        idled = sum(each.kind not in (kind, CPU) for each in victims)
        return idled, sum(max(each.job.needs.gpus, 1) * (1 + self._now - each.started_at) for each in victims)


def _without(room: Needs, held: Needs, counts_gpus: bool) -> Needs | None:
    """None if it does not fit."""
    left = room.gpus - held.gpus * counts_gpus, room.millicores - held.millicores, room.memory_bytes - held.memory_bytes
    return Needs(*left) if min(left) >= 0 else None
