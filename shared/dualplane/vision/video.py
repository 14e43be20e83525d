"""Reads video files with PyAV."""

import io
import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.limits import MAX_FRAME_PIXELS
from dualplane.vision.errors import IncompleteVideo
from dualplane.vision.sampling import Sampler, Timeline

Video = Path | io.RawIOBase

_ASSUMED_FPS = 25
_BOUNDED = {"max_pixels": str(MAX_FRAME_PIXELS)}
# Playlists and other formats that name further files or hosts are left out on purpose.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,dv,dhav,ivf,yuv4mpegpipe,"
    "h264,hevc,obu,m4v,mpegvideo,mjpeg,mpjpeg,jpeg_pipe"
)


def read_video(path: Video, fps: float | None, skip: int = 0) -> Generator[tuple[np.ndarray, float], None, None]:
    """Upright RGB pixels, each with its seconds from the start. The first `skip` are left out."""
    with _open(path) as (container, stream):
        timeline, sampler = Timeline(1 / _rate(stream)), Sampler(fps)
        for frame in _frames(path, container, stream):
            offset_s = timeline.offset_s(_timestamp_s(container, frame))
            if sampler.keeps(offset_s) and (skip := skip - 1) < 0:
                yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)), offset_s


def count_video(path: Video, fps: float | None) -> int | None:
    """An estimate from the header. One frame is decoded, to know that the rest can be."""
    with _open(path) as (container, stream):
        next(_frames(path, container, stream))
        rate = _rate(stream)
        frames = stream.frames or round((container.duration or 0) / av.time_base * rate)
    if frames <= 0:
        return None
    return frames if fps is None or fps >= rate else math.floor((frames - 1) * fps / rate + 1e-6) + 1


@contextmanager
def _open(path: Video) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    # The prefix keeps a name with a colon in it from being read as a URL.
    file, protocols = (f"file:{path.absolute()}", "file") if isinstance(path, Path) else (path, "none")
    only_this_file = {"protocol_whitelist": protocols, "format_whitelist": _FORMATS}
    try:
        with av.open(
            file, "r", options=_BOUNDED, container_options=only_this_file, metadata_errors="replace"
        ) as container:
            cover_art = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
            if not streams:
                raise InvalidInput(f"{path} has no video track; give a video, an image or a folder of images")
            if codec := streams[0].codec_context:
                if codec.width * codec.height > MAX_FRAME_PIXELS:
                    raise InvalidInput(f"{path} has over {MAX_FRAME_PIXELS // 10**6} million pixels; save it smaller")
                codec.options = dict(_BOUNDED)  # The size may also change on the way.
            yield container, streams[0]
    except av.FFmpegError:
        raise _unreadable(path) from None


def _frames(path: Video, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """Starts at the first keyframe: a recording may begin with frames that refer to pictures it lacks."""
    decoded = damaged = 0
    for packet in itertools.dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream)):
        try:
            frames = stream.decode(packet) if stream.codec_context else []
        except av.InvalidDataError:
            damaged += 1
            continue
        decoded += len(frames)
        yield from frames
    if not decoded:
        raise _unreadable(path)
    if damaged:
        raise IncompleteVideo(f"{path} is cut off or damaged: some frames cannot be decoded; copy it again")


def _timestamp_s(container: InputContainer, frame: av.VideoFrame) -> float | None:
    # AVI stores no display times. FFmpeg's guesses at them jump back and forth around B-frames.
    ticks = frame.dts if container.format.name == "avi" else frame.pts
    return None if ticks is None or frame.time_base is None else float(ticks * frame.time_base)


def _rate(stream: av.VideoStream) -> float:
    # A bare stream has no timestamps to average, but its codec's header may state a rate.
    average = None if stream.start_time is None else stream.average_rate
    return float(average or stream.guessed_rate or _ASSUMED_FPS)


def _unreadable(path: Video) -> InvalidInput:
    return InvalidInput(f"{path} is not a video, or is cut off or damaged; check that it plays, or save it as MP4")
