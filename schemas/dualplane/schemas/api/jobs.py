"""Batch jobs: what users ask for, and what they are told."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from dualplane.schemas.codec import Value
from dualplane.schemas.limits import MIB
from dualplane.schemas.names import PlainName
from dualplane.schemas.site.spec import DeviceType, Fps, Priority
from dualplane.schemas.units import Bytes

FinalState = Literal["succeeded", "failed", "cancelled"]


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("only printable characters are allowed; remove the others")
    return text


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("a program cannot be given the character NUL; remove it")
    return text


Label = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_printable)]
Argument = Annotated[str, Field(max_length=16_384), AfterValidator(_without_nul)]
Image = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$", max_length=255)]


class VideoWork(Value):
    """A job that runs a model over an uploaded video."""

    type: Literal["video"] = "video"
    file: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    """What the gateway called it when it was uploaded."""
    model: PlainName
    fps: Fps | None = None
    """The rate that the video is sampled at. By default every frame is run."""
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

    work: Work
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

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None


class JobList(Value):
    """The jobs that were asked for."""

    jobs: list[Job]


class UploadedVideo(Value):
    """The name by which a job's `file` refers to an uploaded video."""

    file: str
