"""Reads video files with PyAV, and notes every sign of damage on the way."""

import functools
import io
import math
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from dualplane.media.errors import IncompleteVideo
from dualplane.media.files.containers import Readable, layout_of
from dualplane.media.files.missing_frames import FileEnding, MissingFrames
from dualplane.media.frames.pictures import Picture
from dualplane.media.frames.pixel_aspect import PixelAspect
from dualplane.media.frames.sampling import TimestampNormalizer, TimestampSampler
from dualplane.media.frames.video_pictures import picture_of
from dualplane.media.images.headers import MAX_PADDED_PIXELS
from dualplane.schemas.control.jobs import VideoFacts
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.limits import MAX_FRAME_PIXELS, MAX_FRAME_SIDE

_ASSUMED_FPS = 25
_LATEST_S = 30.0
_TAIL_S = 30
# These store each frame whole. The others are streams of bytes, whose recording may start and stop anywhere.
_FRAMED_FORMATS = ("mov", "matroska", "avi", "flv")
Video = Path | io.RawIOBase
_BOUNDED = {"max_pixels": str(MAX_PADDED_PIXELS)}
# Playlists and other formats that name further files or hosts are left out on purpose.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,dv,dhav,ivf,yuv4mpegpipe,"
    "h264,hevc,obu,m4v,mpegvideo,mjpeg,mpjpeg,jpeg_pipe"
)


class VideoDecoder:
    """Decodes one video track, and tells `losses` what went in and what came out."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, file: Readable) -> None:
        self.container = container
        self.stream = stream
        # A bare stream has no timestamps to average, but its codec's header may state a rate.
        average = None if stream.start_time is None else stream.average_rate
        self.rate = float(average or stream.guessed_rate or _ASSUMED_FPS)
        self.aspect = PixelAspect(stream.sample_aspect_ratio)
        """Of the frame that was last given out."""
        self._format = container.format.name.partition(",")[0]
        has_timestamps = self._format != "avi" and stream.start_time is not None
        self.losses = MissingFrames(1 / self.rate, has_timestamps=has_timestamps)
        self._is_framed = self._format in _FRAMED_FORMATS
        self._layout = layout_of(file, self._format)
        self._timeline = TimestampNormalizer(1 / self.rate)
        self._origin_s: float | None = None
        """The timestamp at which the video starts."""
        self._lacks_start = False
        self._keyframes = 0
        self._keyframe_s: float | None = None
        self._is_interlaced = False
        self._packets = 0
        self._position: int | None = None
        self._last_flawed: int | None = None
        self._read_failed = False
        self._is_disturbed = False
        """There has been a sign of damage since the decoder last started."""
        self._shown_s: float | None = None

    def frames(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Each with its seconds from the start."""
        if not self.stream.codec_context:
            return
        self.stream.codec_context.copy_opaque = True
        for frame in self._decode_all():
            number = frame.opaque if isinstance(frame.opaque, int) else None
            # AVI stores no display times. FFmpeg's guesses at them jump back and forth around B-frames.
            timestamp_s = self._seconds(frame.dts if self._format == "avi" else frame.pts)
            if not (self.losses.is_given_up(number) or self._is_late(timestamp_s)):
                yield frame, self._show(frame, number, timestamp_s)

    def ending(self) -> FileEnding:
        """Once all frames are read."""
        is_broken = self._position is not None and self._layout.is_broken_after(self._position)
        is_broken |= self._read_failed and not self._layout.has_whole_index()
        is_cut = is_broken or self._read_failed or self._last_flawed == self._packets
        is_stated = self._layout.stated_size() is not None
        if self._format != "mov" or (is_broken and is_stated):
            in_header_s = self._layout.stated_duration_s(1 / self.rate)
            return FileEnding(is_cut, in_header_s or (self._stated_duration_s() if is_stated else None))
        index = self.stream.index_entries
        unread = sum(not index[number].is_discard for number in range(self._packets, len(index)))
        return FileEnding(is_cut, None if is_broken else self._seconds(self.stream.duration), unread)

    def measure_s(self) -> float:
        """Its length, instead of `frames`. Other formats' headers may lack it, or give that of the sound."""
        if self._format == "mov" and self.stream.duration:
            return self._seconds(self.stream.duration) or 0.0
        start = self.stream.start_time
        has_timestamps = start is not None and self._format != "avi"
        if start is not None and has_timestamps and self.container.duration:
            with suppress(av.FFmpegError):
                self.container.seek(max(self.container.duration - _TAIL_S * av.time_base, 0))
        count, last = 0, start or 0
        with suppress(av.FFmpegError, IndexError):
            for packet in self.container.demux(self.stream):
                if packet.size:
                    count, last = count + 1, max(last, (packet.pts if has_timestamps else packet.dts) or 0)
        by_timestamps_s = 0.0 if start is None else (self._seconds(last - start) or 0.0) + 1 / self.rate
        return by_timestamps_s if last > (start or 0) and by_timestamps_s else count / self.rate

    def is_shortened(self, size_bytes: int) -> bool:
        """Whether its header or its index speaks of more bytes than it has."""
        index = self.stream.index_entries
        last = index[len(index) - 1] if self._format == "mov" and len(index) else None
        return max(self._layout.stated_size() or 0, last.pos + last.size if last else 0) > size_bytes

    def _decode_all(self) -> Iterator[av.VideoFrame]:
        for packet in self._read():
            if packet.is_keyframe and self._is_disturbed:
                # After damage, H.264's decoder may take whole groups of frames for late ones, and drop them.
                yield from self._drain()
                self.stream.codec_context.flush_buffers()
                self._is_disturbed = False
                if self._format == "avi":  # No timestamp tells which of the next packets needed the frames before.
                    self.losses.skip(self._packets + 1)
            yield from self._decode(packet)
        yield from self._drain()

    def _drain(self) -> Iterator[av.VideoFrame]:
        with suppress(av.FFmpegError):  # What the decoder still held then counts as lost.
            yield from self.stream.decode(None)

    def _read(self) -> Iterator["av.Packet[av.VideoStream]"]:
        for other in self.container.streams:
            if other is not self.stream and self._format == "mov":  # Or a cut in the sound would end the video early.
                other.discard = av.stream.Discard.all
        try:
            for packet in self.container.demux(self.stream):
                if packet.size or packet.pos is not None:
                    self._packets += 1
                    self._check_position(packet)
                    yield packet
        except av.FFmpegError:
            self._read_failed = True
        except IndexError:
            pass  # PyAV raises this after the last packet, if a track has appeared since the file was opened.

    def _check_position(self, packet: "av.Packet[av.VideoStream]") -> None:
        if packet.pos is None:
            return
        if self._layout.is_broken_between(self._position, packet.pos):
            self.losses.skip(self._packets)
            self._is_disturbed = True
            self._lacks_start |= not self.losses.frames
            if self._origin_s is None:
                self._origin_s = 0.0 if self._position is None else self._seconds(self.stream.start_time)
        self._position = packet.pos

    def _decode(self, packet: "av.Packet[av.VideoStream]") -> list[av.VideoFrame]:
        """Starts at the first keyframe: a recording may begin with frames that refer to pictures it lacks."""
        timestamp_s = None if self._format == "avi" else self._seconds(packet.pts)
        if packet.is_keyframe or self._is_first_in_index(packet):
            self._keyframes, self._keyframe_s = self._keyframes + 1, timestamp_s
        if not (self._keyframes and packet.size):
            return []
        is_expected = self._expect(packet, timestamp_s)
        if packet.is_corrupt:
            self._note_flaw(self._packets)
        packet.opaque = self._packets
        if not (packet.is_corrupt and self._is_framed):  # Or the file ends within it.
            with suppress(av.FFmpegError):
                return self.stream.decode(packet)
        self.losses.fail(self._packets)
        self._is_disturbed |= is_expected
        self._lacks_start |= is_expected and not self.losses.frames
        return []

    def _is_late(self, timestamp_s: float | None) -> bool:
        """Damage can upset the order of frames, which must not pass for timestamps that start again."""
        if timestamp_s is None or self._shown_s is None or not self._is_disturbed:
            return False
        return 0 <= self._shown_s - timestamp_s < _LATEST_S

    def _is_first_in_index(self, packet: "av.Packet[av.VideoStream]") -> bool:
        """FFmpeg does not mark a damaged keyframe, which would then pass for a start between keyframes."""
        index = self.stream.index_entries
        if self._keyframes or self._format not in ("mov", "matroska") or not len(index):
            return False
        return index[0].is_keyframe and index[0].timestamp == (packet.dts if self._format == "mov" else packet.pts)

    def _expect(self, packet: "av.Packet[av.VideoStream]", timestamp_s: float | None) -> bool:
        """Whether the packet should give a frame."""
        # A frame that is stored after a keyframe and shown before it may refer to pictures from before the recording.
        is_leading = timestamp_s is not None and self._keyframe_s is not None and timestamp_s < self._keyframe_s
        has_begun = self.losses.frames > 0
        if packet.is_discard or (is_leading and self._keyframes == 1) or not (has_begun or self._is_framed):
            return False
        if self._origin_s is None:
            self._origin_s = timestamp_s
        at_s = None if timestamp_s is None or self._origin_s is None else timestamp_s - self._origin_s
        # HEVC's decoder drops what it cannot decode without an error. Two fields may make one frame.
        must_show = self.stream.codec_context.name == "hevc" and has_begun and not (is_leading or self._is_interlaced)
        self.losses.expect(self._packets, at_s, timestamp_s, must_show=must_show)
        return True

    def _show(self, frame: av.VideoFrame, number: int | None, timestamp_s: float | None) -> float:
        start_s = self._origin_s if self._lacks_start and not self.losses.frames else None
        if start_s is not None and timestamp_s is not None and timestamp_s > start_s:
            self._timeline.offset_s(start_s)  # So that the frames keep the times they had in the whole file.
        offset_s = self._timeline.offset_s(timestamp_s)
        if timestamp_s is not None:
            self._origin_s, self._shown_s = timestamp_s - offset_s, timestamp_s
        self._is_interlaced = frame.interlaced_frame
        if frame.key_frame or not self.losses.frames:  # Otherwise the decoder may be ahead, past a change.
            self.aspect.update(self.stream.codec_context.sample_aspect_ratio)
        if frame.is_corrupt and number:
            self.losses.flaw(number, offset_s)
            if not self._is_framed:
                self._note_flaw(number)
        self.losses.show(number, offset_s, timestamp_s, is_key=frame.key_frame)
        return offset_s

    def _note_flaw(self, number: int) -> None:
        """In a stream of bytes, what a frame lacks may include the frames that followed it."""
        self._last_flawed = max(self._last_flawed or 0, number)
        if not self._is_framed:
            self.losses.skip(number + 1)
            self._is_disturbed = True

    def _stated_duration_s(self) -> float | None:
        """The video track's own where the file has it, since the sound may go on for longer."""
        if self._format == "avi":
            return self._seconds(self.stream.frames) or None
        end_s = (self.container.duration or 0) / av.time_base
        if self._format in ("mov", "mxf"):
            end_s = self._seconds(self.stream.duration) or 0
        if tag := re.fullmatch(r"(\d{1,9}):(\d\d):(\d\d(\.\d+)?)", self.stream.metadata.get("DURATION", "")):
            end_s = min(end_s, 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]))
        start_s = self._origin_s or 0.0
        return (end_s - start_s if end_s > start_s else end_s) or None

    def _seconds(self, ticks: int | None) -> float | None:
        return None if ticks is None or self.stream.time_base is None else float(ticks * self.stream.time_base)


def read_video(path: Video, fps: float | None) -> Generator[tuple[np.ndarray, float], None, None]:
    """As `read_pictures`, in RGB at full size."""
    with closing(read_pictures(path, fps)) as pictures:
        for picture, offset_s in pictures:
            yield picture.pixels(picture.size), offset_s


def read_pictures(path: Video, fps: float | None) -> Generator[tuple[Picture, float], None, None]:
    """Each with its seconds from the start.

    Raises `IncompleteVideo` after the last frame that can be read, if the file is cut off or damaged.
    """
    sampler = TimestampSampler(fps)
    with closing(video_frames(path)) as frames:
        for to_picture, offset_s in frames:
            if sampler.keeps(offset_s):
                yield to_picture(), offset_s


def video_frames(path: Video) -> Generator[tuple[Callable[[], Picture], float], None, None]:
    """As `read_pictures`, but all of them, and each is converted only when it is called for."""
    with _open(path) as decoder:
        for frame, offset_s in decoder.frames():
            yield functools.partial(_upright, frame, decoder.aspect.ratio, path), offset_s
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


def describe_video(path: Video) -> VideoFacts:
    """From its header and its last packets. No frame is decoded."""
    with _open(path) as decoder:
        stream, codec = decoder.stream, decoder.stream.codec_context
        if not (codec and (duration_s := decoder.measure_s()) > 0):
            raise _unreadable(path)
        created_at = None
        with suppress(ValueError, OverflowError):
            tags = {key.lower(): text for key, text in (stream.metadata | decoder.container.metadata).items()}
            created = datetime.fromisoformat(tags.get("creation_time", ""))
            # AVI gives the camera's local time, and no time zone.
            created_at = created.timestamp() if created.tzinfo else None
        first_s = float((stream.start_time or 0) * (stream.time_base or 0))
        return VideoFacts(
            size=(codec.width, codec.height),
            rate=decoder.rate,
            duration_s=duration_s,
            first_timestamp_s=first_s,
            created_at=created_at,
        )


def is_shortened(path: Path) -> bool:
    """A quick look, which misses what only reading all of the file shows."""
    with _open(path) as decoder:
        return decoder.is_shortened(path.stat().st_size)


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


def _upright(frame: av.VideoFrame, aspect: Fraction, path: Video) -> Picture:
    _check_size(frame.width, frame.height, path)
    try:
        return picture_of(frame, aspect)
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
    with suppress(OSError), path.open("rb") if isinstance(path, Path) else nullcontext(path) as raw:
        if layout_of(raw, "mov").lacks_index():
            cause = "is cut off before its index, so all of its frames are missing"
            return InvalidInput(f"{path} {cause}; wait until it is written, or copy it again from its recorder")
    return InvalidInput(f"{path} is not a video, or is cut off or damaged; check that it plays, or save it as MP4")
