"""The SDK. `dualplane.client.blocking` is its twin for programs without asyncio."""

from dualplane.client import blocking
from dualplane.client.cluster import Cluster, connect
from dualplane.client.stream import Stream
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
from dualplane.schemas.explanation import Explanation
from dualplane.schemas.jobs import Job
from dualplane.schemas.results import Classification, Detection, Event, Result
from dualplane.schemas.status import Status
from dualplane.schemas.usage import UsageReport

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
