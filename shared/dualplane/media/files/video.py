"""Reads video files with PyAV."""

import functools
import io
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from dualplane.media.errors import IncompleteVideo
from dualplane.media.files.sampling import Sampler
from dualplane.media.files.video_decoder import VideoDecoder
from dualplane.media.images.headers import MAX_PADDED_PIXELS
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.limits import MAX_FRAME_PIXELS, MAX_FRAME_SIDE

Video = Path | io.RawIOBase

_BOUNDED = {"max_pixels": str(MAX_PADDED_PIXELS)}
# Playlists and other formats that name further files or hosts are left out on purpose.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,dv,dhav,ivf,yuv4mpegpipe,"
    "h264,hevc,obu,m4v,mpegvideo,mjpeg,mpjpeg,jpeg_pipe"
)


def read_video(path: Video, fps: float | None, skip: int = 0) -> Generator[tuple[np.ndarray, float], None, None]:
    """Upright RGB pixels, each with its seconds from the start. The first `skip` are left out.

    Raises `IncompleteVideo` after the last frame that can be read, if the file is cut off or damaged.
    """
    sampler = Sampler(fps)
    with closing(video_frames(path)) as frames:
        for to_pixels, offset_s in frames:
            if sampler.keeps(offset_s) and (skip := skip - 1) < 0:
                yield to_pixels(), offset_s


def video_frames(path: Video) -> Generator[tuple[Callable[[], np.ndarray], float], None, None]:
    """As `read_video`, but all of them, and each is converted only when it is called for."""
    with _open(path) as decoder:
        for frame, offset_s in decoder.frames():
            yield functools.partial(_upright, frame, path), offset_s
        if not decoder.losses.frames:
            raise _unreadable(path)
        if report := decoder.losses.report(decoder.ending()):
            raise IncompleteVideo(f"{path} {report}")


def count_video(path: Video, fps: float | None) -> int | None:
    """An estimate from the header. One frame is decoded, to know that the rest can be."""
    with _open(path) as decoder:
        if not next(decoder.frames(), None):
            raise _unreadable(path)
        rate = decoder.rate
        frames = decoder.stream.frames or round((decoder.container.duration or 0) / av.time_base * rate)
    if frames <= 0:
        return None
    return frames if fps is None or fps >= rate else math.floor((frames - 1) * fps / rate + 1e-6) + 1


@contextmanager
def _open(path: Video) -> Iterator[VideoDecoder]:
    try:
        with _open_container(path) as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            if not streams:
                raise InvalidInput(f"{path} has no video track; give a video, an image or a folder of images")
            if codec := streams[0].codec_context:
                _check_size(codec.width, codec.height, path)
                codec.options = dict(_BOUNDED)  # The size may also change on the way.
            with path.open("rb") if isinstance(path, Path) else nullcontext(path) as raw:
                yield VideoDecoder(container, streams[0], raw)
    except av.FFmpegError:
        raise _unreadable(path) from None


def _check_size(width: int, height: int, path: Video) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InvalidInput(f"{path} has over {MAX_FRAME_PIXELS // 10**6} million pixels; save it smaller")
    if max(width, height) > MAX_FRAME_SIDE:
        raise InvalidInput(f"{path} has a side of over {MAX_FRAME_SIDE} pixels; save it smaller")


def _upright(frame: av.VideoFrame, path: Video) -> np.ndarray:
    _check_size(frame.width, frame.height, path)
    try:
        return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    except av.FFmpegError:
        raise _unreadable(path) from None


def _open_container(path: Video) -> InputContainer:
    # The prefix keeps a name with a colon in it from being read as a URL.
    file, protocols = (f"file:{path.absolute()}", "file") if isinstance(path, Path) else (path, "none")
    only_this_file = {"protocol_whitelist": protocols, "format_whitelist": _FORMATS}
    try:
        return av.open(file, "r", options=_BOUNDED, container_options=only_this_file, metadata_errors="replace")
    except av.FFmpegError:
        # FFmpeg reads the indexes of all an MP4's fragments at the start, and one that is damaged would cost them all.
        if not isinstance(path, Path):
            path.seek(0)
        lazily = only_this_file | {"fflags": "+ignidx"}
        return av.open(file, "r", options=_BOUNDED, container_options=lazily, metadata_errors="replace")


def _unreadable(path: Video) -> InvalidInput:
    return InvalidInput(f"{path} is not a video, or is cut off or damaged; check that it plays, or save it as MP4")
