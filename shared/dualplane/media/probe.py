"""Reads a few frames of a camera or a file and reports on them, with no cluster."""

import asyncio
import contextlib
from itertools import islice
from pathlib import Path

from dualplane.media.cameras.camera import ReaderLauncher, connect_once
from dualplane.media.cameras.messages import ReaderConfig, ReaderFailure, ReaderFrame
from dualplane.media.files.reader import count_frames, read_frames
from dualplane.media.files.video import is_shortened, video_frames
from dualplane.media.images.codec import decode_image
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.site.cameras import SourceOptions, is_camera, redact_source

_READ_S = 2.0
_TIMEOUT_S = 45.0
_FRAMES_FOR_RATE = 50


class ProbeReport(Value):
    """A source's format, size and rate."""

    source: str
    format: str
    width: int
    height: int
    fps: float | None = None
    frames: int | None = None
    """Of a file or a folder."""


def probe(options: SourceOptions) -> ProbeReport:
    """Raises what is wrong."""
    source = options.source or ""
    if not is_camera(source):
        return _probe_files(Path(source))
    shown = redact_source(source)
    frames = [each for each in read_briefly(options.model_copy(update={"max_side": 32})) if each.size]
    if not frames or not (size := frames[-1].size):
        raise InvalidInput(f"{shown} sends only pictures that are cut off or damaged; check its network")
    later = frames[len(frames) // 4 :]  # The first ones come in a bunch.
    span_s = later[-1].captured_at - later[0].captured_at
    fps = round((len(later) - 1) / span_s, 1) if span_s > 0 and "snapshots" not in later[-1].format else None
    return ProbeReport(source=shown, format=later[-1].format, width=size[0], height=size[1], fps=fps)


def read_briefly(options: SourceOptions, seconds: float = _READ_S) -> list[ReaderFrame]:
    with contextlib.closing(ReaderLauncher()) as launcher:
        return asyncio.run(_read(launcher, options, seconds))


async def _read(launcher: ReaderLauncher, options: SourceOptions, seconds: float) -> list[ReaderFrame]:
    frames: list[ReaderFrame] = []
    failure = ReaderFailure(state="unreadable", reason="data arrives, but no picture; shorten its keyframe interval")
    is_slow_to_start = ".m3u8" in (options.source or "")  # A server may cut its first segments only when asked.
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(_TIMEOUT_S),
            contextlib.aclosing(connect_once(launcher, ReaderConfig(options=options))) as reports,
        ):
            async for report in reports:
                if isinstance(report, ReaderFailure):
                    failure = report
                    if not (report.state == "silent" and is_slow_to_start):
                        break
                if isinstance(report, ReaderFrame):
                    frames.append(report)
                    if report.captured_at - frames[0].captured_at >= seconds:
                        return frames
    if frames and failure.state != "silent":
        return frames
    raise Unavailable(f"{redact_source(options.source or '')} is {failure.state}: {failure.reason}")


def _probe_files(path: Path) -> ProbeReport:
    count = count_frames(path)
    with contextlib.closing(read_frames(path)) as frames:
        first = next(frames)
        offsets_s = [] if first.name else [frame.offset_s for frame in islice(frames, _FRAMES_FOR_RATE)]
    if not first.name and is_shortened(path):
        for _ in video_frames(path):  # At its end, it raises what is missing.
            pass
    height, width = decode_image(first.image).shape[:2]
    fps = round(len(offsets_s) / offsets_s[-1], 1) if offsets_s else None
    kind = "images" if first.name else "a video"
    return ProbeReport(source=str(path), format=kind, width=width, height=height, fps=fps, frames=count)
