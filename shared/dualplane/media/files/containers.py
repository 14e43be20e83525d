"""Checks that a video file's chunks follow one another up to its end.

FFmpeg passes over what it cannot parse, and takes a cut for the end. Timestamps alone cannot tell either from a
variable frame rate or from a longer sound track, but a chunk's size always leads to the next chunk in a whole file.
PyAV does not expose the chunks, and the libraries that parse them know one format each.
"""

import io
import math
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO

Readable = BinaryIO | io.RawIOBase


class ContainerLayout:
    """Finds breaks in a file, between the positions of its video packets. This base, for any format, finds none."""

    def __init__(self, file: Readable) -> None:
        self._file = file
        resume_at = file.tell()
        self._size = file.seek(0, io.SEEK_END)
        file.seek(resume_at)

    def is_broken_between(self, earlier: int | None, later: int) -> bool:
        """`earlier` is None for the start of the file."""
        return False

    def is_broken_after(self, last: int) -> bool:
        return False

    def has_whole_index(self) -> bool:
        return False

    def stated_size(self) -> int | None:
        """None if the writer never came back to the header, whose duration then means nothing either."""
        return None

    def stated_duration_s(self, frame_s: float) -> float | None:
        """Only where FFmpeg would not tell what the header says."""
        return None

    def lacks_index(self) -> bool:
        """It has frames, and ends before the index that says where each one is."""
        return False

    def _read(self, at: int, size: int) -> bytes:
        """Leaves the file where it was, since FFmpeg may be reading it too."""
        resume_at, data = self._file.tell(), b""
        self._file.seek(at)
        while len(data) < size and (piece := self._file.read(size - len(data))):
            data += piece
        self._file.seek(resume_at)
        return data


def layout_of(file: Readable, format_name: str) -> ContainerLayout:
    layouts: dict[str, type[ContainerLayout]] = {
        "mov": _Mp4,
        "matroska": _Matroska,
        "avi": _Avi,
        "flv": _Flv,
        "mpegts": _TransportStream,
        "asf": _Asf,
    }
    layouts |= {"mxf": _Mxf, "ogg": _Ogg, "ivf": _Ivf, "yuv4mpegpipe": _Y4m}
    layouts |= dict.fromkeys(("mjpeg", "mpjpeg", "jpeg_pipe"), _Jpegs)
    return layouts.get(format_name, ContainerLayout)(file)


class _Asf(ContainerLayout):
    """Its header counts its packets, which are all of one size, and none of which is all zeros."""

    _PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
    _MOST_HEADER_BYTES, _BEFORE_PACKETS_BYTES, _BROADCAST = 2**20, 50, 1

    def is_broken_after(self, last: int) -> bool:
        if not (packet := self._last_packet):
            return False
        return packet.stop > self._size or not any(self._read(packet.start, 16))

    def stated_size(self) -> int | None:
        return self._last_packet.stop if self._last_packet else None

    def stated_duration_s(self, frame_s: float) -> float | None:
        """FFmpeg guesses at that of a shortened file."""
        play_ticks, preroll_ms = struct.unpack_from("<48xQ8xQ", self._properties)
        return max(play_ticks / 1e7 - preroll_ms / 1e3, 0) if self._last_packet else None

    @cached_property
    def _properties(self) -> bytes:
        header = self._read(0, min(int.from_bytes(self._read(16, 8), "little"), self._MOST_HEADER_BYTES))
        return header.partition(self._PROPERTIES)[2].ljust(80, b"\0")

    @cached_property
    def _last_packet(self) -> range | None:
        header_bytes = int.from_bytes(self._read(16, 8), "little")
        count, flags, size = struct.unpack_from("<40xQ24xII", self._properties)
        end = header_bytes + self._BEFORE_PACKETS_BYTES + count * size
        return range(end - size, end) if count and size and not flags & self._BROADCAST else None


class _Mxf(ContainerLayout):
    """Its header says where its footer is."""

    _PARTITION = bytes.fromhex("060e2b34020501010d01020101")

    def is_broken_after(self, last: int) -> bool:
        footer = self.stated_size()
        return footer is not None and self._read(min(footer, self._size), len(self._PARTITION)) != self._PARTITION

    def stated_size(self) -> int | None:
        """Up to the footer."""
        header = self._read(0, 64).ljust(64, b"\0")
        body = 17 + (header[16] & 0x7F if header[16] & 0x80 else 0)
        return (int.from_bytes(header[body + 24 : body + 32]) or None) if header.startswith(self._PARTITION) else None


class _Ogg(ContainerLayout):
    """Its last page says that it is the last."""

    _MOST_PAGE_BYTES, _HEADER_BYTES, _LAST = 65_307, 27, 4

    def is_broken_after(self, last: int) -> bool:
        tail = self._read(max(self._size - self._MOST_PAGE_BYTES, 0), self._MOST_PAGE_BYTES)
        page = tail[tail.rfind(b"OggS\0") :]
        if len(page) < self._HEADER_BYTES:
            return True
        body = self._HEADER_BYTES + page[self._HEADER_BYTES - 1]
        return not page[5] & self._LAST or len(page) < body + sum(page[self._HEADER_BYTES : body])


class _Jpegs(ContainerLayout):
    """Each picture marks its start and its end."""

    _TAIL_BYTES = 8 * 2**20

    def is_broken_after(self, last: int) -> bool:
        tail = self._read(max(self._size - self._TAIL_BYTES, 0), self._TAIL_BYTES)
        return tail.rfind(b"\xff\xd8\xff") > tail.rfind(b"\xff\xd9")


class _Y4m(ContainerLayout):
    """Its frames are all of one size."""

    _stride = 0

    def is_broken_between(self, earlier: int | None, later: int) -> bool:
        self._stride = 0 if earlier is None else later - earlier
        return False

    def is_broken_after(self, last: int) -> bool:
        return 0 < self._stride < self._size - last


class _Mp4(ContainerLayout):
    """Its index lists every frame, so only a file in fragments, each with an index of its own, needs checking."""

    _checked = 0

    def has_whole_index(self) -> bool:
        return not self._is_fragmented

    def lacks_index(self) -> bool:
        whole = {kind: end <= self._size for kind, _, end in self._boxes(0, self._size)}
        return b"ftyp" in whole and b"mdat" in whole and not whole.get(b"moov")

    def is_broken_between(self, earlier: int | None, later: int) -> bool:
        """FFmpeg can find the fragments after a break by an index. Those are not checked, so all count as broken."""
        if not self._is_fragmented or later < self._checked:
            return False
        is_broken = False
        for kind, body, end in self._boxes(self._checked, self._size):
            is_broken |= not self._is_sound(kind, body, end)
            if end > later:
                self._checked = end
                return is_broken
        return True

    def is_broken_after(self, last: int) -> bool:
        if not self._is_fragmented:
            return False
        kind, reached = b"", self._checked
        for kind, body, end in self._boxes(self._checked, self._size):
            if kind == b"mfra":  # Written last.
                return False
            if not self._is_sound(kind, body, end):
                return True
            reached = end
        return reached != self._size or kind == b"moof" or (self.stated_size() or 0) > self._size

    def stated_size(self) -> int | None:
        if not self._is_fragmented:
            return self._size
        for kind, body, end in self._boxes(0, self._size):
            if kind == b"sidx":
                return self._indexed_end(body, end)
            if kind == b"moof":
                break
        return None

    @cached_property
    def _is_fragmented(self) -> bool:
        for kind, body, end in self._boxes(0, self._size):
            if kind == b"moov":
                return any(child == b"mvex" for child, _, _ in self._boxes(body, end))
        return False

    def _is_sound(self, kind: bytes, body: int, end: int) -> bool:
        """FFmpeg leaves out a fragment whose own index is damaged, without an error."""
        if kind == b"trun":  # It lists no frames, though it has the room.
            return end - body <= 16 or any(self._read(body + 4, 4))
        if kind not in (b"moof", b"traf"):
            return True
        children = list(self._boxes(body, end))
        inner = b"traf" if kind == b"moof" else b"trun"
        is_filled = bool(children) and children[-1][2] == end
        return is_filled and all(self._is_sound(*child) for child in children if child[0] == inner)

    def _indexed_end(self, body: int, end: int) -> int | None:
        """Where the fragments that a segment index lists end. None if it lists only the next one."""
        version = self._read(body, 1)
        header = struct.Struct(">12x4xI2xH" if version == b"\0" else ">12x8xQ2xH")
        try:
            gap, count = header.unpack(self._read(body, header.size))
            entries = self._read(body + header.size, 12 * count)
            sizes = [size & 0x7FFFFFFF for (size,) in struct.iter_unpack(">I8x", entries)]
        except struct.error:
            return None
        return int(end + gap + sum(sizes)) if count > 1 else None

    def _boxes(self, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
        """Each one's type, and where its body starts and ends."""
        while at < end and len(header := self._read(at, 16)) >= 8 and _is_name(kind := header[4:8]):
            size, body = int.from_bytes(header[:4]) or end - at, at + 8
            if size == 1:
                size, body = int.from_bytes(header[8:]), at + 16
            if at + size < body:
                return
            yield kind, body, (at := at + size)


class _Chunked(ContainerLayout):
    """A format that keeps each frame in a chunk of its own."""

    def is_broken_between(self, earlier: int | None, later: int) -> bool:
        start, goal = self._first_chunk() if earlier is None else self._chunk_of(earlier), self._chunk_of(later)
        return start is not None and goal is not None and start < goal and self._walk(start, goal) != goal

    def is_broken_after(self, last: int) -> bool:
        start, end = self._chunk_of(last), self.stated_size() or self._size
        if start is None:
            return False
        if start >= end:  # Someone has added to the file, and left its header as it was.
            end = self._size
        reached = self._walk(start, end)
        return not (end <= reached <= self._size or self._follows_the_frames(reached))

    def _walk(self, at: int, goal: int) -> int:
        while at < goal and (following := self._next(at)):
            at = following
        return at

    def _first_chunk(self) -> int | None:
        return 0

    def _chunk_of(self, packet_at: int) -> int | None:
        return packet_at

    def _next(self, at: int) -> int | None:
        """The next chunk, or the first one inside. None if there is no chunk at `at`."""
        raise NotImplementedError

    def _follows_the_frames(self, at: int) -> bool:
        return False


class _Matroska(_Chunked):
    _SEGMENT, _CLUSTER, _GROUP, _CUES = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa0", b"\x1c\x53\xbb\x6b"
    _BLOCKS = (b"\xa3", b"\xa1")

    def stated_size(self) -> int | None:
        segment = self._element(self._next(0) or 0)
        return segment[2] if segment and segment[0] == self._SEGMENT else None

    def _walk(self, at: int, goal: int) -> int:
        """Also stops at the cues, and at a frame that FFmpeg left out: it drops the rest of a cluster at any error."""
        track = self._track(at)
        while at < goal and (following := self._next(at)):
            at = following
            if (track and self._track(at) == track) or (goal >= self._size and self._follows_the_frames(at)):
                break
        return at

    def _chunk_of(self, packet_at: int) -> int | None:
        for at in range(packet_at - 2, max(packet_at - 10, 0), -1):
            if (element := self._element(at)) and element[0] in self._BLOCKS and element[1] == packet_at:
                return at
        return None

    def _next(self, at: int) -> int | None:
        if not (element := self._element(at)):
            return None
        kind, body, end = element
        return body if kind in (self._SEGMENT, self._CLUSTER, self._GROUP) else end

    def _follows_the_frames(self, at: int) -> bool:
        return at < self._size and self._read(at, 4) == self._CUES

    def _track(self, at: int) -> bytes | None:
        element = self._element(at)
        return self._read(element[1], 1) if element and element[0] in self._BLOCKS else None

    def _element(self, at: int) -> tuple[bytes, int, int | None] | None:
        """Its id, and where its body starts and ends. The leading zeros of an id or a size tell its width."""
        header = self._read(at, 12) if at < self._size else b""
        id_width = 9 - int.from_bytes(header[:1]).bit_length()
        size_width = 9 - int.from_bytes(header[id_width : id_width + 1]).bit_length()
        if id_width > 4 or size_width > 8 or len(header) < id_width + size_width:
            return None
        unknown, body = (1 << 7 * size_width) - 1, at + id_width + size_width
        size = int.from_bytes(header[id_width : id_width + size_width]) & unknown
        return header[:id_width], body, None if size == unknown else body + size


class _Avi(_Chunked):
    def stated_size(self) -> int | None:
        """A large file has several parts."""
        end = 0
        while (header := self._read(end, 8)).startswith(b"RIFF"):
            if (size := int.from_bytes(header[4:], "little")) in (0, 0xFFFFFFFF):
                return None
            end += 8 + size + size % 2
        return end or None

    def _chunk_of(self, packet_at: int) -> int | None:
        return packet_at - 8

    def _next(self, at: int) -> int | None:
        header = self._read(at, 8)
        if len(header) < 8 or not _is_name(header[:4]):
            return None
        size = int.from_bytes(header[4:], "little")
        return at + 12 if header[:4] in (b"RIFF", b"LIST") else at + 8 + size + size % 2


class _Flv(_Chunked):
    _AUDIO, _VIDEO, _SCRIPT = 8, 9, 18
    _HEADER_BYTES = 4096

    def stated_size(self) -> int | None:
        _, _, rest = self._read(0, self._HEADER_BYTES).partition(b"\x00\x08filesize\x00")
        size = struct.unpack(">d", rest[:8])[0] if len(rest) >= 8 else 0
        return int(size) if 1 <= size < 2**62 else None

    def _first_chunk(self) -> int | None:
        return int.from_bytes(self._read(5, 4)) + 4

    def _next(self, at: int) -> int | None:
        header = self._read(at, 11)
        if len(header) < 11 or header[0] & 0x1F not in (self._AUDIO, self._VIDEO, self._SCRIPT):
            return None
        return at + 11 + int.from_bytes(header[1:4]) + 4


class _Ivf(_Chunked):
    _UNKNOWN = 0xFFFFFFFF

    def stated_duration_s(self, frame_s: float) -> float | None:
        frames = int.from_bytes(self._read(24, 4), "little")
        return None if frames == self._UNKNOWN else frames * frame_s

    def _first_chunk(self) -> int | None:
        return None

    def _next(self, at: int) -> int | None:
        header = self._read(at, 12)
        return at + 12 + int.from_bytes(header[:4], "little") if any(header) else None


class _TransportStream(_Chunked):
    _PACKET_BYTES, _SYNC = 188, b"G"
    _PACKETS_A_READ = 4096
    # How far apart the packets are, and how much comes before each: Blu-ray and DVB add bytes of their own.
    _SPACINGS = ((188, 0), (192, 4), (192, 0), (204, 0))
    _spacing: tuple[int, int] | None = None

    def _first_chunk(self) -> int | None:
        return None  # A recording may start anywhere.

    def _chunk_of(self, packet_at: int) -> int | None:
        for stride, lead in () if self._spacing else self._SPACINGS:
            if self._read(packet_at + lead, 4 * stride)[::stride] == 4 * self._SYNC:
                self._spacing = stride, lead
                break
        return packet_at + self._spacing[1] if self._spacing else None

    def _walk(self, at: int, goal: int) -> int:
        """Reads many packets at once, since they are small."""
        stride = self._spacing[0] if self._spacing else self._PACKET_BYTES
        while at < goal:
            count = min(math.ceil((goal - at) / stride), self._PACKETS_A_READ)
            data = self._read(at, count * stride)
            starts = data[: max(len(data) - self._PACKET_BYTES + 1, 0) : stride]
            whole = len(starts) - len(starts.lstrip(self._SYNC))
            at = min(at + whole * stride, self._size)
            if whole < count:
                break
        return at


def _is_name(four: bytes) -> bool:
    return all(0x20 <= byte < 0x7F for byte in four)
