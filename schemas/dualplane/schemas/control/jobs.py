"""What the scheduler, the runners, the gateway and the ingest service say to each other about jobs."""

from typing import ClassVar, Literal, Self

from pydantic import Field, ValidationError

from dualplane.schemas.api.jobs import ContainerWork, TimeSource
from dualplane.schemas.codec import Message, Value
from dualplane.schemas.records.jobs import Attempt
from dualplane.schemas.wire.results import Result

LEASE_S = 50.0
"""A runner's jobs are paused this long after it last reached NATS."""
KILL_AFTER_S = LEASE_S + 20.0
"""And killed after this long, if the cluster seems to go on without it."""

Interruption = Literal["stopped", "lease", "restart"]
"""Its runner told it to stop, its lease ran out, or Docker or the box restarted."""


class JobReport(Value):
    """The state of one container. A runner's heartbeat has it until the runner is told to remove it."""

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


class JobAssignment(Value):
    """All that a runner needs to start one attempt of a job."""

    job: str
    tenant: str
    attempt: Attempt
    work: ContainerWork
    sealed: bytes | None = Field(None, repr=False)
    """Its variables."""


class JobAssignmentUpdate(Message):
    """The difference between what a runner reported and what it should hold. Safe to repeat."""

    kind: ClassVar[str] = "job-orders"
    v: ClassVar[int] = 2
    start: list[JobAssignment] = []
    remove: dict[str, int] = {}
    """By job, the attempt up to which its containers are to be stopped and removed, and never started again."""
    keep_finished: list[str] = []
    """Jobs in `remove` whose ending still counts. If one has finished by itself, it stays and is reported."""

    @property
    def least_v(self) -> int:
        return 2 if any(assignment.sealed for assignment in self.start) else 1


class HeldAttempt(Value):
    """An attempt whose container a runner still has."""

    job: str
    number: int
    image: str


class CheckAttempts(Message):
    """A runner, which may not read the store, asks the schedulers and gateways whether its attempts still count."""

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


_SOURCE_PREFIX = "~job:"


def job_source(job: str, take: str | None) -> str:
    return f"{_SOURCE_PREFIX}{job}:{take or ''}"


class VideoFacts(Value):
    """What a video's header says."""

    size: tuple[int, int]
    rate: float
    duration_s: float
    first_timestamp_s: float = 0.0
    created_at: float | None = None


class Segment(Value):
    """One file of a video job, and its place in a recording."""

    file: str | None
    name: str
    failure: str | None = None
    """Why it cannot be read at all. It then has none of the rest."""
    recording: int | None = None
    starts_at: float | None = None
    """The Unix time of its first frame."""
    time_from: TimeSource | None = None
    start_s: float = 0.0
    """From the start of its recording."""
    repeats_s: float = 0.0
    """So much of its start is also in the file before, and is not run again."""
    duration_s: float = 0.0
    rate: float = 0.0


class VideoPlan(Message):
    """A video job's files, in the order in which they run. It never changes, and is too large for the store."""

    kind: ClassVar[str] = "video-plan"
    segments: list[Segment]
    timezone: str = "UTC"
    lines: list[str] = []
    zones: list[str] = []
    cooldown_s: float = 0.0
    """The longest of its zones'."""


class FilePosition(Value):
    """A file's place in the plan, and the number of its first frame."""

    file: int = 0
    frame: int = 0


class VideoStart(Value):
    """Where and at what rate an ingest service is to read a job's videos."""

    segments: list[Segment]
    position: FilePosition
    """Reading starts there."""
    skip: int
    """The frames below this number are not sent."""
    fps: float | None
    submitted_at: float
    """The clock of a recording whose time is not known starts here. No result in the log shows it."""


class FileFailure(Value):
    """An ingest service tells the gateway that it could not read all of a file."""

    reason: str


class VideoFrameMeta(Value):
    """The `meta` of a video job's frame. After the last frame comes one without an image, which is the end."""

    frame: int
    """Its number in the whole job."""
    file: int = 0
    """The place of its file in the plan."""
    offset_s: float = 0.0
    is_end: bool = False
    failure: str | None = None
    """Only in an end that an earlier release has queued."""

    @classmethod
    def of(cls, result: Result) -> Self | None:
        """None for an outcome that only reports a gap."""
        try:
            return cls.model_validate(result.meta)
        except ValidationError:
            return None
