"""`dualplane publish`: sends files to a stream."""

import asyncio
import contextlib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dualplane.cli.output import Json, progress_bars, report, report_json
from dualplane.client import connect
from dualplane.schemas.site import Delivery
from dualplane.vision.footage import IMAGES_FPS, count_shots
from dualplane.vision.playback import play


def publish(
    stream: Annotated[str, typer.Argument(help="TENANT/NAME")],
    sources: Annotated[list[Path], typer.Argument(metavar="SOURCE...", help="Images, folders or videos.")],
    model: Annotated[str | None, typer.Option(help="Needed for a new stream.")] = None,
    delivery: Annotated[Delivery | None, typer.Option(help="A new stream is live by default.")] = None,
    fps: Annotated[float | None, typer.Option(help="Sample videos, and space images, to this rate.")] = None,
    deadline: Annotated[str | None, typer.Option(help="Such as 250ms.")] = None,
    track: Annotated[bool | None, typer.Option("--track/--no-track", help="Give detections track ids.")] = None,
    as_json: Json = False,
) -> None:
    """Send images or videos: at their own pace to a live stream, and as fast as it takes them to a lossless one."""
    counts = [count_shots(source, fps) for source in sources]  # Also finds a bad path before anything is sent.
    total = None if None in counts else sum(filter(None, counts))
    options = {"model": model, "delivery": delivery, "deadline": deadline, "track": track}
    summary = asyncio.run(_publish(stream, sources, fps, total, options))
    if as_json:
        report_json(json.dumps(summary))
    else:
        report("{stream} accepted {frames} frames as run {run}".format_map(summary))


async def _publish(
    name: str, sources: list[Path], fps: float | None, total: int | None, options: dict[str, Any]
) -> dict[str, object]:
    frames = 0
    async with connect() as cluster, cluster.publish(name, **options) as stream:
        paced = stream.delivery == "live"
        with progress_bars(in_bytes=False) as progress:
            for source in sources:
                async with contextlib.aclosing(play(source, fps, paced=paced)) as shots:
                    async for shot in shots:
                        frames = await stream.send(shot.image, shot.meta) + 1
                        progress(stream.name, frames, total)
                if paced and source is not sources[-1]:
                    await asyncio.sleep(1 / (fps or IMAGES_FPS))
    return {"stream": stream.name, "run": stream.run, "frames": frames}
