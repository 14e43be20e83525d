"""Which frames are shed, and which run next: earliest deadline first, batched across streams that share a model. Pure.

Only tenants whose turn it is take part. A batch never waits to fill. Frames gather while the slots are busy, so batches
grow with the load. A frame whose image is slow to decode is a batch by itself, and may need many turns.
"""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.policy.batching.splitting import SlotOffer, Splitter
from dualplane.schemas.names import tenant_of
from dualplane.worker.models.registry import LoadedModel
from dualplane.worker.streams.active_stream import ActiveStream, PendingFrame

_PATIENCE = 0.1
"""The share of its deadline for which a frame lets more urgent ones with a weaker claim go first."""
_YIELD_S = 1.0
"""After a long turn of decoding, a stream's waiting frames are due no sooner than this, whatever their deadline."""
_LASTING_S = 1.0
_SAFETY, _RETURN_S = 1.15, 0.01
"""A batch may take that many times as long as expected, and then its results must reach their subscribers."""
_SPACING, _MOST_SPACING_S = 2, 0.15
_CHECKS_PER_LIMIT = 4
"""Checking a tenant's waiting bytes at each frame would cost too much with hundreds of streams."""

DueTime = Callable[[ActiveStream], float]


class DecodeSpacing:
    """After expensive decoding, a tenant lets others who have credit go first for twice as long as that took.

    Otherwise it could spend all its saved credit at once, on many streams whose deadlines are the earliest.
    """

    def __init__(self) -> None:
        self._until_s: dict[str, float] = {}

    def note(self, tenant: str, decoded_s: float, now_s: float) -> None:
        since_s = max(self._until_s.get(tenant, now_s), now_s)
        self._until_s[tenant] = min(since_s + _SPACING * decoded_s, now_s + _MOST_SPACING_S)

    def yielding(self, now_s: float) -> Collection[str]:
        self._until_s = {tenant: until_s for tenant, until_s in self._until_s.items() if until_s > now_s}
        return self._until_s.keys()


class Backlogs:
    """Tells a tenant whose live frames keep queueing from one whose cameras have only sent at the same moment."""

    def __init__(self) -> None:
        self._since_s: dict[str, float] = {}

    def lasting(self, streams: Iterable[ActiveStream], now_s: float) -> set[str]:
        """Call it whenever a slot is free. Returns the payers that have several frames waiting, and long had some."""
        waiting = Counter[str]()
        for stream in streams:
            if stream.spec.delivery == "live" and stream.waiting:
                waiting[stream.payer] += len(stream.waiting)
        self._since_s = {payer: self._since_s.get(payer, now_s) for payer in waiting}
        return {payer for payer, frames in waiting.items() if frames > 1 and now_s - self._since_s[payer] > _LASTING_S}


def shed_late(
    stream: ActiveStream, service_s: float, now_s: float, *, is_backlogged: bool = False
) -> Iterator[tuple[PendingFrame, str]]:
    """Takes out the live frames that are not worth running, each with the reason."""
    needed_s = stream.runs * service_s + stream.stats.extra_decode_s
    while stream.spec.delivery == "live" and stream.waiting and not stream.waiting[0].holds_process:
        frame = stream.waiting[0]
        if now_s > frame.deadline_s:
            reason = f"it waited {now_s - frame.sent_s:.3f} s, and the deadline is {stream.spec.deadline:g} s"
        elif len(stream.waiting) > 1 and now_s + needed_s > frame.deadline_s:
            reason = "it could not have finished by its deadline, and a newer frame was waiting"
        elif is_backlogged and _gives_way(frame, needed_s, now_s):
            reason = "it would have missed its deadline, and other frames were waiting"
        else:
            return
        yield stream.waiting.popleft(), reason


def _gives_way(frame: PendingFrame, needed_s: float, now_s: float) -> bool:
    """One that will be late does, unless its stream is never on time, or would fall below its `min_fps`."""
    stream, spec = frame.stream, frame.stream.spec
    is_late = now_s + needed_s > _finish_by_s(stream, now_s)
    return is_late and _SAFETY * needed_s + _RETURN_S < spec.deadline and now_s - stream.served_s < 1 / spec.min_fps


def earliest_deadline(stream: ActiveStream) -> float:
    """When the stream's next frame is due."""
    frame = stream.waiting[0]
    is_live = stream.spec.delivery == "live"
    # Counted from the last turn, or an old backlog would always go before every live frame.
    due_s = frame.deadline_s if is_live else max(frame.arrived_s, stream.served_s) + stream.spec.deadline
    return max(due_s, stream.long_turn_s + _YIELD_S) if frame.arrived_s <= stream.long_turn_s else due_s


def take_batch(
    ready: Mapping[ActiveStream, LoadedModel],
    fair_queue: FairQueue,
    splitter: Splitter,
    now_s: float,
    can_decode: Callable[[PendingFrame], bool],
    yielding: Collection[str] = (),
    due_s: DueTime = earliest_deadline,
) -> tuple[LoadedModel, SlotOffer, list[PendingFrame]] | None:
    """`ready` has the streams with a frame waiting, each with its model. None if no free slot should take any."""
    free = [stream for stream in ready if _may_start(stream, now_s, can_decode)]
    urgent = dict.fromkeys((stream.payer for stream in free), False)
    urgent.update((stream.payer, True) for stream in free if _is_urgent(stream, now_s))
    choices = fair_queue.choose(urgent, now_s)
    if yielding:
        choices.insert(0, {payer for payer in choices[0] if tenant_of(payer) not in yielding})
    for payers in choices:  # The others get a slow device that the first leave alone.
        theirs = {stream: ready[stream] for stream in free if stream.payer in payers}
        if taken := _earliest(theirs, splitter, now_s, due_s):
            return taken
    return None


def _may_start(stream: ActiveStream, now_s: float, can_decode: Callable[[PendingFrame], bool]) -> bool:
    frame = stream.waiting[0]
    is_allowed = frame.has_started or stream.token_bucket.has_token(now_s)
    return frame.holds_process or (is_allowed and (frame.slow is None or can_decode(frame)))


def _is_urgent(stream: ActiveStream, now_s: float) -> bool:
    """A lossless stream always is, since it has no deadline that would get it its share."""
    return stream.spec.delivery == "lossless" or now_s - stream.waiting[0].sent_s > _PATIENCE * stream.spec.deadline


def _earliest(
    ready: Mapping[ActiveStream, LoadedModel], splitter: Splitter, now_s: float, due_s: DueTime
) -> tuple[LoadedModel, SlotOffer, list[PendingFrame]] | None:
    by_model: dict[LoadedModel, list[ActiveStream]] = {}
    for stream in sorted(ready, key=due_s):
        by_model.setdefault(ready[stream], []).append(stream)
    busy_until_s = 0.0
    for model, streams in by_model.items():
        waiting = round(sum(len(stream.waiting) * stream.runs for stream in streams))
        for offer in splitter.offers(model.speeds, waiting, now_s, busy_until_s):
            if batch := _fill(offer, streams, now_s, due_s):
                return model, offer, batch
        busy_until_s = splitter.emptied_s(model.speeds, waiting, now_s, busy_until_s)
    return None


def _fill(offer: SlotOffer, streams: Sequence[ActiveStream], now_s: float, due_s: DueTime) -> list[PendingFrame]:
    """The offer's units are runs of the model, of which a frame with tiles takes many."""
    heap = [
        (due_s(each), n, each) for n, each in enumerate(streams) if offer.accepts(_finish_by_s(each, now_s), each.runs)
    ]
    finish_by_s, runs = math.inf, 0.0
    batch: list[PendingFrame] = []
    while heap and runs < offer.most:
        _, _, stream = heapq.heappop(heap)
        if batch and (stream.waiting[0].slow or runs + stream.runs > offer.most):
            continue
        finish_by_s = min(finish_by_s, _finish_by_s(stream, now_s))
        if batch and offer.estimate.finish_s(runs + stream.runs) > finish_by_s:
            break
        runs += stream.runs
        batch.append(frame := stream.waiting.popleft())
        stream.served_s = now_s
        if not frame.has_started:
            stream.token_bucket.take()
        frame.has_started = True
        if frame.slow:
            break
        if stream.waiting and not stream.waiting[0].maybe_poison and stream.token_bucket.has_token(now_s):
            heapq.heappush(heap, (due_s(stream), len(streams) + len(batch), stream))
    return batch


def _finish_by_s(stream: ActiveStream, now_s: float) -> float:
    """When its next frame must be expected to be done, to be safely on time."""
    if stream.spec.delivery != "live":
        return math.inf
    return now_s + (stream.waiting[0].deadline_s - _RETURN_S - now_s) / _SAFETY


class WaitingLimits:
    """Bounds the bytes of each tenant's waiting live frames. The broker's prefetch counts messages, of any size."""

    def __init__(self) -> None:
        self.max_bytes: Mapping[str, int] = {}
        self._arrived_bytes = Counter[str]()

    def shed(self, grown: ActiveStream, streams: Iterable[ActiveStream]) -> Iterator[PendingFrame]:
        """Takes out the oldest frames of the tenant's streams that have most waiting, after `grown` has got some."""
        tenant, arrived_bytes, grown.arrived_bytes = grown.tenant, grown.arrived_bytes, 0
        if tenant not in self.max_bytes or grown.spec.delivery != "live" or not grown.waiting:
            return
        self._arrived_bytes[tenant] += arrived_bytes
        if self._arrived_bytes[tenant] * _CHECKS_PER_LIMIT < self.max_bytes[tenant]:
            return
        del self._arrived_bytes[tenant]
        own = [stream for stream in streams if stream.tenant == tenant and stream.spec.delivery == "live"]
        # One that holds a decoding process is being worked on, and gives the process back only at the end of a turn.
        waiting = {stream: deque(frame for frame in stream.waiting if not frame.holds_process) for stream in own}
        sizes = {stream: sum(len(frame.image) for frame in frames) for stream, frames in waiting.items()}
        while sum(sizes.values()) > self.max_bytes[tenant]:
            fullest = max(sizes, key=sizes.__getitem__)
            fullest.waiting.remove(frame := waiting[fullest].popleft())
            sizes[fullest] -= len(frame.image)
            yield frame
