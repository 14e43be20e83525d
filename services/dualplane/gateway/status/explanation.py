"""Explains one stream, by asking `policy` what the scheduler and the migrator ask it. Pure."""

from collections import Counter
from collections.abc import Iterator

from dualplane.gateway.auth.tenant_wording import move_reason
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.migration.forecast import Forecast
from dualplane.policy.migration.move_selection import MoveSelector
from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool
from dualplane.schemas.api.status import ExplainReply, Explanation, NotOk, OtherWorker, Status, StreamStatus
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.records.cluster import Move, StreamRecord
from dualplane.schemas.wire import reasons

_MEANINGS = {
    reasons.NO_MOTION: "nothing moved, so the model was spared",
    reasons.CAMERA_DOWN: "each stands for the news that the camera went down",
    reasons.PAST_DEADLINE: "they had waited too long, on the way or for a device, to be answered in time",
    reasons.QUEUE_FULL: "the broker shed the oldest, since they came faster than a worker took them",
    reasons.SLOWED: "the producer withheld them, since the worker was overloaded or the tenant at a limit",
    reasons.BAD_IMAGE: "they could not be decoded, or had too many pixels",
    reasons.MODEL_FAILED: "the model gave an error, or the frame kept ending workers",
}


def explain(
    stream: StreamRecord,
    cluster: Status,
    records: Records,
    membership: Membership,
    reply: ExplainReply | None,
    *,
    for_admin: bool,
) -> Explanation:
    """`cluster` is what the caller may see, and `reply` its worker's."""
    status = next(each for each in cluster.streams if each.name == stream.name)
    assignment = records.assignment(stream.name)
    placement, elsewhere = _history(status, assignment.move, for_admin=for_admin), list[OtherWorker]()
    if for_admin and (demand := (pool := Pool(records, membership)).demand(stream)):
        home = pool.workers.get(pool.placed[stream.name][0]) if stream.name in pool.placed else None
        placement += f"; {_footprint(pool, demand, home)}" if home else ""
        elsewhere = list(_other_workers(pool, demand, home))
    return Explanation(
        stream=status,
        placement=placement,
        elsewhere=elsewhere,
        stages=reply.stages if reply else None,
        not_ok=list(_not_ok(status, reply.fault if reply else None)),
        problems=[each for each in cluster.problems if stream.name in each.streams],
    )


def _history(stream: StreamStatus, move: Move | None, *, for_admin: bool) -> str:
    if stream.worker is None:
        cause, _ = cause_and_fix(stream.reason or "no scheduler has looked at it yet", "")
        return f"it has no worker: {cause}"
    if move:
        reason = move.reason if for_admin else move_reason(move.reason)
        return f"it is moving from {move.source} to {move.target}, because {reason}"
    if stream.moves and (last := stream.moves[-1]).target == stream.worker:
        return f"it moved from {last.source} to {last.target}, because {last.reason}"
    return f"it was placed on {stream.worker}, the least busy worker that could take it then, and has stayed there"


def _footprint(pool: Pool, demand: Demand, home: WorkerLoad) -> str:
    share = demand.measured_fps * pool.frame_cost(demand, home)
    words = f"it takes {share:.0%} of {home.name}, which is {home.measured:.0%} busy"
    if home.link:
        words += f" with its lanes {home.link:.0%} full"
    if not pool.is_in_time(demand, home):
        words += f", and too slow to run {demand.model_name} within {demand.deadline_s:g} s"
    return words


def _other_workers(pool: Pool, demand: Demand, home: WorkerLoad | None) -> Iterator[OtherWorker]:
    any_in_time = any(pool.is_in_time(demand, worker) for worker in pool.workers.values() if not worker.unschedulable)
    for worker in pool.workers.values():
        if worker is not home:
            objection = pool.why_not(demand, worker, any_in_time=any_in_time)
            why_not = f"it {objection}" if objection else _comparison(pool, demand, home, worker)
            yield OtherWorker(name=worker.name, why_not=why_not)


def _comparison(pool: Pool, demand: Demand, home: WorkerLoad | None, other: WorkerLoad) -> str:
    if home is None:
        return "nothing on this worker stands in the way"
    loads = f"it would be {pool.with_stream(other, demand).busiest:.0%} busy, against {home.busiest:.0%} on {home.name}"
    if home.unschedulable or MoveSelector(pool, Forecast()).is_worth_moving(demand, home, other):
        return f"{loads}, so this stream or another should soon move"
    return f"{loads}, which is not worth a move"


def _not_ok(status: StreamStatus, fault: str | None) -> Iterator[NotOk]:
    for reason, frames in Counter(status.reasons).most_common():
        last = f" (last fault: {fault})" if fault and reason in reasons.FAULTS else ""
        yield NotOk(reason=reason, frames=frames, meaning=_MEANINGS.get(reason, "") + last)
