"""Takes video apart into packets. FFmpeg is only handed bytes here, so it can reach no host and no file."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import av
from av.container import InputContainer

from dualplane.media.cameras.capture import CameraFault
from dualplane.media.cameras.decoder import VideoPacket, VideoTrack
from dualplane.media.cameras.sources.mp4_parts import MOST_BOX_BYTES, Mp4Parts
from dualplane.media.images.headers import MAX_PADDED_PIXELS

SIGNATURE_BYTES = 1024
BRIEF_ANALYSIS = {"analyzeduration": "1500000", "fpsprobesize": "0"}
"""Long enough for a video track to turn up after the sound. It ends sooner once all tracks are known."""
NO_ANALYSIS = {"analyzeduration": "1", "fpsprobesize": "0"}


class VideoFormat(NamedTuple):
    """A container, with FFmpeg's name for it and the one that people use."""

    demuxer: str
    name: str


_SIGNATURES = {
    rb"FLV\x01": VideoFormat("flv", "FLV"),
    rb"\0...(ftyp(?!avi[fs]|hei|mif1)|styp|moov)": VideoFormat("mov", "MP4"),
    rb"\x1a\x45\xdf\xa3": VideoFormat("matroska", "Matroska"),
    rb"\x30\x26\xb2\x75": VideoFormat("asf", "ASF"),
    rb"DHAV": VideoFormat("dhav", "DAV"),
    rb"\0\0\x01\xba": VideoFormat("mpeg", "MPEG-PS"),
    rb"\0?\0\0\x01[\x40\x46\x4e]\x01": VideoFormat("hevc", "a bare stream"),
    rb"\0?\0\0\x01[\x06\x09\x27\x47\x67]": VideoFormat("h264", "a bare stream"),
    rb"(?!\xff\xd8|\x89PNG|--).{0,187}?(G.{187}){4}G": VideoFormat("mpegts", "MPEG-TS"),  # It may start anywhere.
}


def video_format(head: bytes) -> VideoFormat | None:
    """By the first bytes, since the type that a camera names is often wrong."""
    return next((found for start, found in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


class ChunkReader(io.RawIOBase):
    """Reads chunks as they come. FFmpeg would lose an error, so one reads as the end, and is kept."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.error: Exception | None = None
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        try:
            while not (data := self._chunk.read(size)):
                self._chunk = io.BytesIO(next(self._chunks))
        except StopIteration:
            return b""
        except Exception as error:  # noqa: BLE001 - The caller raises it.
            self.error = error
            return b""
        return data


def demux_stream(file: ChunkReader, found: VideoFormat, medium: str) -> Iterator["VideoTrack | VideoPacket"]:
    """As `demux`, for one that may never end."""
    if found.demuxer != "mov":
        yield from demux(file, found, medium, BRIEF_ANALYSIS)
        return
    parts = Mp4Parts(file.read)
    while parts.has_more:
        yield from demux(ChunkReader(parts.next_part()), found, medium, NO_ANALYSIS)


def demux(
    file: ChunkReader | io.BytesIO, found: VideoFormat, medium: str, analysis: dict[str, str]
) -> Iterator["VideoTrack | VideoPacket"]:
    """May raise `av.FFmpegError`."""
    options = analysis | {"protocol_whitelist": "none", "max_pixels": str(MAX_PADDED_PIXELS)}
    with av.open(
        file, "r", format=found.demuxer, options=options, buffer_size=MOST_BOX_BYTES, metadata_errors="replace"
    ) as container:
        for item in packets_of(container, medium):
            if isinstance(item, av.Packet) and found.demuxer in ("h264", "hevc"):
                item.pts = item.dts = None  # FFmpeg has guessed them.
            yield item


def packets_of(container: InputContainer, medium: str) -> Iterator["VideoTrack | VideoPacket"]:
    """The first video track, and then its packets."""
    stream = next(iter(container.streams.video), None)
    if stream is None or stream.codec_context is None:
        raise CameraFault("unreadable", "the stream has no video that can be decoded; set the camera to H.264 or H.265")
    yield VideoTrack(stream.codec_context, medium, stream.sample_aspect_ratio)
    with contextlib.suppress(IndexError):  # PyAV raises this at the end, if a track has appeared since the start.
        yield from (packet for packet in container.demux(stream) if packet.size)
