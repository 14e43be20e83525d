"""`dualplane job`: videos and containers that run on what the streams leave idle."""

import getpass
import os
import sys
import time
from functools import partial
from typing import Annotated, Any

import typer

from dualplane.cli.terminal import Json, progress_bars, report_reply, say, stderr
from dualplane.cli.views.tables import jobs_table, summary
from dualplane.cli.views.videos import event_lines, job_details
from dualplane.client import InvalidInput, Job, NotFound, Unavailable
from dualplane.client.blocking import Cluster, connect
from dualplane.schemas.api.jobs import Grouping, JobList, VideoReport

app = typer.Typer(no_args_is_help=True, help="Submit and follow batch jobs.")

Id = Annotated[str, typer.Argument(help="The job's id, as `dualplane job list` shows it.")]
_VIDEO, _CONTAINER = "A video job", "A container job"


@app.command()
def submit(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="VIDEO... | -- COMMAND...", help="Files or folders, or the container's command."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model to run on the videos.", rich_help_panel=_VIDEO)] = None,
    like: Annotated[
        str | None,
        typer.Option(
            metavar="STREAM", help="Copy this stream's model, zones, lines, masks and stages.", rich_help_panel=_VIDEO
        ),
    ] = None,
    fps: Annotated[float | None, typer.Option(help="Frames a second to sample.", rich_help_panel=_VIDEO)] = None,
    track: Annotated[
        bool | None,
        typer.Option("--track/--no-track", help="Add track ids.", show_default=False, rich_help_panel=_VIDEO),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="When the first file begins, such as '2026-05-04 09:30:00'. By default the files tell.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option(
            metavar="ZONE",
            help="Of the recorder's clock, such as Europe/Berlin. By default this computer's.",
            rich_help_panel=_VIDEO,
        ),
    ] = None,
    image: Annotated[
        str | None, typer.Option(help="An image that the site file allows.", rich_help_panel=_CONTAINER)
    ] = None,
    gpus: Annotated[int | None, typer.Option(help="Whole GPUs, on one box.", rich_help_panel=_CONTAINER)] = None,
    gpu_type: Annotated[
        list[str] | None,
        typer.Option(help="Only this type, such as A100. May be repeated.", rich_help_panel=_CONTAINER),
    ] = None,
    cpus: Annotated[float | None, typer.Option(help="Cores; 1 by default.", rich_help_panel=_CONTAINER)] = None,
    memory: Annotated[str | None, typer.Option(help="Memory; 1GiB by default.", rich_help_panel=_CONTAINER)] = None,
    env: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE, or NAME to pass on your own.", rich_help_panel=_CONTAINER)
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="By default the token's tenant.")] = None,
    name: Annotated[str | None, typer.Option(help="A name to show in the list.")] = None,
    user: Annotated[str | None, typer.Option(help="Whose job it is. By default your login name.")] = None,
    priority: Annotated[int, typer.Option(help="Among the tenant's jobs, higher starts first.")] = 0,
    as_json: Json = False,
) -> None:
    """Submit videos with --model or --like, or a container with --image. Prints the job's id."""
    video = _given(model=model, like=like, fps=fps, track=track, start=start, timezone=timezone)
    container = _given(
        image=image, gpus=gpus, gpu_types=gpu_type, cpus=cpus, memory=memory, env=env and _variables(env)
    )
    common = _given(tenant=tenant, name=name, user=user or _login_name(), priority=priority)
    if (video and container) or not (model or like or image):
        raise InvalidInput(
            "give either videos with --model or --like, or --image and a command, each with only its own flags"
        )
    with connect() as cluster:
        if video:
            with progress_bars(in_bytes=True) as progress:
                shown = partial(progress, "uploading") if stderr.is_terminal else None
                job = cluster.jobs.submit_video(words or (), **video, **common, on_progress=shown)
        else:
            job = cluster.jobs.submit_container(command=words or (), **container, **common)
    for note in () if as_json else job.notes:
        say(note)
    report_reply(job, job.id, as_json=as_json)


@app.command("list")
def list_jobs(
    ended: Annotated[int, typer.Option(min=0, max=10_000, help="How many ended jobs to show.")] = 20,
    as_json: Json = False,
) -> None:
    """Show jobs, with their progress and when they should start and end."""
    with connect() as cluster:
        jobs = cluster.jobs.list(ended=ended)
    report_reply(JobList(jobs=jobs), jobs_table(jobs, time.time()) if jobs else "no jobs", as_json=as_json)


@app.command()
def show(
    job: Id,
    by: Annotated[Grouping | None, typer.Option(help="Divide the counts by this.")] = None,
    files: Annotated[bool, typer.Option("--files", help="List every file, with its time.")] = False,
    as_json: Json = False,
) -> None:
    """Show a job's state, and a video job's counts so far."""
    with connect() as cluster:
        found = cluster.jobs.get(job)
        videos = _report_of(cluster, found, by)
    reply = found.model_dump(mode="json") | (videos.model_dump(mode="json") if videos else {})
    report_reply(reply, job_details(found, videos, by, all_files=files), as_json=as_json)


@app.command()
def logs(
    job: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    events: Annotated[bool, typer.Option("--events", help="Print only a video job's events, one a line.")] = False,
) -> None:
    """Print a container's output, or a video job's results as JSON Lines."""
    with connect() as cluster:
        if events and cluster.jobs.get(job).type != "video":
            raise InvalidInput("only a video job has events; leave out --events")
        pieces = cluster.jobs.logs(job, follow=follow)
        for piece in event_lines(pieces) if events else pieces:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()


@app.command()
def wait(
    job: Id,
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds to wait. By default there is no limit.")] = None,
    as_json: Json = False,
) -> None:
    """Wait until a job has ended, and show its counts. Exits with 0 only if it succeeded."""
    with connect() as cluster:
        ended = _watch(cluster, job, timeout)
        videos = None if as_json else _report_of(cluster, ended, None)
    report_reply(ended, job_details(ended, videos), as_json=as_json)
    raise typer.Exit(ended.state != "succeeded")


@app.command()
def cancel(job: Id, as_json: Json = False) -> None:
    """Stop a job, or take it out of the queue."""
    with connect() as cluster:
        found = cluster.jobs.cancel(job)
    report_reply(found, summary(found) if found.has_ended else f"{job} is being cancelled", as_json=as_json)


def _report_of(cluster: Cluster, job: Job, by: Grouping | None) -> VideoReport | None:
    try:
        return cluster.jobs.report(job.id, by=by) if job.type == "video" or by else None
    except NotFound:
        if by:
            raise
        return None  # Its log has been deleted, and the job itself still has the totals.


def _watch(cluster: Cluster, job: str, timeout_s: float | None) -> Job:
    started_s = time.monotonic()
    with progress_bars(in_bytes=False) as progress:
        for found in cluster.jobs.watch(job):
            progress(job, round(100 * (found.progress or 0)), 100)
            if not found.has_ended and timeout_s is not None and time.monotonic() - started_s > timeout_s:
                raise Unavailable(f"{summary(found)}; wait again, or cancel it")
    return found


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != []}


def _variables(words: list[str]) -> dict[str, str]:
    variables = {}
    for name, equals, value in (word.partition("=") for word in words):
        if not equals and name not in os.environ:
            raise InvalidInput("an --env without '=' names a variable that is not set here; write NAME=VALUE")
        variables[name] = value if equals else os.environ[name]
    return variables


def _login_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a container, the user may have none.
        return None
