"""How far the history has got with what was sent to it, and what keeps it from going on."""

from collections.abc import Collection, Sequence

from dualplane.history.reader import QueueReader
from dualplane.runtime.data.plane import Locked, Missing
from dualplane.schemas.errors import Unauthorized
from dualplane.schemas.wire.queues import HistoryKind

_PATIENCE_S = 10.0
"""A gateway may have yet to make our login or a queue, and a predecessor to let go."""
_NO_LOGIN = (
    "RabbitMQ refuses its login; check that a gateway runs, and restart it with the gateway's DUALPLANE_HISTORY_KEY"
)
_NO_QUEUE = "RabbitMQ lacks its queues; check that a gateway runs, without DUALPLANE_KEEP_HISTORY=false"
_SPLIT = (
    "another history service reads the queues, and each has a database of its own; stop one, or give both the same "
    "PostgreSQL in DUALPLANE_HISTORY_DATABASE"
)


def read_until(readers: Sequence[QueueReader], kinds: Collection[HistoryKind]) -> float | None:
    """The Unix time up to which their queues of these kinds are read. 0 if that is unknown, and None if up to now.

    A broker that is out of reach does not count while another answers, since the streams go on through that one.
    """
    behind = [each for each in readers if each.kind in kinds and each.is_behind]
    answering = {(each.tenant, each.kind) for each in readers if not each.is_cut_off}
    counting = (each for each in behind if not (each.is_cut_off and (each.tenant, each.kind) in answering))
    return min((each.read_until for each in counting), default=None)


def broker_outage(readers: Sequence[QueueReader]) -> str | None:
    failures = (each.failure for each in readers if each.is_cut_off and each.failing_s > _PATIENCE_S)
    lines = (
        _NO_LOGIN if isinstance(each, Unauthorized) else _NO_QUEUE if isinstance(each, Missing) else str(each)
        for each in failures
    )
    return next(lines, None)


def split_database(readers: Sequence[QueueReader]) -> str | None:
    """For a service whose database no other can share."""
    is_split = any(isinstance(each.failure, Locked) and each.failing_s > _PATIENCE_S for each in readers)
    return _SPLIT if is_split else None
