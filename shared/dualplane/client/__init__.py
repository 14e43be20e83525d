"""The SDK: `connect`, and what it returns and raises. `dualplane.client.blocking` has it without asyncio."""

from dualplane.client import blocking
from dualplane.client.cluster import Cluster, connect
from dualplane.client.stream import Stream
from dualplane.schemas.api.history import Counts, EventPage, Outcomes, StoredEvent, Uptime
from dualplane.schemas.api.jobs import Job
from dualplane.schemas.api.status import Explanation, Status
from dualplane.schemas.api.usage import UsageReport
from dualplane.schemas.errors import (
    DualplaneError,
    Forbidden,
    InvalidInput,
    NotFound,
    Refused,
    TooLarge,
    Unauthorized,
    Unavailable,
)
from dualplane.schemas.wire.results import Classification, Detection, Event, Result

__all__ = [
    "Classification",
    "Cluster",
    "Counts",
    "Detection",
    "DualplaneError",
    "Event",
    "EventPage",
    "Explanation",
    "Forbidden",
    "InvalidInput",
    "Job",
    "NotFound",
    "Outcomes",
    "Refused",
    "Result",
    "Status",
    "StoredEvent",
    "Stream",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Uptime",
    "UsageReport",
    "blocking",
    "connect",
]
