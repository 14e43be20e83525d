"""One look at a source, with no cluster."""

import asyncio
import contextlib
from pathlib import Path

from dualplane.media.cameras.camera import connect_once
from dualplane.media.cameras.launcher import ReaderLauncher
from dualplane.media.cameras.messages import ReaderConfig, ReaderFailure, ReaderFrame
from dualplane.media.files.reader import count_frames, read_frames
from dualplane.media.images.codec import decode_image
from dualplane.schemas.codec import Value
from dualplane.schemas.errors import InvalidInput, Unavailable
from dualplane.schemas.site.cameras import SourceOptions, is_camera, redact_source

_WATCH_S = 2.0
_PATIENCE_S = 45.0
_FILE_SHOTS = 50


class ProbeReport(Value):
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
        return _probe_footage(Path(source))
    pictures = [each for each in read_briefly(options.model_copy(update={"max_side": 32})) if each.size]
    if not pictures or not (size := pictures[-1].size):
        raise InvalidInput(
            f"{redact_source(source)} sends only pictures that are cut off or damaged; check its network"
        )
    later = pictures[len(pictures) // 4 :]  # The first ones come in a bunch.
    span_s = later[-1].captured_at - later[0].captured_at
    fps = round((len(later) - 1) / span_s, 1) if span_s > 0 and "snapshots" not in later[-1].format else None
    return ProbeReport(source=redact_source(source), format=later[-1].format, width=size[0], height=size[1], fps=fps)


def read_briefly(options: SourceOptions, seconds: float = _WATCH_S) -> list[ReaderFrame]:
    with contextlib.closing(ReaderLauncher()) as readers:
        return asyncio.run(_watch(readers, options, seconds))


async def _watch(readers: ReaderLauncher, options: SourceOptions, seconds: float) -> list[ReaderFrame]:
    pictures: list[ReaderFrame] = []
    trouble = ReaderFailure(state="unreadable", reason="data arrives, but no picture; shorten its keyframe interval")
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(_PATIENCE_S),
            contextlib.aclosing(connect_once(readers, ReaderConfig(options=options))) as reports,
        ):
            async for report in reports:
                if isinstance(report, ReaderFailure):
                    trouble = report
                    break
                if isinstance(report, ReaderFrame):
                    pictures.append(report)
                    if report.captured_at - pictures[0].captured_at >= seconds:
                        return pictures
    if pictures and trouble.state != "silent":
        return pictures
    raise Unavailable(f"{redact_source(options.source or '')} is {trouble.state}: {trouble.reason}")


def _probe_footage(path: Path) -> ProbeReport:
    frames = count_frames(path)
    with contextlib.closing(read_frames(path)) as shots:
        first = next(shots)
        offsets_s = [] if first.name else [shot.offset_s for _, shot in zip(range(_FILE_SHOTS), shots, strict=False)]
    height, width = decode_image(first.image).shape[:2]
    fps = round(len(offsets_s) / offsets_s[-1], 1) if offsets_s else None
    kind = "images" if first.name else "a video"
    return ProbeReport(source=str(path), format=kind, width=width, height=height, fps=fps, frames=frames)
