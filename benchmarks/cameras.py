"""What real cameras cost dualplane, beside a hand-written loop and Roboflow's pipeline, and how many a box holds.

python -m benchmarks.cameras --json
python -m benchmarks.cameras --parts cost --arms plain_loop_busy dualplane_busy --rounds 1
python -m benchmarks.cameras --parts pictures
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.data import data_folder
from benchmarks.people import DETECTOR
from benchmarks.serving.arm import ArmFailed
from benchmarks.serving.processes import isolate
from benchmarks.watching.arms import Up, Watcher, plain_loop, roboflow, stream
from benchmarks.watching.events import SETTINGS, measure_events
from benchmarks.watching.figures import Turn, describe, most_held, next_count, ratios
from benchmarks.watching.footage import (
    BUSY,
    BUSY_360P,
    CARS,
    LOOP_S,
    PEOPLE,
    STILL,
    Scene,
    cameras,
    load_clip,
    unread_s,
)
from benchmarks.watching.pictures import measure_pictures
from dualplane.cli.terminal import say
from dualplane.inference.devices import usable_cores
from dualplane.schemas.errors import DualplaneError
from tests.support.fakes.cameras import RtspServer, find_mediamtx

CAMERAS = 4
ARMS = {
    "plain_loop_busy": (BUSY, {}),
    "dualplane_busy": (BUSY, SETTINGS["defaults"]),
    "roboflow_busy": (BUSY, {}),
    "dualplane_idle": (STILL, SETTINGS["motion"]),
    "plain_loop_idle": (STILL, {}),
    "dualplane_keyframes": (STILL, SETTINGS["keyframes"]),
}
"""Each arm's scene, and dualplane's settings."""
_PARTS = {"cost": (BUSY, STILL), "events": (CARS, PEOPLE), "pictures": (BUSY,), "held": (BUSY, BUSY_360P)}
_LEAST_ANSWERED = 0.97
_ATTEMPTS = 3
_MOST_DETECTIONS_APART = 0.15
_GAIN_WHEN_FULL = 1.2
"""A camera costs less on a busy machine, whose caches stay warm. Only for the search's first guess."""


async def take_turn(name: str, watcher: Watcher, urls: Sequence[str]) -> Turn:
    """An arm that skips frames would look cheap, so such a turn is taken again."""
    for _ in range(_ATTEMPTS):
        async with watcher.watching(urls, **ARMS[name][1]):
            turn = await watcher.measure(len(urls), LOOP_S)
        say(f"{name}: {turn.cores:.3f} cores, {turn.answered_share(len(urls)):.1%} of the frames answered")
        if turn.answered_share(len(urls)) >= _LEAST_ANSWERED:
            return turn
    raise watcher.failure(f"skipped frames in {_ATTEMPTS} turns running; is the machine busy?")


async def measure_cost(data: Path, server: RtspServer, watchers: Mapping[str, Watcher], rounds: int) -> dict[str, Any]:
    turns: dict[str, list[Turn]] = {name: [] for name in watchers}
    for number, scene in enumerate((BUSY, STILL)):
        if names := [name for name in ARMS if name in watchers and ARMS[name][0] == scene]:
            with cameras(server, f"cost{number}", load_clip(data, scene), CAMERAS) as urls:
                for order in itertools.islice(itertools.cycle([names, names[::-1]]), rounds):
                    for name in order:
                        turns[name].append(await take_turn(name, watchers[name], urls))
    arms = {name: describe(each, CAMERAS) for name, each in turns.items()}
    found = {name: arm["people_found"] for name, arm in arms.items() if ARMS[name][0] == BUSY}
    if found and min(found.values()) <= (1 - _MOST_DETECTIONS_APART) * max(found.values()):
        raise ArmFailed(f"the arms did not do the same work; the people that they found were {found}")
    return ratios(arms) | {"arms": arms}


async def search_held(up: Up, server: RtspServer, scene: Scene, urls: Sequence[str]) -> tuple[dict[int, float], int]:
    """Returns the share of frames answered in time for each number of cameras that it tried, and a frame's bytes."""
    async with up.watching(urls):
        cores_each = (await up.measure(len(urls), LOOP_S / 2)).cores / len(urls)
        frame_bytes = await up.bytes_a_frame()
    shares, guess = {}, max(round(_GAIN_WHEN_FULL * usable_cores() / cores_each), 1)
    deadline_s = stream(urls[0]).deadline
    while count := next_count(shares, guess):
        async with up.watching(list(itertools.islice(itertools.cycle(urls), count))):
            turn = await up.measure(count, LOOP_S)
            behind = sum(each > deadline_s for each in unread_s(server, scene))
        shares[count] = round(max(turn.answered_share(count, within_s=deadline_s) - behind / count, 0), 4)
        say(f"{count} cameras at {scene.size[1]}p: {shares[count]:.1%} of the frames in time, {behind} readers behind")
    return shares, frame_bytes


async def measure_held(data: Path, server: RtspServer, up: Up) -> dict[str, Any]:
    shares, frame_bytes = {}, {}
    for label, scene in {"1080p": BUSY, "360p": BUSY_360P}.items():
        with cameras(server, label, load_clip(data, scene), CAMERAS) as urls:
            shares[label], frame_bytes[label] = await search_held(up, server, scene, urls)
    held = {label: most_held(each) for label, each in shares.items()}
    return {"cameras_held": held, "bytes_a_frame": frame_bytes, "in_time_by_cameras": shares}


async def run(options: argparse.Namespace, data: Path, folder: Path) -> dict[str, Any]:
    model, up = data / DETECTOR.source, Up(data, folder, options.workers)
    watchers: dict[str, Watcher] = {}
    for name in options.arms if "cost" in options.parts else ():
        if name.startswith("plain_loop"):
            watchers[name] = plain_loop(model, folder, gated=ARMS[name][0] == STILL)
        else:
            watchers[name] = up if name.startswith("dualplane") else roboflow(model, folder)
    for part in options.parts:  # Now, so that making them disturbs no measurement.
        for scene in _PARTS[part]:
            load_clip(data, scene)
    figures: dict[str, Any] = {}
    async with contextlib.AsyncExitStack() as stack:
        server = stack.enter_context(RtspServer(folder))
        await stack.enter_async_context(up.running())
        if "cost" in options.parts:
            figures |= await measure_cost(data, server, watchers, options.rounds)
        if "events" in options.parts:
            figures |= await measure_events(data, server, up, options.settings)
            say(f"events: {figures['events']}")
        if "pictures" in options.parts:
            figures |= await measure_pictures(data, server, up, options.pairs)
        if "held" in options.parts:
            figures |= await measure_held(data, server, up)
    return figures | {"cores": usable_cores()}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="of the part cost")
    parser.add_argument("--rounds", type=int, default=2, help=f"of the part cost: turns of {LOOP_S} s for each arm")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="of the part events")
    parser.add_argument("--pairs", type=int, default=6, help="of the part pictures: pairs of turns, with and without")
    parser.add_argument("--workers", type=int, help="for `dualplane up`, if not its default")
    options = parser.parse_args()
    if min(options.rounds, options.pairs) < 1:
        parser.error("--rounds and --pairs must be 1 or more")
    return options


def main() -> None:
    options, data = parse_options(), data_folder()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        find_mediamtx()
        isolate()
        with tempfile.TemporaryDirectory(prefix="dp-") as folder:
            figures = asyncio.run(run(options, data, Path(folder)))
    except* (ArmFailed, DualplaneError, FileNotFoundError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
