"""Follows an HLS playlist. FFmpeg's own reader would open whatever host or file a playlist names."""

import contextlib
import io
import math
import time
from collections.abc import Generator, Iterator

import av
import httpx

from dualplane.media.cameras import capture
from dualplane.media.cameras.capture import CameraFault
from dualplane.media.cameras.decoder import PlayPosition, SourceItem
from dualplane.media.cameras.sources.demuxing import BRIEF_ANALYSIS, NO_ANALYSIS, SIGNATURE_BYTES, demux, video_format
from dualplane.media.cameras.sources.http_client import PASSING_ERRORS, RETRY_FOR_S, CameraClient
from dualplane.media.cameras.sources.pacing import Pacer
from dualplane.media.cameras.sources.playlist import HlsSegment, Playlist, Resource, parse_playlist
from dualplane.media.cameras.sources.resuming import unplayed
from dualplane.schemas.records.bookmarks import PlayedMark

_POLL_S = 0.5
_LEAST_PATIENCE_S = 6.5
_PATIENCE_SEGMENTS = 2.5
_MOST_PLAYLIST_BYTES = 8 * 2**20
_MOST_SEGMENT_BYTES = 128 * 2**20
_MOST_UNREADABLE = 3
_MOST_TRIES = 3
_LEAD_IN_S = 20.0
"""How far back a keyframe is looked for."""
_AES_BYTES = 16


class HlsReader:
    """One connection to a stream. Its methods yield None as a sign of life while they wait."""

    def __init__(self, client: CameraClient, url: httpx.URL, played: PlayedMark | None) -> None:
        self._client = client
        self._url = url
        """Of the playlist, after any redirect."""
        self._played = played
        self._playlist = Playlist()
        self._header: tuple[Resource | None, bytes] = None, b""
        self._has_played = False
        self._unreadable = 0

    def read(self, first_reply: Iterator[bytes], pacer: Pacer) -> Iterator[SourceItem]:
        self._playlist = parse_playlist((yield from self._gather(first_reply, _MOST_PLAYLIST_BYTES)))
        if variant := self._playlist.best_variant:
            self._url = self._resolve(variant)
            yield from self._reload()
        if self._playlist.variants:
            raise CameraFault("unreadable", "the playlist leads only to more playlists; give the URL of one with video")
        yield from pacer.play(self._follow(), math.inf if self._playlist.has_ended else self._playlist.target_s)

    @property
    def _patience_s(self) -> float:
        return max(_LEAST_PATIENCE_S, _PATIENCE_SEGMENTS * self._playlist.target_s)

    def _follow(self) -> Iterator[SourceItem]:
        number, oldest, news_s = None, 0, time.monotonic()
        while True:
            loaded_s = time.monotonic()
            if segments := self._playlist.segments:
                if number is None:
                    number = self._playlist.first_number(self._played)
                if segments[-1].number < oldest:
                    raise CameraFault("unreachable", "the stream has started over; check what sends it to the server")
                if (oldest := segments[0].number) > number:
                    raise CameraFault("unreachable", "segments were gone before they were read; use a lower bit rate")
                for segment in segments[number - oldest :]:
                    yield from self._play(segment)
                    number, news_s = number + 1, time.monotonic()
            if self._playlist.has_ended:
                if segments:
                    yield PlayPosition(segments[-1].mark)
                raise capture.has_ended()
            if loaded_s - news_s > self._patience_s:
                raise CameraFault("silent", "the playlist gets no new segments; restart what sends the stream")
            time.sleep(max(loaded_s + _POLL_S - time.monotonic(), 0))
            yield from self._reload()

    def _play(self, segment: HlsSegment) -> Iterator[SourceItem]:
        """One that keeps failing is left out, or it would hold up all that follow."""
        whole, has_ended = segment.mark, self._playlist.has_ended
        start = whole.resumed(self._played)
        if segment.is_gap or start.tries >= _MOST_TRIES:
            return
        yield PlayPosition(start.model_copy(update={"tries": start.tries + 1}))
        # The last try does without the earlier segments, in case it is one of those that hangs.
        looks_back = has_ended and start == self._played and start.tries + 1 < _MOST_TRIES
        earlier = self._packets_before(segment) if looks_back else ()
        yield from unplayed(self._packets(segment), whole, start, earlier=earlier, is_live=not has_ended)

    def _packets_before(self, segment: HlsSegment) -> Iterator[SourceItem]:
        for each in self._playlist.before(segment, _LEAD_IN_S):
            with contextlib.suppress(CameraFault, httpx.HTTPError):
                yield from self._packets(each)

    def _reload(self) -> Iterator[None]:
        data, self._url = yield from self._fetch(self._url, None, _MOST_PLAYLIST_BYTES)
        self._playlist = parse_playlist(data)

    def _packets(self, segment: HlsSegment) -> Iterator[SourceItem]:
        if segment.header != self._header[0]:
            self._header = segment.header, (yield from self._media(segment.header, segment)) if segment.header else b""
        data = self._header[1] + (yield from self._media(segment.media, segment))
        self._unreadable += 1
        if found := video_format(data[:SIGNATURE_BYTES]):
            with contextlib.suppress(av.FFmpegError):
                for item in demux(io.BytesIO(data), found, "HLS", NO_ANALYSIS if self._has_played else BRIEF_ANALYSIS):
                    if isinstance(item, av.Packet):
                        self._unreadable, self._has_played = 0, True
                    yield item
        if self._unreadable >= (_MOST_UNREADABLE if self._has_played else 1):
            raise CameraFault("unreadable", "the playlist's segments hold no video; serve them as MPEG-TS or MP4")

    def _media(self, resource: Resource, segment: HlsSegment) -> Generator[None, None, bytes]:
        try:
            data, _ = yield from self._fetch(self._resolve(resource.uri), resource.part, _MOST_SEGMENT_BYTES)
            if not segment.key or (resource is segment.header and video_format(data)):
                return data
            key, _ = yield from self._fetch(self._resolve(segment.key.uri), None, _MOST_PLAYLIST_BYTES)
        except capture.NoSuchPath:
            raise CameraFault("unreachable", "a file that the playlist names is missing; check the server") from None
        return _decrypted(data, key, segment.key.iv or segment.number.to_bytes(_AES_BYTES))

    def _resolve(self, uri: str) -> httpx.URL:
        with contextlib.suppress(httpx.InvalidURL, ValueError):
            url = self._url.join(uri)
            if (url.scheme, url.netloc, url.userinfo) == (self._url.scheme, self._url.netloc, b""):
                return url
        raise CameraFault("unreachable", "the playlist leads to another host, port or scheme; serve all of it from one")

    def _fetch(
        self, url: httpx.URL, part: range | None, most_bytes: int
    ) -> Generator[None, None, tuple[bytes, httpx.URL]]:
        """Servers replace a playlist while it is read, and list a segment just before it is there."""
        headers, until_s = (
            {"Range": f"bytes={part.start}-{part.stop - 1}"} if part else {},
            time.monotonic() + RETRY_FOR_S,
        )
        while True:
            try:
                with contextlib.closing(self._client.open(url, headers)) as reply:
                    data = yield from self._gather(reply.iter_bytes(), most_bytes)
            except (*PASSING_ERRORS, capture.NoSuchPath):
                if time.monotonic() > until_s:
                    raise
            else:
                if data or time.monotonic() > until_s:
                    return data[part.start : part.stop] if part and reply.status_code != 206 else data, reply.url
            time.sleep(_POLL_S)

    def _gather(self, chunks: Iterator[bytes], most_bytes: int) -> Generator[None, None, bytes]:
        body, until_s = bytearray(), time.monotonic() + max(capture.ANSWER_S, self._patience_s)
        for chunk in chunks:
            body += chunk
            if len(body) > most_bytes:
                raise CameraFault("unreadable", f"a part of the stream has over {most_bytes >> 20} MiB; shorten it")
            if time.monotonic() > until_s:
                raise CameraFault("silent", "the stream arrives too slowly; check the network, or use a lower bit rate")
            yield None
        return bytes(body)


def _decrypted(data: bytes, key: bytes, iv: bytes) -> bytes:
    from cryptography.hazmat.primitives import ciphers, padding  # Few streams need it, and it takes memory.

    try:
        cipher = ciphers.Cipher(ciphers.algorithms.AES128(key), ciphers.modes.CBC(iv)).decryptor()
        unpadder = padding.PKCS7(8 * _AES_BYTES).unpadder()
        return unpadder.update(cipher.update(data) + cipher.finalize()) + unpadder.finalize()
    except ValueError:
        raise CameraFault("unreadable", "the playlist's key does not open its segments; check the server") from None
