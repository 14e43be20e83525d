"""Goes on in a file or a segment from where an earlier connection stopped. Pure.

A `PlayedMark` is yielded ahead of its packets and saved at once, so that a crash counts none of them again. From a
`PlayPosition` on, the reader counts packets itself, and reports the exact mark when its connection ends.
"""

from collections.abc import Generator, Iterable, Iterator

import av

from dualplane.media.cameras.decoder import PlayPosition, SourceItem, VideoPacket
from dualplane.schemas.records.bookmarks import PlayedMark

_PACKETS_PER_MARK = 25
_MOST_LEAD_IN_BYTES = 32 * 2**20


def unplayed(
    items: Iterable[SourceItem], whole: PlayedMark, played: PlayedMark | None, *, is_live: bool = False
) -> Iterator[SourceItem]:
    """A live segment has only one mark, since each is a write to the store, for as long as the camera runs."""
    if played == whole:
        return
    rest, packets = iter(items), 0
    start = (played.packets or 0) if played and played.digest == whole.digest else 0
    lead_in = (yield from _pass_over(rest, start)) if start else []
    for item in rest:
        if isinstance(item, av.Packet):
            if not packets:
                yield PlayPosition(whole.after(start), lead_in)
            if is_live and not packets:
                yield whole
            elif not is_live and packets % _PACKETS_PER_MARK == 0:
                yield whole.after(start + packets + _PACKETS_PER_MARK)
            packets += 1
        yield item


def _pass_over(items: Iterator[SourceItem], packets: int) -> Generator[SourceItem, None, list[VideoPacket]]:
    """Yields only a sign of life for each of so many packets. Returns those from the last keyframe on."""
    group: list[VideoPacket] = []
    group_bytes = 0
    for item in items:
        if not isinstance(item, av.Packet):
            yield item
            continue
        if item.is_keyframe or group_bytes > _MOST_LEAD_IN_BYTES:
            group, group_bytes = [], 0
        if item.is_keyframe or group:
            group.append(item)
            group_bytes += item.size
        yield None
        if not (packets := packets - 1):
            break
    return group
