"""`dualplane publish` sends files or a camera to a stream, and `dualplane camera` checks a camera alone."""

import asyncio
import contextlib
import importlib.util
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from dualplane.cli.terminal import Json, progress_bars, report_reply, say
from dualplane.client import connect
from dualplane.client.stream import Stream
from dualplane.media.cameras.buffer import BufferedFrame, CameraBuffer
from dualplane.media.cameras.camera import Camera, ReaderLauncher
from dualplane.media.errors import IncompleteVideo
from dualplane.media.files.reader import count_frames, play
from dualplane.media.frames.sampling import IMAGES_FPS
from dualplane.runtime.service.timing import first_to_end, wait_until
from dualplane.schemas.errors import InvalidInput, Unavailable, validated
from dualplane.schemas.site.cameras import SourceOptions, is_camera, redact_source
from dualplane.schemas.site.spec import Delivery

camera_app = typer.Typer(no_args_is_help=True, help="Check cameras.")

Username = Annotated[str | None, typer.Option(help="The camera's user.")]
PasswordEnv = Annotated[str | None, typer.Option(metavar="VARIABLE", help="The variable with the camera's password.")]

_UNSHRUNK = 16384  # The SDK cannot tell the worker a camera's own size, which the boxes must refer to.
_LAST_SEND_S = 5.0


def publish(
    stream: Annotated[str, typer.Argument(help="TENANT/NAME. It is created if need be.")],
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help="Images, folders, videos, or one camera.")],
    model: Annotated[str | None, typer.Option(help="Needed for a new stream.")] = None,
    delivery: Annotated[Delivery | None, typer.Option(help="A new stream is live by default.")] = None,
    fps: Annotated[float | None, typer.Option(help="Sample video, and space images, to this rate.")] = None,
    deadline: Annotated[str | None, typer.Option(help="For each result, such as 250ms.")] = None,
    priority: Annotated[int | None, typer.Option(help="Under overload, lower priorities are slowed first.")] = None,
    min_fps: Annotated[float | None, typer.Option(help="It is never slowed below this rate.")] = None,
    track: Annotated[bool | None, typer.Option("--track/--no-track", help="Give detections track ids.")] = None,
    username: Username = None,
    password_env: PasswordEnv = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="For a camera; by default until Ctrl-C.")] = None,
    as_json: Json = False,
) -> None:
    """Send a camera or files. Files go at their own pace to a live stream, and at once to a lossless one."""
    options: dict[str, Any] = {"model": model, "delivery": delivery, "deadline": deadline, "track": track}
    options |= {"priority": priority, "min_fps": min_fps}
    parsed = [source_options(source, username, password_env, max_side=_UNSHRUNK) for source in sources]
    damage: list[str] = []
    if any(map(is_camera, sources)):
        _check_camera(sources, fps)
        summary = asyncio.run(_publish_camera(stream, parsed[0], fps or IMAGES_FPS, seconds, options))
    else:
        paths = [Path(source) for source in sources]
        counts = [count_frames(path, fps) for path in paths]  # Also finds a bad path before anything is sent.
        total = None if None in counts else sum(filter(None, counts))
        summary = asyncio.run(_publish(stream, paths, fps, total, options, damage))
    report_reply(summary, "{stream} accepted {frames} frames as run {run}".format_map(summary), as_json=as_json)
    for message in damage:
        say(f"error: {message}")
    if damage:
        raise typer.Exit(1)


@camera_app.command()
def probe(
    source: Annotated[str, typer.Argument(help="A camera's URL, a USB device, a video or a folder of images.")],
    username: Username = None,
    password_env: PasswordEnv = None,
    transport: Annotated[Literal["tcp", "udp"], typer.Option(help="For RTSP.")] = "tcp",
    verify_tls: Annotated[bool, typer.Option(help="Require a trusted certificate.")] = True,
    as_json: Json = False,
) -> None:
    """Say what a source delivers, or what is wrong with it."""
    from dualplane.media.probe import probe as look_at

    found = look_at(source_options(source, username, password_env, transport=transport, verify_tls=verify_tls))
    facts = [found.format, f"{found.width}x{found.height}"]
    facts += [f"{found.fps:g} frames/s"] if found.fps else []
    facts += [f"{found.frames} frames"] if found.frames else []
    report_reply(found, f"{found.source} works: {', '.join(facts)}", as_json=as_json)


def source_options(source: str, username: str | None, password_env: str | None, **others: object) -> SourceOptions:
    if password_env is not None and password_env not in os.environ:
        # Not named: it may be the password itself, given here by mistake.
        raise InvalidInput("the variable that --password-env names is not set; export it, and give its name")
    password = None if password_env is None else os.environ[password_env]
    return validated(SourceOptions, source=source, username=username, password=password, **others)


async def _publish(
    name: str, sources: list[Path], fps: float | None, total: int | None, options: dict[str, Any], damage: list[str]
) -> dict[str, object]:
    """A damaged video is noted in `damage`, and does not stop the files after it."""
    frames = 0
    async with connect() as cluster, cluster.publish(name, **options) as stream:
        paced = stream.delivery == "live"
        with progress_bars(in_bytes=False) as progress:
            for source in sources:
                try:
                    async with contextlib.aclosing(play(source, fps, paced=paced)) as played:
                        async for frame in played:
                            last = frame.last and source is sources[-1]
                            frames = 1 + await stream.send(
                                frame.image, frame.meta, captured_at=frame.captured_at, last=last
                            )
                            progress(stream.name, frames, total)
                except IncompleteVideo as error:
                    damage.append(str(error))
                if paced and source is not sources[-1]:
                    await asyncio.sleep(1 / (fps or IMAGES_FPS))
    return {"stream": stream.name, "run": stream.run, "frames": frames}


def _check_camera(sources: list[str], fps: float | None) -> None:
    if len(sources) > 1:
        raise InvalidInput("a camera never ends, so it must be the only source; publish the others by themselves")
    if fps is not None and not 0 < fps < math.inf:
        raise InvalidInput(f"fps cannot be {fps}; give a number above 0")
    if importlib.util.find_spec("av") is None:
        raise ModuleNotFoundError(name="av")


async def _publish_camera(
    name: str, source: SourceOptions, fps: float, seconds: float | None, options: dict[str, Any]
) -> dict[str, object]:
    async with connect() as cluster, cluster.publish(name, **options) as stream:
        with contextlib.closing(ReaderLauncher()) as launcher:
            buffer = CameraBuffer(live=stream.delivery == "live")
            camera = Camera(launcher, source, fps, buffer, lambda: None)
            frames = await _CameraSender(camera, source, stream).run(seconds)
    return {"stream": stream.name, "run": stream.run, "frames": frames}


class _CameraSender:
    def __init__(self, camera: Camera, source: SourceOptions, stream: Stream) -> None:
        self._camera = camera
        self._where = redact_source(source.source or "")
        self._stream = stream
        self._done = 0
        self._outages = 0
        """The camera's buffer numbers its outages like frames, but the run leaves them out."""

    async def run(self, seconds: float | None) -> int:
        """Returns how many frames were sampled."""
        buffer, sending = self._camera.buffer, asyncio.create_task(self._send_all())
        try:
            with contextlib.suppress(asyncio.CancelledError):  # Ctrl-C, which is the usual way to end.
                await first_to_end(self._camera.run(), self._wait(sending, seconds))
            await wait_until(lambda: sending.done() or self._done == buffer.sampled, _LAST_SEND_S)
        finally:
            frames = buffer.sampled - self._outages - sum(not each.image for each in buffer.waiting)
            self._stream.skip_to(frames)
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await sending
        return frames

    async def _wait(self, sending: asyncio.Task[None], seconds: float | None) -> None:
        await self._camera.sampled(0)
        await asyncio.wait([sending], timeout=seconds)

    async def _send_all(self) -> None:
        while True:
            await self._camera.sampled(self._done)
            while frame := self._camera.buffer.take():
                await self._send(frame)
                self._done = frame.seq + 1

    async def _send(self, frame: BufferedFrame) -> None:
        state, reason = frame.origin.camera_state, frame.origin.reason
        news = f"{self._where} is {state}{f': {reason}' if reason else ''}"
        self._outages += not frame.image
        if not frame.seq and not frame.image:  # More likely a mistake than an outage.
            raise Unavailable(news)
        if state and frame.seq:
            say(news)
        if frame.image:
            self._stream.skip_to(frame.seq - self._outages)
            await self._stream.send(frame.image, captured_at=frame.captured_at)
