"""Reads what a viewer needs from an HLS playlist (RFC 8216), and decides which segments to play. Pure."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import m3u8

from dualplane.media.cameras.capture import CameraFault
from dualplane.schemas.records.bookmarks import PlayedMark

# The library refuses a whole playlist for a flaw in any tag, so it gets only those that are used here.
_UNUSED_TAG = re.compile(
    r"^#(?!EXTINF|EXT-X-(TARGETDURATION|MEDIA-SEQUENCE|ENDLIST|PLAYLIST-TYPE|MAP|KEY|BYTERANGE|GAP|STREAM-INF)).*"
    r"|(?<=TARGETDURATION:\d)\.\d*|(?<=TARGETDURATION:\d\d)\.\d*",
    re.MULTILINE,
)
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

    @property
    def mark(self) -> PlayedMark:
        """Not by its URI, which may name the viewer's session."""
        return PlayedMark.of(self.number, self.duration_s)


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

    def first_number(self, played: PlayedMark | None) -> int:
        """Where a new connection starts: at the newest segment of a live stream, and never at one that was played."""
        first = self.segments[0 if self.has_ended else -1].number
        for each in self.segments:
            if played and played.digest == each.mark.digest:
                return max(first, each.number + 1 if played.packets is None else each.number)
        return first

    def before(self, segment: HlsSegment, within_s: float) -> list[HlsSegment]:
        """Those that end within so long of its start, oldest first."""
        found: list[HlsSegment] = []
        for each in reversed(self.segments[: self.segments.index(segment)]):
            if within_s <= 0 or each.is_gap:
                break
            found.insert(0, each)
            within_s -= each.duration_s
        return found


def is_playlist(head: bytes) -> bool:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"#EXTM3U")


def parse_playlist(data: bytes) -> Playlist:
    try:
        if is_playlist(data):
            return _playlist(m3u8.parse(_UNUSED_TAG.sub("", data.decode("utf-8-sig", "replace"))))
    except (ValueError, KeyError, OverflowError):
        pass
    raise CameraFault("unreadable", "the playlist is not valid HLS; check that a player opens the URL")


def _playlist(parsed: dict[str, Any]) -> Playlist:
    variants = {
        each["uri"]: _quality(each["stream_info"]) for each in parsed["playlists"] if _has_video(each["stream_info"])
    }
    if parsed["playlists"] and not variants:
        raise CameraFault("unreadable", "the playlist has only sound; give the URL of one with video")
    segments = list(_segments(parsed))
    target_s = max([_seconds(parsed.get("targetduration", 0)), *(each.duration_s for each in segments)])
    return Playlist(variants, segments, target_s, parsed["is_endlist"] or parsed["playlist_type"] == "vod")


def _segments(parsed: dict[str, Any]) -> Iterator[HlsSegment]:
    part = None
    for number, each in enumerate(parsed["segments"], parsed["media_sequence"] or 0):
        if "uri" in each:  # Or the server is still writing the line.
            part, stated = _part(each.get("byterange"), part.stop if part else 0), each.get("init_section")
            header = Resource(stated["uri"], _part(stated.get("byterange"), 0)) if stated else None
            media, key = Resource(each["uri"], part), _key(each.get("key"))
            yield HlsSegment(number, _seconds(each["duration"]), media, header, key, bool(each["gap_tag"]))


def _seconds(stated: float) -> float:
    return min(stated, _MOST_SEGMENT_S) if stated > 0 else 0.0


def _part(text: str | None, following: int) -> range | None:
    if text is None:
        return None
    length, _, offset = text.partition("@")
    start = int(offset or following)
    return range(start, start + int(length))


def _has_video(variant: dict[str, Any]) -> bool:
    return not all(codec.strip().lower().startswith(_SOUND_CODECS) for codec in variant.get("codecs", "").split(","))


def _quality(variant: dict[str, Any]) -> tuple[int, int]:
    sides = re.findall(r"\d+", variant.get("resolution", "0"))
    return math.prod(map(int, sides)), variant.get("bandwidth", 0)


def _key(stated: dict[str, str] | None) -> SegmentKey | None:
    if not stated or stated["method"] == "NONE":
        return None
    if (stated["method"], stated.get("keyformat", "identity")) != ("AES-128", "identity"):
        raise CameraFault("unreadable", "the stream is encrypted with DRM or SAMPLE-AES; serve it with AES-128 or none")
    return SegmentKey(stated["uri"], int(stated["iv"], 16).to_bytes(16) if "iv" in stated else None)
