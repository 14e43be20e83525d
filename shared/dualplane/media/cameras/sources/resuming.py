"""Goes on in a file or a segment from where an earlier connection stopped. Pure.

A `PlayedMark` is yielded ahead of its packets and saved at once, so that a crash counts none of them again. From a
`PlayPosition` on, the reader counts packets itself, and reports the exact mark when its connection ends.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator

import av

from dualplane.media.cameras.decoder import PlayPosition, SourceItem, VideoPacket
from dualplane.schemas.records.bookmarks import PlayedMark

_PACKETS_PER_MARK = 25
_LEAST_LEAD_IN = 5
"""A decoder that reorders frames still holds those of the last few packets."""
_MOST_LEAD_IN_BYTES = 32 * 2**20


def unplayed(
    items: Iterable[SourceItem],
    whole: PlayedMark,
    played: PlayedMark | None,
    *,
    earlier: Iterable[SourceItem] = (),
    is_live: bool = False,
) -> Iterator[SourceItem]:
    """`earlier` came before `items`, and may hold the keyframe that they need.

    A live segment has only one mark, since each is a write to the store, for as long as the camera runs.
    """
    if (start := whole.resumed(played).packets) is None:
        return
    rest, packets = iter(items), 0
    lead_in = yield from _pass_over(itertools.chain(earlier, _first_packets(rest, start)))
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


def _first_packets(items: Iterator[SourceItem], count: int) -> Iterator[SourceItem]:
    """With whatever lies between them."""
    if count:
        for item in items:
            yield item
            count -= isinstance(item, av.Packet)
            if not count:
                return


def _pass_over(items: Iterable[SourceItem]) -> Generator[SourceItem, None, list[VideoPacket]]:
    """Yields only a sign of life for each packet. Returns the last ones, from a keyframe on."""
    kept: list[VideoPacket] = []
    kept_bytes = 0
    for item in items:
        if not isinstance(item, av.Packet):
            yield item
            continue
        if kept_bytes > _MOST_LEAD_IN_BYTES:
            kept, kept_bytes = [], 0
        if item.is_keyframe or kept:
            kept.append(item)
            kept_bytes += item.size
        if len(kept) > _LEAST_LEAD_IN and kept[-_LEAST_LEAD_IN].is_keyframe:
            kept = kept[-_LEAST_LEAD_IN:]
            kept_bytes = sum(each.size for each in kept)
        yield None
    return kept
