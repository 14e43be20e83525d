"""What the runner asks of a container engine."""

from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple, Protocol

from dualplane.schemas.job_control import JobDuty


class Container(NamedTuple):
    state: Literal["created", "running", "ended"]
    started_at: float | None = None
    ended_at: float | None = None
    exit_code: int | None = None
    ran_out_of_memory: bool = False


class Engine(Protocol):
    """A call raises `Refused` if the job cannot run, and `Unavailable` if it is worth trying again."""

    async def ping(self) -> None: ...

    async def duties(self) -> list[JobDuty]:
        """Of all this runner's containers, without their commands and variables."""

    async def inspect(self, duty: JobDuty) -> Container | None: ...

    async def fetch(self, image: str) -> None:
        """Pulls it if it is missing."""

    async def create(self, duty: JobDuty) -> None: ...

    async def start(self, duty: JobDuty) -> None:
        """It would also start one that has ended, so inspect it first."""

    async def signal(self, duty: JobDuty, signal: Literal["SIGTERM", "SIGKILL"]) -> None: ...

    async def remove(self, duty: JobDuty) -> None: ...

    def output(self, duty: JobDuty, *, follow: bool) -> AsyncGenerator[bytes, None]:
        """From its first byte, in pieces of at most 1 MiB."""
