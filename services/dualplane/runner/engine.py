"""What the runner asks of a container engine."""

from collections.abc import AsyncGenerator, Callable
from typing import Literal, NamedTuple, Protocol

from dualplane.schemas.control.jobs import JobAssignment

GuardState = Literal["alive", "expired", "terminated", "killed"]
"""Of the container that enforces a job's lease. SIGTERM from a box that shuts down leaves it `terminated`."""


class Deadlines(NamedTuple):
    """When a job's guard pauses it and kills it, unless the lease is renewed."""

    pause_in_s: float
    """It never brings the pause forward."""
    kill_in_s: float
    may_resume: bool
    """If not, a job that is paused is killed, since it may be running elsewhere."""


class Container(NamedTuple):
    """The state of a job's container and of its guard."""

    state: Literal["created", "running", "ended"]
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    ran_out_of_memory: bool = False
    was_signalled: bool = False
    """A runner, this one or one before it, told it to stop while it ran."""
    guard: GuardState = "alive"
    guard_ended_at: float | None = None


class ContainerEngine(Protocol):
    """Runs jobs' containers. A call raises `Refused` if the job cannot run, and `Unavailable` if a retry may help."""

    async def ping(self) -> None: ...

    async def assignments(self) -> list[JobAssignment]:
        """Of all this runner's containers, without their commands and variables."""

    async def inspect(self, assignment: JobAssignment) -> Container | None: ...

    async def fetch(self, image: str) -> None:
        """Pulls it if it is missing."""

    async def create(self, assignment: JobAssignment) -> None: ...

    async def renew(self, assignment: JobAssignment, deadlines: Callable[[], Deadlines]) -> None:
        """They hold whatever becomes of the runner or the engine. Call it before `start`."""

    async def start(self, assignment: JobAssignment) -> None:
        """It would also start one that has ended, so inspect it first."""

    async def signal(self, assignment: JobAssignment, signal: Literal["SIGTERM", "SIGKILL"]) -> None:
        """If it reaches the program, the container has `was_signalled` for good."""

    async def remove(self, assignment: JobAssignment) -> None: ...

    def output(self, assignment: JobAssignment, *, follow: bool) -> AsyncGenerator[bytes, None]:
        """From its first byte, in pieces of at most 1 MiB."""
