import pytest

from dualplane.media.cameras.decoder import PlayPosition
from dualplane.media.cameras.sources.resuming import unplayed
from dualplane.schemas.records.bookmarks import PlayedMark
from tests.support.fakes.cameras import packets_of

FILE = PlayedMark.of("a file")
PACKETS = packets_of([(b"x", number, number % 20 == 5) for number in range(60)])


def numbers(items):
    return [item.pts for item in items if item in PACKETS]


@pytest.mark.parametrize(
    ("played", "lead_in", "first"),
    [
        (None, [], 0),
        (PlayedMark.of("another file").after(30), [], 0),
        (FILE.after(3), [], 3),
        (FILE.after(26), list(range(5, 26)), 26),
        (FILE.after(30), [25, 26, 27, 28, 29], 30),
    ],
)
def test_what_was_played_is_left_out_but_for_the_packets_that_the_next_one_needs(played, lead_in, first):
    items = list(unplayed(PACKETS, FILE, played))
    [position] = [item for item in items if isinstance(item, PlayPosition)]
    assert (position.mark, numbers(position.lead_in)) == (FILE.after(first), lead_in)
    assert numbers(items[items.index(position) :]) == numbers(items) == list(range(first, 60))


@pytest.mark.parametrize(("is_live", "most_left_out"), [(False, 25), (True, 60)])
def test_a_crash_at_any_point_repeats_nothing(is_live, most_left_out):
    items = list(unplayed(PACKETS, FILE, None, is_live=is_live))
    for before in (items[:count] for count in range(len(items))):
        saved = next((item for item in reversed(before) if isinstance(item, PlayedMark)), None)
        played = numbers(before) + numbers(unplayed(PACKETS, FILE, saved, is_live=is_live))
        assert played == sorted(set(played))
        assert len(played) >= 60 - most_left_out
