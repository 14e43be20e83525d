"""Which frames run next, and where: earliest deadline first, batched across the streams that share a model. Pure.

Only tenants whose turn it is take part. A batch never waits to fill. Frames gather while the slots are busy, so batches
grow with the load. A frame whose image is slow to decode is a batch by itself, and may need many turns.
"""

import heapq
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.policy.batching.splitting import DeviceSpeed, SlotOffer, Splitter
from dualplane.schemas.names import tenant_of
from dualplane.worker.streams.active_stream import PendingFrame
from dualplane.worker.streams.reorder_buffer import ReorderBuffer

_PATIENCE = 0.1
"""The share of its deadline for which a frame lets more urgent ones with a weaker claim go first."""
_GIVE_WAY_S = 1.0
"""After a long turn of decoding, a stream's waiting frames are due no sooner than this, whatever their deadline."""
_SPACING, _MOST_SPACING_S = 2, 0.15


class DecodeSpacing:
    """After expensive decoding, a tenant lets others who have credit go first for twice as long as that took.

    Otherwise it could spend all its saved credit at once, on many streams whose deadlines are the earliest.
    """

    def __init__(self) -> None:
        self._until_s: dict[str, float] = {}

    def note(self, tenant: str, decoded_s: float, now_s: float) -> None:
        since_s = max(self._until_s.get(tenant, now_s), now_s)
        self._until_s[tenant] = min(since_s + _SPACING * decoded_s, now_s + _MOST_SPACING_S)

    def giving_way(self, now_s: float) -> Collection[str]:
        self._until_s = {tenant: until_s for tenant, until_s in self._until_s.items() if until_s > now_s}
        return self._until_s.keys()


class Paced(Protocol):
    @property
    def paces(self) -> Mapping[str, DeviceSpeed]:
        """By device."""


Model = TypeVar("Model", bound=Paced)
DueTime = Callable[[ReorderBuffer], float]


def shed_late(flow: ReorderBuffer, service_s: float, now_s: float) -> Iterator[tuple[PendingFrame, str]]:
    """Takes out the live frames that are not worth running, each with the reason."""
    while flow.spec.delivery == "live" and flow.waiting and not flow.waiting[0].is_under_way:
        job = flow.waiting[0]
        if now_s > job.deadline_s:
            reason = f"it waited {now_s - job.sent_s:.3f} s, and the deadline is {flow.spec.deadline:g} s"
        elif len(flow.waiting) > 1 and now_s + service_s + flow.tally.extra_decode_s > job.deadline_s:
            reason = "it could not have finished by its deadline, and a newer frame was waiting"
        else:
            return
        yield flow.waiting.popleft(), reason


def earliest_deadline(flow: ReorderBuffer) -> float:
    """When the stream's next frame is due."""
    job = flow.waiting[0]
    is_live = flow.spec.delivery == "live"
    # Counted from the last turn, or an old backlog would always go before every live frame.
    due_s = job.deadline_s if is_live else max(job.arrived_s, flow.served_s) + flow.spec.deadline
    return max(due_s, flow.long_turn_s + _GIVE_WAY_S) if job.arrived_s <= flow.long_turn_s else due_s


def take_batch(
    ready: Mapping[ReorderBuffer, Model],
    turns: FairQueue,
    splitter: Splitter,
    now_s: float,
    can_decode: Callable[[PendingFrame], bool],
    giving_way: Collection[str] = (),
    due_s: DueTime = earliest_deadline,
) -> tuple[Model, SlotOffer, list[PendingFrame]] | None:
    """`ready` has the flows with a frame waiting, each with its model. None if no free slot should take any."""
    free = [flow for flow in ready if _may_start(flow, now_s, can_decode)]
    pressed = dict.fromkeys((flow.payer for flow in free), False)
    pressed.update((flow.payer, True) for flow in free if _is_pressed(flow, now_s))
    choices = turns.choose(pressed, now_s)
    if giving_way:
        choices.insert(0, {payer for payer in choices[0] if tenant_of(payer) not in giving_way})
    for payers in choices:  # The others get a slow device that the first leave alone.
        if taken := _earliest({flow: ready[flow] for flow in free if flow.payer in payers}, splitter, now_s, due_s):
            return taken
    return None


def _may_start(flow: ReorderBuffer, now_s: float, can_decode: Callable[[PendingFrame], bool]) -> bool:
    job = flow.waiting[0]
    is_allowed = job.has_had_turn or flow.leash.has_slack(now_s)
    return job.is_under_way or (is_allowed and (job.slow is None or can_decode(job)))


def _is_pressed(flow: ReorderBuffer, now_s: float) -> bool:
    """A lossless stream always is, since it has no deadline that would get it its share."""
    return flow.spec.delivery == "lossless" or now_s - flow.waiting[0].sent_s > _PATIENCE * flow.spec.deadline


def _earliest(
    ready: Mapping[ReorderBuffer, Model], splitter: Splitter, now_s: float, due_s: DueTime
) -> tuple[Model, SlotOffer, list[PendingFrame]] | None:
    by_model: dict[Model, list[ReorderBuffer]] = {}
    for flow in sorted(ready, key=due_s):
        by_model.setdefault(ready[flow], []).append(flow)
    busy_until_s = 0.0
    for model, flows in by_model.items():
        waiting = sum(len(flow.waiting) for flow in flows)
        for offer in splitter.offers(model.paces, waiting, now_s, busy_until_s):
            if batch := _fill(offer, flows, now_s, due_s):
                return model, offer, batch
        busy_until_s = splitter.emptied_s(model.paces, waiting, now_s, busy_until_s)
    return None


def _fill(offer: SlotOffer, flows: Sequence[ReorderBuffer], now_s: float, due_s: DueTime) -> list[PendingFrame]:
    turns = [(due_s(flow), order, flow) for order, flow in enumerate(flows) if offer.accepts(_deadline_s(flow))]
    finish_by_s = math.inf
    batch: list[PendingFrame] = []
    while turns and len(batch) < offer.most:
        _, _, flow = heapq.heappop(turns)
        if batch and flow.waiting[0].slow:
            continue
        finish_by_s = min(finish_by_s, _deadline_s(flow))
        if batch and offer.estimate.finish_s(len(batch) + 1) > finish_by_s:
            break
        batch.append(job := flow.waiting.popleft())
        flow.served_s = now_s
        if not job.has_had_turn:
            flow.leash.pull()
        job.has_had_turn = True
        if job.slow:
            break
        if flow.waiting and not flow.waiting[0].suspect and flow.leash.has_slack(now_s):
            heapq.heappush(turns, (due_s(flow), len(flows) + len(batch), flow))
    return batch


def _deadline_s(flow: ReorderBuffer) -> float:
    return flow.waiting[0].deadline_s if flow.spec.delivery == "live" else math.inf
