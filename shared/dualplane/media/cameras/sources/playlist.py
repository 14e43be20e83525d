"""Reads what a viewer needs from an HLS playlist (RFC 8216), and decides which segments to play. Pure."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.media.cameras.capture import CameraFault

_ATTRIBUTE = re.compile(r'([A-Z0-9-]+)=(?:"([^"]*)"|([^,]*))')
_SOUND_CODECS = ("mp4a", "ac-3", "ec-3", "opus", "flac", "alac")
_MOST_SEGMENT_S = 60.0


class Resource(NamedTuple):
    """A URI as the playlist writes it, and which of its bytes are meant."""

    uri: str
    part: range | None = None


class SegmentKey(NamedTuple):
    """How a segment is encrypted with AES-128."""

    uri: str
    iv: bytes | None


class HlsSegment(NamedTuple):
    """A few seconds of video."""

    number: int
    duration_s: float
    media: Resource
    header: Resource | None = None
    """What a fragment of MP4 needs before it."""
    key: SegmentKey | None = None
    is_gap: bool = False


@dataclass
class Playlist:
    """A master playlist has variants, and a media playlist has segments."""

    variants: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The pixels and the bit rate of those with video, by URI."""
    segments: list[HlsSegment] = field(default_factory=list)
    target_s: float = 0.0
    has_ended: bool = False

    @property
    def best_variant(self) -> str | None:
        return max(self.variants, key=self.variants.__getitem__, default=None)

    def first_number(self, was_last_played: Callable[[HlsSegment], bool]) -> int:
        """Where a new connection starts: at the newest segment of a live stream, and never at one that was played."""
        played = [each.number + 1 for each in self.segments if was_last_played(each)]
        return max([self.segments[0 if self.has_ended else -1].number, *played])


def is_playlist(head: bytes) -> bool:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"#EXTM3U")


def parse_playlist(data: bytes) -> Playlist:
    try:
        if is_playlist(data):
            return _parse(data.decode("utf-8-sig", "replace"))
    except (ValueError, KeyError, OverflowError):
        pass
    raise CameraFault("unreadable", "the playlist is not valid HLS; check that a player opens the URL")


def _parse(text: str) -> Playlist:
    playlist, number, offset, is_master = Playlist(), 0, 0, False
    header: Resource | None = None
    keys: dict[str, dict[str, str]] = {}
    tags: dict[str, str] = {}  # Since the last URI.
    for line in filter(None, map(str.strip, text.splitlines())):
        tag, _, value = line.partition(":")
        if tag == "#EXT-X-TARGETDURATION":
            playlist.target_s = _seconds(value)
        elif tag == "#EXT-X-MEDIA-SEQUENCE":
            number = int(value)
        elif tag == "#EXT-X-ENDLIST" or line == "#EXT-X-PLAYLIST-TYPE:VOD":
            playlist.has_ended = True
        elif tag == "#EXT-X-MAP":
            stated = _attributes(value)
            header = Resource(stated["URI"], _part(stated.get("BYTERANGE"), 0))
        elif tag == "#EXT-X-KEY":
            stated = _attributes(value)
            keys = {} if stated["METHOD"] == "NONE" else keys | {stated.get("KEYFORMAT", "identity"): stated}
        elif line.startswith("#"):
            tags[tag] = value
        elif "#EXT-X-STREAM-INF" in tags:
            playlist.variants |= _variant(line, _attributes(tags["#EXT-X-STREAM-INF"]))
            is_master, tags = True, {}
        else:
            duration_s, part = _seconds(tags["#EXTINF"].partition(",")[0]), _part(tags.get("#EXT-X-BYTERANGE"), offset)
            segment = HlsSegment(number, duration_s, Resource(line, part), header, _key(keys), "#EXT-X-GAP" in tags)
            playlist.segments.append(segment)
            playlist.target_s = max(playlist.target_s, duration_s)
            number, offset, tags = number + 1, part.stop if part else 0, {}
    if is_master and not playlist.variants:
        raise CameraFault("unreadable", "the playlist has only sound; give the URL of one with video")
    return playlist


def _attributes(value: str) -> dict[str, str]:
    return {name: quoted or plain.strip() for name, quoted, plain in _ATTRIBUTE.findall(value)}


def _seconds(text: str) -> float:
    return min(seconds, _MOST_SEGMENT_S) if (seconds := float(text)) > 0 else 0.0


def _part(text: str | None, following: int) -> range | None:
    if text is None:
        return None
    length, _, offset = text.partition("@")
    start = int(offset or following)
    return range(start, start + int(length))


def _variant(uri: str, stated: dict[str, str]) -> dict[str, tuple[int, int]]:
    if all(codec.strip().lower().startswith(_SOUND_CODECS) for codec in stated.get("CODECS", "").split(",")):
        return {}
    pixels = math.prod(map(int, stated.get("RESOLUTION", "0").lower().split("x")))
    return {uri: (pixels, int(float(stated.get("BANDWIDTH", 0))))}


def _key(keys: dict[str, dict[str, str]]) -> SegmentKey | None:
    if not keys:
        return None
    if (stated := keys.get("identity", {})).get("METHOD") != "AES-128":
        raise CameraFault("unreadable", "the stream is encrypted with DRM or SAMPLE-AES; serve it with AES-128 or none")
    return SegmentKey(stated["URI"], int(stated["IV"], 16).to_bytes(16) if "IV" in stated else None)
