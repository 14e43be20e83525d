"""Which frames run next: earliest deadline first, batched across the streams that share a model. Pure.

A batch never waits to fill. Frames gather while the slots are busy, so batches grow with the load.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from typing import Protocol, TypeVar

from dualplane.worker.flow import Flow, Job

QUANTUM_S = 0.05
"""A batch is cut off at about this length, since an urgent frame cannot interrupt it."""


class Timed(Protocol):
    @property
    def service_s(self) -> float: ...

    @property
    def max_batch(self) -> int: ...


Model = TypeVar("Model", bound=Timed)


def shed_late(flow: Flow, service_s: float, now_s: float) -> Iterator[tuple[Job, str]]:
    """Takes out the live frames that are not worth running, each with the reason."""
    while flow.spec.delivery == "live" and flow.waiting:
        job = flow.waiting[0]
        if now_s > job.deadline_s:
            reason = f"it waited {now_s - job.sent_s:.3f} s, and the deadline is {flow.spec.deadline:g} s"
        elif len(flow.waiting) > 1 and now_s + service_s > job.deadline_s:
            reason = "it could not have finished by its deadline, and a newer frame was waiting"
        else:
            return
        yield flow.waiting.popleft(), reason


def take_batch(ready: Mapping[Flow, Model], free_slots: int, now_s: float) -> tuple[Model, list[Job]]:
    """`ready` has the flows with a frame waiting, at least one, each with its model."""
    model = ready[min(ready, key=_due_s)]
    turns = [(_due_s(flow), order, flow) for order, flow in enumerate(ready) if ready[flow] is model]
    heapq.heapify(turns)
    fair_share = math.ceil(sum(len(flow.waiting) for _, _, flow in turns) / free_slots)
    most = min(model.max_batch, fair_share)
    finish_by_s = now_s + QUANTUM_S
    batch: list[Job] = []
    while turns and len(batch) < most:
        _, _, flow = heapq.heappop(turns)
        if flow.spec.delivery == "live":
            finish_by_s = min(finish_by_s, flow.waiting[0].deadline_s)
        if batch and now_s + (len(batch) + 1) * model.service_s > finish_by_s:
            break
        batch.append(flow.waiting.popleft())
        flow.served_s = now_s
        if flow.waiting and not flow.waiting[0].suspect:
            heapq.heappush(turns, (_due_s(flow), len(ready) + len(batch), flow))
    return model, batch


def _due_s(flow: Flow) -> float:
    job = flow.waiting[0]
    if flow.spec.delivery == "live":
        return job.deadline_s
    # Counted from the last turn, or an old backlog would always go before every live frame.
    return max(job.arrived_s, flow.served_s) + flow.spec.deadline
