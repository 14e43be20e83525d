"""What events' pictures add to the processor time of a whole cluster, at one event a minute for each camera."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.intervals import mean_interval
from benchmarks.watching.arms import READERS, Up, stream
from benchmarks.watching.figures import Turn
from benchmarks.watching.footage import BUSY, LOOP_S, cameras, load_clip
from dualplane.cli.terminal import say
from dualplane.schemas.site.spec import MAX_ZONES, StreamSpec
from tests.support.fakes.cameras import RtspServer

CAMERAS = 60 // LOOP_S
"""One event in each turn is then one a minute for each camera."""
_SWITCH_S = 2.0
_LEAST_ANSWERED = 0.97
_CROSSED_ONCE = {"aisle": {"points": [[0.78, 1], [0.78, 0]], "labels": ["person"]}}
_NEVER_CROSSED = {"wall": {"points": [[0.05, 1], [0.05, 0]], "labels": ["person"]}}
_A_DWELL_EACH_FRAME = {
    f"room-{n}": {"points": [[0, 0], [1, 0], [1, 1], [0, 1]], "labels": ["person"], "dwell": n / 5}
    for n in range(1, MAX_ZONES + 1)
}


class Pair(NamedTuple):
    """Two turns that followed each other, on the same streams."""

    on: Turn
    off: Turn
    pictures: int


def load_of(turn: Turn) -> float:
    """In units of the camera readers' time. They do the same work in every turn, so the machine's drift cancels."""
    return turn.cpu_s.total() / turn.cpu_s[READERS]


def picture_figures(rare: Sequence[Pair], frequent: Sequence[Pair]) -> dict[str, Any]:
    """`rare` are at the rate in question, which is one picture in each turn."""
    without = fmean(load_of(each.off) for each in rare)
    one_picture = [(load_of(each.on) - load_of(each.off)) / each.pictures for each in frequent]
    readers_s = fmean(turn.cpu_s[READERS] for each in frequent for turn in (each.on, each.off))
    return {
        "pictures_cost": round(fmean(one_picture) / without, 5),
        "pictures": {
            "scaled_percent": mean_interval(100 * each / without for each in one_picture),
            "direct_percent": mean_interval(100 * (load_of(each.on) / load_of(each.off) - 1) for each in rare),
            "direct_percent_with_drift": mean_interval(100 * (each.on.cores / each.off.cores - 1) for each in rare),
            "direct_pictures_a_camera_minute": round(fmean(each.pictures for each in rare), 2),
            "scaled_from_pictures_a_camera_minute": round(fmean(each.pictures for each in frequent), 1),
            "cpu_ms_a_picture": round(1000 * fmean(one_picture) * readers_s, 2),
            "cores_without": round(fmean(each.off.cores for each in rare), 3),
            "answered": round(min(t.answered_share(CAMERAS) for each in (*rare, *frequent) for t in each[:2]), 3),
        },
    }


async def measure_pictures(data: Path, server: RtspServer, up: Up, pairs: int) -> dict[str, Any]:
    with cameras(server, "pictures", load_clip(data, BUSY), CAMERAS) as urls:
        crossings = [stream(url, lines=_NEVER_CROSSED if n else _CROSSED_ONCE) for n, url in enumerate(urls)]
        rare = await _take_pairs(up, crossings, pairs)
        frequent = await _take_pairs(up, [stream(url, zones=_A_DWELL_EACH_FRAME) for url in urls], (pairs + 1) // 2)
    if not all(each.pictures for each in frequent):
        raise up.failure("made no pictures")
    figures = picture_figures(rare, frequent)
    if figures["pictures"]["answered"] < _LEAST_ANSWERED:
        say("frames were skipped, so the turns cannot be compared; is the machine busy?")
        figures["pictures_cost"] = None
    return figures


async def _take_pairs(up: Up, specs: Sequence[StreamSpec], count: int) -> list[Pair]:
    """On, off, off, on, and so forth, so that a steady drift favours neither."""
    pairs, is_on = [], True
    async with up.with_streams(specs):
        await up.settle(len(specs))
        for _ in range(count):
            turns = {is_on: await _take_turn(up, is_on=is_on)}
            await up.allow_pictures(is_on := not is_on)
            await asyncio.sleep(_SWITCH_S)
            turns[is_on] = await _take_turn(up, is_on=is_on)
            pairs.append(Pair(turns[True][0], turns[False][0], turns[True][1]))
        await up.allow_pictures(True)
    return pairs


async def _take_turn(up: Up, *, is_on: bool) -> tuple[Turn, int]:
    """With the number of its pictures. The last is fetched, since a history that stored none would look cheap."""
    had = len(up.with_events)
    turn = await up.time_turn(CAMERAS, LOOP_S)
    frames = {(each.camera, each.captured_at) for each in turn.answers}
    results = [result for camera, result in up.with_events[had:] if (camera, result.captured_at) in frames]
    if any((event.picture is not None) != is_on for result in results for event in result.events):
        raise up.failure(f"did not turn pictures {'on' if is_on else 'off'}")
    if is_on and results:
        await up.fetch_picture(results[-1])
    say(f"pictures {'on' if is_on else 'off'}: {turn.cores:.3f} cores, {len(results)} frames with events")
    return turn, len(results)
