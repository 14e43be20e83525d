"""One planned move, as a state machine: what is seen and the time in, commands out.

    reserving -> warming -> making room -> releasing -> committing -> done
                    |            |             |            |
                    +------------+-> undoing <-+------------+

The broker's lease, not this machine, keeps a stream whole, so any command may be lost or repeated.
Each step repeats its command until it sees the effect, and at its deadline takes the way back:
the scheduler clears the reservation, the target stops trying, and the source carries on.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.schemas.control.messages import AbortMove, ProposeMove, Release
from dualplane.schemas.records.cluster import Move

Step = Literal["reserving", "warming", "making room", "releasing", "committing", "undoing", "done", "undone"]
Command = ProposeMove | Release | AbortMove

DEADLINES_S: dict[Step, float] = {
    "reserving": 2.0,
    "warming": 300.0,  # The target may have to download the model.
    "making room": 30.0,
    "releasing": 15.0,
    "committing": 5.0,
    "undoing": 5.0,
}
_GATEWAY_AWAITED_S = 10.0


class HandoverObservation(NamedTuple):
    """What the store and the heartbeats say about a stream that is moving."""

    epoch: int
    owner: str | None
    reserved: Move | None
    target_state: str | None
    lacks_room: bool = False
    """Its queue would drop the frames that wait in it between the two workers."""


@dataclass(frozen=True)
class Handover:
    """One planned move, and the step that it has reached."""

    stream: str
    move: Move
    epoch: int
    """When it was proposed. If anything has changed since, the scheduler ignores the proposal."""
    step: Step
    since_s: float
    failure: str = ""

    @property
    def is_over(self) -> bool:
        return self.step in ("done", "undone")


def observe(
    handover: Handover, records: Records, membership: Membership, needing_room: Container[str]
) -> HandoverObservation:
    assignment, epoch = records.assignment(handover.stream), records.epoch(handover.stream)
    target = membership.find("worker", handover.move.target)
    report = target.streams.get(handover.stream) if target else None
    state = report.state if report and report.epoch >= epoch else None
    lacks_room = handover.stream in needing_room and _waits_for_room(handover, membership)
    return HandoverObservation(epoch, assignment.worker, assignment.move, state, lacks_room)


def _waits_for_room(handover: Handover, membership: Membership) -> bool:
    """Only a gateway can make room. With none, a worker that is stopping would wait in vain and then let go anyway."""
    if any(handover.stream in each.heartbeat.room_made_for for each in membership.alive("gateway")):
        return False
    has_gateway = any(membership.silent_s(each) < _GATEWAY_AWAITED_S for each in membership.of_role("gateway"))
    source = membership.find("worker", handover.move.source)
    return has_gateway or not (source and source.heartbeat.leaving)


def advance(handover: Handover, seen: HandoverObservation, now_s: float) -> tuple[Handover, Command | None]:
    step, failure = _next_step(handover, seen, now_s)
    if step != handover.step:
        handover = replace(handover, step=step, since_s=now_s, failure=handover.failure or failure)
    match handover.step:
        case "reserving":
            return handover, ProposeMove(stream=handover.stream, epoch=handover.epoch, move=handover.move)
        case "releasing" | "committing":  # With several brokers, the target may have only some of the leases.
            return handover, Release(stream=handover.stream, epoch=seen.epoch)
        case "undoing":
            return handover, AbortMove(stream=handover.stream, epoch=seen.epoch)
    return handover, None


def _next_step(handover: Handover, seen: HandoverObservation, now_s: float) -> tuple[Step, str]:
    step, target = handover.step, handover.move.target
    overdue = now_s - handover.since_s > DEADLINES_S[step]
    if seen.owner == target:
        return "done", ""
    if seen.reserved != handover.move:
        if step == "reserving" and seen.epoch == handover.epoch and not overdue:
            return step, ""
        return "undone", "the scheduler did not reserve it" if step == "reserving" else "the scheduler called it off"
    if step == "undoing":
        return "undone" if overdue else step, ""
    if seen.target_state == "failed":
        return "undoing", f"{target} cannot load the model"
    if overdue and step != "reserving":
        return "undoing", f"it was still {step} after {DEADLINES_S[step]:g} s"
    if seen.target_state == "running":
        return "committing", ""
    if step in ("reserving", "warming", "making room") and seen.target_state == "standby":
        return "making room" if seen.lacks_room else "releasing", ""
    return "warming" if step == "reserving" else step, ""
