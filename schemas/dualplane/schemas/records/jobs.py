"""What the cluster stores about jobs. A record's name is the job's id, and times are Unix times."""

from typing import ClassVar

from dualplane.schemas.api.jobs import Count, Duration, FinalState, VideoWork, Work
from dualplane.schemas.codec import Value
from dualplane.schemas.records.base import DesiredRecord, Record, RecordWithSecrets
from dualplane.schemas.site.spec import StreamSpec


class JobRecord(RecordWithSecrets):
    """A job that has not ended. A gateway writes it, and the scheduler deletes it once it is a `PastJob`."""

    kind: ClassVar[str] = "job"
    v: ClassVar[int] = 3
    tenant: str
    user: str
    label: str | None = None
    priority: int = 0
    work: Work
    submitted_at: float
    cancelled: bool = False
    settings: StreamSpec | None = None
    """What a video job runs with. None if an earlier release stored it, which had only those of its `work`."""
    notes: list[str] = []

    @property
    def least_v(self) -> int:
        return 3 if self.settings else super().least_v

    @property
    def video_settings(self) -> StreamSpec:
        assert isinstance(self.work, VideoWork)
        return self.settings or StreamSpec(model=self.work.model, fps=self.work.fps, track=self.work.track)

    @property
    def models(self) -> tuple[str, ...]:
        return self.video_settings.models if isinstance(self.work, VideoWork) else ()


class Attempt(Value):
    """One start of a job. One that is preempted starts afresh, with the next number."""

    number: int
    started_at: float
    runner: str | None = None
    """None for a video job, whose frames go through a stream."""
    device: str = "cpu"
    """`cpu`, or the name of its GPUs."""
    gpus: tuple[str, ...] = ()
    """Their ids at the runner."""


class JobRun(Record):
    """Where a job runs, or why it waits. Only the scheduler writes these. A job without one waits."""

    kind: ClassVar[str] = "job-run"
    attempt: Attempt | None = None
    """None while it waits."""
    stopping: bool = False
    """It was preempted, cancelled or given up for lost, and holds its devices until its container is gone."""
    attempts: int = 0
    preemptions: int = 0
    lost: tuple[Attempt, ...] = ()
    """The attempts whose runners fell silent. One may yet turn out to have succeeded."""
    reason: str | None = None
    predicted_start: float | None = None
    predicted_end: float | None = None


class JobProgress(Record):
    """How far a video job has come. Only gateways write these."""

    kind: ClassVar[str] = "job-progress"
    frames_done: int = 0
    frames_expected: int | None = None
    counts: list[Count] = []
    ending: FinalState | None = None
    reason: str | None = None


class JobForecast(Record):
    """How long a container job will run. Only predictors write these."""

    kind: ClassVar[str] = "job-forecast"
    durations: dict[str, Duration]
    """By `cpu` or a GPU's name."""
    method: str


class PastJob(Record):
    """A job that has ended. Only the scheduler writes these."""

    kind: ClassVar[str] = "past-job"
    job: JobRecord
    """Without its variables and its settings."""
    state: FinalState
    reason: str | None = None
    exit_code: int | None = None
    attempt: Attempt | None = None
    """The last."""
    preemptions: int = 0
    ended_at: float
    counts: list[Count] = []

    @property
    def duration_s(self) -> float | None:
        return max(self.ended_at - self.attempt.started_at, 0.0) if self.attempt else None


class ImageRecord(DesiredRecord):
    """Allows container jobs to use the images that its name matches."""

    kind: ClassVar[str] = "image"


LIVE_JOB_RECORDS: tuple[type[Record], ...] = (JobRecord, JobRun, JobProgress, JobForecast)
