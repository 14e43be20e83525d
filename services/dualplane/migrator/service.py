"""The migrator service, which carries out what `policy.migration` decides."""

import logging
from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric

from dualplane.policy.migration.handover import Handover, HandoverObservation, advance, observe
from dualplane.policy.migration.rebalancing import Rebalancer
from dualplane.policy.placement.loads import is_draining
from dualplane.policy.placement.pool import PlacementPolicy, Pool
from dualplane.policy.streams.overload import has_risen_sharply
from dualplane.policy.tenancy.queue_budgets import moves_needing_room
from dualplane.runtime.control.plane import SCHEDULERS, STORE_CHANGES, ControlPlane, releases
from dualplane.runtime.service.base import Tick
from dualplane.runtime.service.metrics import counter
from dualplane.runtime.service.store_service import StoreService
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import Release, StoreChanged
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import Assignment, Move

log = logging.getLogger(__name__)

_TICK_S = 1.0
_FAST_TICK_S = 0.25


class _FastTick(Tick):
    """Counts only while streams are on the move or about to be. Loads change too slowly to need it."""


class _Changed(Tick):
    """The store or a target's state has changed, which may take a move further."""


class Migrator(StoreService[Tick]):
    """Proposes moves and drives their handovers. The scheduler commits them, so any number may run, or none."""

    role = "migrator"

    def __init__(self, name: str, control: ControlPlane, policy: PlacementPolicy = Pool) -> None:
        super().__init__(name, control)
        self._rebalancer = Rebalancer(policy)
        self._handovers: dict[str, Handover] = {}
        self._waits_s: dict[str, tuple[float, float]] = {}
        """By worker, at the last round."""
        self._outcomes = Counter({("done",): 0, ("undone",): 0})

    async def start(self) -> None:
        self._membership = await self.keep_membership(self._on_heartbeat)
        await self.listen(STORE_CHANGES, self._on_store_change, StoreChanged)
        self.every(_TICK_S, Tick())
        self.every(_FAST_TICK_S, _FastTick(), _TICK_S)
        await super().start()

    async def handle(self, message: Tick) -> None:
        if self._handovers or self._is_emptying():
            self.pace.quicken()
        elif isinstance(message, _FastTick):
            return
        try:
            await self._refresh_if_due()
        except Unavailable as error:
            self._note_outage(error)
            return
        if not self._membership.is_current(now_s()):
            return
        self._adopt_reserved()
        if not isinstance(message, _Changed) or self._is_emptying():
            self._waits_s = {each.name: each.heartbeat.waits_s for each in self._membership.alive("worker")}
            for each in self._rebalancer.plan(self._store.records, self._membership, self._handovers, now_s()):
                self._begin(each.stream, Move(source=each.source, target=each.target, reason=each.reason, at=wall_s()))
        # All are observed before the first is driven, since heartbeats keep arriving meanwhile.
        records, handovers = self._store.records, list(self._handovers.values())
        needing_room = moves_needing_room(records, self._membership)
        for handover, seen in [(each, observe(each, records, self._membership, needing_room)) for each in handovers]:
            await self._drive(handover, seen)

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield counter("moves", "Planned moves by how they ended.", self._outcomes, "outcome")

    def _on_heartbeat(self, heartbeat: Heartbeat) -> None:
        if has_risen_sharply(self._waits_s.get(heartbeat.name, heartbeat.waits_s), heartbeat.waits_s):
            self.tell_once(Tick())
        elif any(each.step == "warming" and each.move.target == heartbeat.name for each in self._handovers.values()):
            self.tell_once(_Changed())

    def _on_store_change(self, _: StoreChanged) -> None:
        self._note_change()
        self.tell_once(_Changed())

    def _is_emptying(self) -> bool:
        emptying = (each for each in self._membership.alive("worker") if is_draining(each, self._store.records))
        return any(worker.streams for worker in emptying)

    def _adopt_reserved(self) -> None:
        """Those that a predecessor, or anyone else, proposed."""
        for stream, assignment in self._store.records.of(Assignment).items():
            if assignment.move and stream not in self._handovers:
                self._begin(stream, assignment.move)

    def _begin(self, stream: str, move: Move) -> None:
        self.pace.quicken()
        self._handovers[stream] = Handover(stream, move, self._store.records.epoch(stream), "reserving", now_s())

    async def _drive(self, handover: Handover, seen: HandoverObservation) -> None:
        stream, move = handover.stream, handover.move
        handover, command = advance(handover, seen, now_s())
        self._handovers[stream] = handover
        if command is not None:
            await self.send(releases(move.source) if isinstance(command, Release) else SCHEDULERS, command)
        if handover.is_over:
            del self._handovers[stream]
            self._rebalancer.note_move(stream, now_s())
            self._outcomes[(handover.step,)] += 1
            about = {"stream": stream, "worker": move.target}
            if handover.step == "done":
                log.info("moved %s from %s to %s: %s", stream, move.source, move.target, move.reason, extra=about)
            else:
                log.warning("did not move %s to %s: %s", stream, move.target, handover.failure, extra=about)
