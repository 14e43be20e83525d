"""What the scheduler and the runners say to each other."""

from typing import ClassVar, Literal

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.job_records import Attempt
from dualplane.schemas.jobs import ContainerWork


class JobReport(Value):
    """In a runner's heartbeat, for each container that it has, until it is told to remove it."""

    job: str
    attempt: int
    state: Literal["starting", "running", "stopping", "ended"]
    exit_code: int | None = None
    """None for one that ended without having started."""
    reason: str | None = None
    started_at: float | None = None
    ended_at: float | None = None


class JobDuty(Value):
    job: str
    tenant: str
    attempt: Attempt
    work: ContainerWork


class JobOrders(Message):
    """The difference between what a runner reported and what it should hold. Safe to repeat."""

    kind: ClassVar[str] = "job-orders"
    start: list[JobDuty] = []
    remove: dict[str, int] = {}
    """By job, the attempt up to which its containers are to be stopped and removed, and never started again."""


class LogSize(Value):
    """The gateway's answer to a piece of a container's output. The next piece starts there."""

    size: int
