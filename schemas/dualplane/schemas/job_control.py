"""What the scheduler and the runners say to each other."""

from typing import ClassVar, Literal

from pydantic import Field

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.job_records import Attempt
from dualplane.schemas.jobs import ContainerWork

LEASE_S = 50.0
"""A runner's jobs are paused this long after it last reached NATS."""
KILL_AFTER_S = LEASE_S + 20.0
"""And killed after this long, if the cluster seems to go on without it."""

Interruption = Literal["stopped", "lease", "restart"]
"""Its runner told it to stop, its lease ran out, or Docker or the box restarted."""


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
    interrupted: Interruption | None = None
    """Why it did not run to its own end. Its exit code then says nothing."""

    @property
    def has_finished(self) -> bool:
        """It ran to its own end, good or bad."""
        return self.state == "ended" and self.exit_code is not None and not self.interrupted


class JobDuty(Value):
    job: str
    tenant: str
    attempt: Attempt
    work: ContainerWork
    sealed: bytes | None = Field(None, repr=False)
    """Its variables."""


class JobOrders(Message):
    """The difference between what a runner reported and what it should hold. Safe to repeat."""

    kind: ClassVar[str] = "job-orders"
    v: ClassVar[int] = 2
    start: list[JobDuty] = []
    remove: dict[str, int] = {}
    """By job, the attempt up to which its containers are to be stopped and removed, and never started again."""
    keep_finished: list[str] = []
    """Jobs in `remove` whose ending still counts. If one has finished by itself, it stays and is reported."""

    @property
    def least_v(self) -> int:
        return 2 if any(duty.sealed for duty in self.start) else 1


class HeldAttempt(Value):
    job: str
    number: int
    image: str


class CheckAttempts(Message):
    """From a runner, which may not read the store, to the schedulers and gateways."""

    kind: ClassVar[str] = "check-attempts"
    runner: str
    ticket: str
    attempts: list[HeldAttempt]


class AttemptsChecked(Message):
    """What the store said of those attempts after the question had arrived."""

    kind: ClassVar[str] = "attempts-checked"
    ticket: str
    superseded: list[HeldAttempt] = []
    forbidden_images: list[str] = []


class LogSize(Value):
    """The gateway's answer to a piece of a container's output. The next piece starts there."""

    size: int
