"""Goes on in a file or a segment from where an earlier connection stopped. Pure."""

from collections.abc import Iterable, Iterator

import av

from dualplane.media.cameras.decoder import PlayPosition, SourceItem, VideoPacket
from dualplane.schemas.records.bookmarks import PlayedMark

_PACKETS_PER_MARK = 25
_PACKETS_PER_LIVE_MARK = 1_000_000
"""One for a whole segment. Each mark is a write to the store, and a crash costs a live camera some seconds anyway."""
_MOST_LEAD_IN_BYTES = 32 * 2**20


def unplayed(
    items: Iterable[SourceItem], whole: PlayedMark, played: PlayedMark | None, *, is_live: bool = False
) -> Iterator[SourceItem]:
    """Marks go ahead of their packets, so that a crash counts none again."""
    start = (played.packets or 0) if played and played.digest == whole.digest else 0
    packets, marked = 0, start
    lead_in: list[VideoPacket] = []
    lead_in_bytes = 0
    if not start:
        yield PlayPosition(whole.after(0))
    for item in items:
        if not isinstance(item, av.Packet):
            yield item
        elif (packets := packets + 1) <= start:
            if item.is_keyframe or lead_in_bytes > _MOST_LEAD_IN_BYTES:
                lead_in, lead_in_bytes = [], 0
            if item.is_keyframe or lead_in:
                lead_in.append(item)
                lead_in_bytes += item.size
            yield PlayPosition(whole.after(start), lead_in) if packets == start else None
        else:
            if packets > marked:
                marked += _PACKETS_PER_LIVE_MARK if is_live else _PACKETS_PER_MARK
                yield whole.after(marked)
            yield item
