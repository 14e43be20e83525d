"""The SDK: `connect`, and what it returns and raises. `dualplane.client.blocking` has it without asyncio."""

from dualplane.client import blocking
from dualplane.client.cluster import Cluster, connect
from dualplane.client.stream import Stream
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
    "Detection",
    "DualplaneError",
    "Event",
    "Explanation",
    "Forbidden",
    "InvalidInput",
    "Job",
    "NotFound",
    "Refused",
    "Result",
    "Status",
    "Stream",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "UsageReport",
    "blocking",
    "connect",
]
