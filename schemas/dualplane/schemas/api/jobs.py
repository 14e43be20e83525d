"""Batch jobs: what users ask for, and what they are told."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.limits import MAX_FILE_NAME_CHARACTERS, MAX_JOB_FILES, MIB
from dualplane.schemas.local_times import date_and_time, time_zone
from dualplane.schemas.names import PlainName, scoped_name
from dualplane.schemas.site.spec import DeviceType, Fps, Priority
from dualplane.schemas.units import Bytes

FinalState = Literal["succeeded", "failed", "cancelled"]
TimeSource = Literal["name", "header", "start", "estimate"]
Grouping = Literal["hour", "day", "file", "label"]


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("only printable characters are allowed; remove the others")
    return text


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("a program cannot be given the character NUL; remove it")
    return text


def _accepted_by(parse: Callable[[str], object]) -> AfterValidator:
    """Keeps the text as it was written."""

    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


UploadId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Label = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_printable)]
Argument = Annotated[str, Field(max_length=16_384), AfterValidator(_without_nul)]
Image = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$", max_length=255)]


class VideoFile(Value):
    """One of the files of a video job."""

    file: UploadId | None = None
    """What the gateway called it when it was uploaded. None if it was empty or could not be opened."""
    name: Annotated[str, Field(min_length=1, max_length=MAX_FILE_NAME_CHARACTERS), AfterValidator(_printable)]
    """With any folders, and `/` between them. Its results carry this name, and its time is read from it."""


class VideoRequest(Value):
    """Asks for a job that runs a model over uploaded videos."""

    type: Literal["video"] = "video"
    file: UploadId | None = None
    """Short for `files` with one file that has no name."""
    files: tuple[VideoFile, ...] = ()
    left_out: Annotated[dict[Label, Annotated[int, Field(ge=1, le=10**9)]], Field(max_length=100)] = {}
    """How many other files the folder had, by their suffix. It only goes into the job's notes."""
    like: Annotated[str, _accepted_by(scoped_name)] | None = None
    """A stream of the job's tenant, whose settings are copied. `model`, `fps` and `track` take the place of its own."""
    model: PlainName | None = None
    fps: Fps | None = None
    """The rate that the videos are sampled at. By default that of `like`, or else every frame is run."""
    track: bool | None = None
    start: Annotated[str, _accepted_by(date_and_time)] | None = None
    """When the first file was recorded, such as `2026-05-04 09:30:00`. By default the files tell."""
    timezone: Annotated[str, _accepted_by(time_zone)] = "UTC"
    """For the times in names and in `start` that have none, and for counts by hour or day."""

    @property
    def videos(self) -> tuple[VideoFile, ...]:
        return (VideoFile(file=self.file, name="video"),) if self.file else self.files

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.model or self.like):
            raise ValueError("a video job needs a model; give model, or a stream to copy as like")
        if bool(self.file) == bool(self.files) or not any(each.file for each in self.videos):
            raise ValueError("give either file or files, with at least one video that was uploaded")
        if len(self.files) > MAX_JOB_FILES:
            raise ValueError(f"a job may have {MAX_JOB_FILES:,} files, not {len(self.files):,}; submit them in parts")
        if len({each.name for each in self.files}) < len(self.files):
            raise ValueError("two files have the same name; put their folders before it, as in monday/door.mp4")
        return self


class VideoWork(Value):
    """A job that runs a model over uploaded videos."""

    type: Literal["video"] = "video"
    file: UploadId
    """The first of them. The job's plan, in the gateway's folder, has them all."""
    model: PlainName
    fps: Fps | None = None
    track: bool = False


class ContainerWork(Value):
    """A job that runs a container."""

    type: Literal["container"] = "container"
    image: Image
    command: Annotated[tuple[Argument, ...], Field(max_length=256)] = ()
    """By default the image's own."""
    env: Annotated[
        dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=100)], Argument], Field(max_length=64)
    ] = Field({}, repr=False)
    """Never shown, and not kept in the history."""
    gpus: Annotated[int, Field(ge=0, le=64)] = 0
    gpu_types: Annotated[tuple[DeviceType, ...], Field(max_length=16)] = ()
    """Only these will do. By default any does."""
    cpus: Annotated[float, Field(ge=0.1, le=1024)] = 1.0
    memory: Annotated[Bytes, Field(ge=16 * MIB)] = 1024 * MIB


Work = Annotated[VideoWork | ContainerWork, Field(discriminator="type")]


class JobRequest(Value):
    """Submits a job."""

    work: Annotated[VideoRequest | ContainerWork, Field(discriminator="type")]
    tenant: PlainName | None = None
    """By default the token's own, or else `default`."""
    name: Label | None = None
    user: Label | None = None
    """Whose earlier jobs say how long this one will take. By default the token's name."""
    priority: Priority = 0
    """Among its tenant's jobs, a higher one starts first."""


class Duration(Value):
    """A predicted run time: its median, and the interval that holds four runs of five."""

    low_s: float
    median_s: float
    high_s: float


class Count(Value):
    """How many objects crossed a line in one direction, or entered a zone."""

    group: str | None = None
    """The hour, day, file or label, where counts are divided by one."""
    line: str | None = None
    direction: str | None = None
    zone: str | None = None
    count: int


class Job(Value):
    """A job and its present state. Times are Unix times."""

    id: str
    tenant: str
    name: str | None
    user: str
    type: str
    """`video` or `container`."""
    runs: str
    """Its model or its image."""
    state: str
    """`waiting`, `running`, `succeeded`, `failed` or `cancelled`. The list may grow."""
    reason: str | None = None
    """Why it waits, or why it failed."""
    progress: float | None = None
    """From 0 to 1: a video's frames, or a container's time against its predicted duration."""
    runner: str | None
    device: str | None
    """`cpu`, or the name of its GPUs."""
    preemptions: int
    exit_code: int | None = None
    submitted_at: float
    started_at: float | None
    ended_at: float | None = None
    predicted_start: float | None = None
    predicted_end: float | None = None
    predicted_duration: Duration | None = None
    notes: list[str] = []
    """Of a video job: where its times come from, which files are joined, and what was left out."""
    counts: list[Count] = []
    """Of a video job so far: one for each zone, and for each direction of each line."""

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None


class JobList(Value):
    """The jobs that were asked for."""

    jobs: list[Job]


class FileReport(Value):
    """One file of a video job."""

    name: str
    recording: int | None
    """Files with the same number are one recording. None if it cannot be read."""
    starts_at: float | None
    """The Unix time of its first frame, if that is known."""
    time_from: str | None
    """`name`, `header`, `start` or `estimate`. The list may grow."""
    duration_s: float
    frames: int
    """How many have a result so far."""
    failure: str | None


class VideoReport(Value):
    """What a video job has found so far."""

    timezone: str
    files: list[FileReport]
    """In the order in which they run."""
    counts: list[Count]


class UploadedVideo(Value):
    """The name by which a job's `file` refers to an uploaded video."""

    file: str


class UnusedVideos(Value):
    """Uploads that are no longer wanted."""

    files: Annotated[list[UploadId], Field(max_length=MAX_JOB_FILES)]
