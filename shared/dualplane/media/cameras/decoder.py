"""Decodes a camera's packets, on a GPU or on the processor."""

import contextlib
import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import av
from av.codec.hwaccel import HWAccel

from dualplane.media.cameras.capture import HARDWARE_FIX, CameraFault, CapturedFrame
from dualplane.media.cameras.nal import PacketClassifier, PacketRole
from dualplane.media.frames.pictures import Picture
from dualplane.media.frames.pixel_aspect import PixelAspect
from dualplane.media.frames.video_pictures import picture_of
from dualplane.media.images.headers import MAX_PADDED_PIXELS, check_size
from dualplane.schemas.records.bookmarks import PlayedMark
from dualplane.schemas.site.cameras import DecodeOn

VideoPacket: TypeAlias = "av.Packet[av.VideoStream]"
SourceItem: TypeAlias = "CapturedFrame | VideoTrack | VideoPacket | PlayedMark | PlayPosition | None"
"""What a source yields. None is a sign of life without a picture."""

_CODEC_NAMES = {"h264": "H.264", "hevc": "H.265", "rawvideo": "raw video"}
_ONE_CORE_PIXELS = 1920 * 1088
_BOUNDED = {"max_pixels": str(MAX_PADDED_PIXELS)}
_HARDWARE = {
    "cuda": "an NVIDIA GPU with its driver (in a container, also the driver's capability video)",
    "qsv": "an Intel GPU with its media driver, and access to /dev/dri",
}
"""What each needs, in the order of preference."""
_QSV_LAG = 2


class VideoTrack(NamedTuple):
    """What the packets after it are."""

    codec: av.VideoCodecContext
    medium: str
    """Such as `RTSP`."""
    aspect: Fraction | None = None
    """Of a pixel, as the container states it."""


class PlayPosition(NamedTuple):
    """Where in a file or a segment the packets after it begin."""

    mark: PlayedMark
    lead_in: Sequence[VideoPacket] = ()
    """The last ones before it, from a keyframe on. They were played before, and the next ones are built from them."""


def open_hardware(device: str, software: av.VideoCodecContext) -> av.VideoCodecContext | None:
    """A decoder for the same stream that never falls back to the processor. None if there is no such device."""
    is_qsv = device == "qsv"  # It has decoders of its own, and a variant without hardware.
    try:
        accelerator = HWAccel(device, "hw_any" if is_qsv else None, allow_software_fallback=False)
        codec = av.CodecContext.create(f"{software.name}_qsv" if is_qsv else software.name, "r", accelerator)
    except (av.FFmpegError, ValueError):
        return None
    if not (isinstance(codec, av.VideoCodecContext) and codec.is_hwaccel):
        return None
    codec.extradata, codec.thread_count = software.extradata, 1
    codec.options = _BOUNDED | ({"async_depth": "1"} if is_qsv else {})
    return codec


class PacketDecoder:
    """One connection's decoder. Which device it is on is decided at the first keyframe, by trying."""

    def __init__(self, track: VideoTrack, wanted: DecodeOn) -> None:
        software = track.codec
        software.options = dict(_BOUNDED)
        # Threads hold frames back and take memory, so they are for pictures that one core cannot keep up with.
        self._threads = 1 if software.width * software.height <= _ONE_CORE_PIXELS else 4
        software.thread_type, software.thread_count = "AUTO", self._threads
        self._software = self._codec = software
        self._extradata = software.extradata
        self._wanted = wanted
        self._device = "cpu"
        self._has_chosen = wanted == "cpu"
        self._name = _CODEC_NAMES.get(software.name, software.name.upper())
        self._format = f"{self._name} over {track.medium}"
        self._aspect = PixelAspect(track.aspect)
        self._classifier = PacketClassifier(software.name, software.extradata)
        self._is_intra_only = software.codec.intra_only
        self._is_interlaced = self._has_shown = False

    @property
    def reorder_depth(self) -> int:
        return max(self._software.reorder_depth, self._codec.reorder_depth)

    @property
    def lag(self) -> int:
        """How many packets later a frame may come out."""
        return self.reorder_depth + {"cpu": self._threads - 1, "qsv": _QSV_LAG}.get(self._device, 0)

    def can_go_on_with(self, track: VideoTrack) -> bool:
        """Each segment comes with a track, and one that starts between keyframes needs the frames before it."""
        return track.codec.name == self._software.name and track.codec.extradata in (None, self._extradata)

    def role(self, packet: VideoPacket) -> PacketRole:
        if self._is_intra_only:
            return PacketRole.START
        if self._is_interlaced:  # A packet may be half a frame.
            return PacketRole.REFERENCE
        return self._classifier.role(memoryview(packet), is_reordered=self.reorder_depth > 0)

    def decode(self, packet: VideoPacket) -> list[CapturedFrame]:
        if packet.is_keyframe and not self._has_chosen:
            self._choose_device(packet)
        try:
            return self._captured(self._codec.decode(packet))
        except av.FFmpegError:  # A damaged packet, which the next keyframe repairs. Or the device has failed.
            if self._device == "cpu" or not packet.is_keyframe:
                return []
        self._choose_device(packet)
        with contextlib.suppress(av.FFmpegError):
            return self._captured(self._codec.decode(packet))
        return []

    def drain(self) -> list[CapturedFrame]:
        """The frames that have not come out yet, for when the video has ended."""
        with contextlib.suppress(av.FFmpegError):
            return self._captured(self._codec.decode(None))
        return []

    def decode_alone(self, packet: VideoPacket) -> CapturedFrame | None:
        """The frame of a `START`, at once. Afterwards the decoder is as after `restart`."""
        if not self._has_chosen:
            self._choose_device(packet)
        frames = self._captured(_decode_alone(self._codec, packet))
        self._has_chosen &= self._device == "cpu" or bool(frames)
        return frames[0] if frames else None

    def restart(self) -> None:
        """Forgets all packets so far. The next must be a `START`."""
        self._codec.flush_buffers()

    def _choose_device(self, keyframe: VideoPacket) -> None:
        self._codec, self._device, self._has_chosen = self._software, "cpu", True
        self.restart()
        for device in _HARDWARE if self._wanted == "auto" else (self._wanted,):
            if codec := open_hardware(device, self._software):
                is_sound = bool(_decode_alone(self._software, keyframe))
                # A keyframe that nothing can decode says nothing against a device that was asked for.
                if _decode_alone(codec, keyframe) or (device == self._wanted and not is_sound):
                    self._codec, self._device = codec, device
                    return
        if self._wanted != "auto":
            cause = f"{self._wanted} cannot decode this {self._name} video on the ingest service's machine"
            raise CameraFault("unreadable", f"{cause}; give it {_HARDWARE[self._wanted]}, {HARDWARE_FIX}")

    def _captured(self, frames: list[av.VideoFrame]) -> list[CapturedFrame]:
        self._is_interlaced |= any(frame.interlaced_frame for frame in frames)
        return [self._capture(frame) for frame in frames if not frame.is_corrupt]

    def _capture(self, frame: av.VideoFrame) -> CapturedFrame:
        if frame.key_frame or not self._has_shown:  # Otherwise the decoder may be ahead, past a change.
            self._aspect.update(self._codec.sample_aspect_ratio or self._software.sample_aspect_ratio)
        self._has_shown = True
        picture = functools.partial(_checked_picture, frame, self._aspect.ratio)
        return CapturedFrame(picture, self._format, None, frame.key_frame, frame.pts, self._device)


def _decode_alone(codec: av.VideoCodecContext, packet: VideoPacket) -> list[av.VideoFrame]:
    frames = []
    codec.flush_buffers()
    with contextlib.suppress(av.FFmpegError):
        frames = codec.decode(packet) or codec.decode(None)
    codec.flush_buffers()
    return frames


def _checked_picture(frame: av.VideoFrame, aspect: Fraction) -> Picture:
    check_size(frame.width, frame.height)
    return picture_of(frame, aspect)
