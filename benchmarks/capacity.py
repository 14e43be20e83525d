"""The most live streams that sites of unequal workers hold while their load shifts, by how streams are placed.

python -m benchmarks.capacity --json                                  # the reported sites; the testbed needs root
python -m benchmarks.capacity --first-seed 1000 --sites 4             # for tuning: other sites, only simulated
python -m benchmarks.capacity --first-seed 1000 --arms static --streams 30   # one trial, with its log
"""

import argparse
import json
import logging
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.placing.arms import ARMS
from benchmarks.placing.figures import Searches, confirmed_figures, simulated_figures
from benchmarks.placing.in_simulator import try_in_simulator
from benchmarks.placing.on_testbed import try_on_testbed
from benchmarks.placing.search import Trial, best_held, bisect, bracket
from benchmarks.placing.sites import MOST_CAMERAS, SitePlan, generate_site
from dualplane.cli.terminal import say
from tests.support.testbed import Network

SITES = 20
CONFIRMED_SITES = 3
CONFIRMED_ARMS = ("dualplane", "static")
PLOT = Path(__file__).parent.parent / "docs" / "results" / "capacity.png"

_LOWEST_PRIORITY = 19


def attempt(try_holding: Callable[[SitePlan, str, int], Trial], seed: int, arm: str, streams: int) -> Trial:
    try:
        return try_holding(generate_site(seed), arm, streams)
    except Exception as error:  # noqa: BLE001 - A trial that crashes has failed, and is not taken again.
        say(f"site {seed}, {arm}: the trial of {streams} streams crashed: {error!r}")
        return Trial(streams, "crashed")


def search_in_simulator(seed: int, arm: str) -> list[Trial]:
    logging.disable(logging.WARNING)
    return _said(f"site {seed}, {arm}", bisect(partial(attempt, try_in_simulator, seed, arm)))


def search_on_testbed(seed: int, arm: str, expected: int) -> list[Trial]:
    return _said(f"site {seed}, {arm}, testbed", bracket(partial(attempt, try_on_testbed, seed, arm), expected))


def _said(subject: str, trials: list[Trial]) -> list[Trial]:
    failures = (
        f"{each.streams} {each.failure}" + (f" at {each.shed_at_s:.0f} s" if each.shed_at_s else "")
        for each in trials
        if each.failure
    )
    best = best_held(trials)
    say(f"{subject}: {best.streams} streams, {best.moves} moves ({', '.join(failures)})")
    return trials


def measure(seeds: range, arms: list[str], confirmed: int, processes: int) -> tuple[Searches, Searches]:
    """The testbeds mostly sleep, so all run at once, and the simulation has what they leave of the cores."""
    every = [(seed, arm) for seed in seeds for arm in arms]
    first = [(seed, arm) for seed, arm in every if seed in seeds[:confirmed] and arm in CONFIRMED_ARMS]
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(processes, context, os.nice, (_LOWEST_PRIORITY,)) as simulators,
        ProcessPoolExecutor(max(len(first), 1), context) as testbeds,
    ):
        simulated = {key: simulators.submit(search_in_simulator, *key) for key in dict.fromkeys([*first, *every])}
        real = {
            key: testbeds.submit(search_on_testbed, *key, best_held(simulated[key].result()).streams) for key in first
        }
        return _by_site({key: simulated[key] for key in every}), _by_site(real)


def _by_site(searches: dict[tuple[int, str], Future[list[Trial]]]) -> Searches:
    by_site: dict[int, dict[str, list[Trial]]] = {}
    for (seed, arm), search in searches.items():
        by_site.setdefault(seed, {})[arm] = search.result()
    return by_site


def show_trial(site: SitePlan, arm: str, streams: int, *, on_testbed: bool) -> None:
    for worker in site.workers:
        print(f"{worker.name}: {worker.speed} cores, {worker.mbps} Mbit/s, stated as {worker.stated_mbps}")
    for camera in site.cameras[:streams]:
        awake = ", ".join(f"{start_s:.0f}-{end_s:.0f} s" for start_s, end_s in camera.awake)
        print(
            f"{camera.name}: {camera.model}, {camera.fps} frames/s of {camera.frame_bytes / 1000:.0f} kB, "
            f"x{camera.dusk.factor:.1f} at night" + (f", group {camera.group}, awake {awake}" if awake else "")
        )
    print((try_on_testbed if on_testbed else try_in_simulator)(site, arm, streams, print))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--first-seed", type=int, default=0, help="tune on 1000 and up")
    parser.add_argument("--sites", type=int, default=SITES)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--confirm", type=int, help=f"sites on the testbed: {CONFIRMED_SITES} from seed 0, else none")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="that simulate")
    parser.add_argument(
        "--streams",
        type=int,
        choices=range(1, MOST_CAMERAS + 1),
        metavar="N",
        help="one trial of the first site and arm; with --confirm 1, on the testbed",
    )
    parser.add_argument("--plot", type=Path, help="by default, a run of the reported sites redraws the docs' plot")
    options, started_s = parser.parse_args(), time.monotonic()
    if options.streams:
        site = generate_site(options.first_seed)
        show_trial(site, options.arms[0], options.streams, on_testbed=bool(options.confirm))
        return
    confirmed = CONFIRMED_SITES * (options.first_seed == 0) if options.confirm is None else options.confirm
    if confirmed:
        with Network():
            pass  # Without root, it says so now.
    seeds = range(options.first_seed, options.first_seed + options.sites)
    simulated, on_testbed = measure(seeds, options.arms, confirmed, options.processes)
    is_reported = (seeds, options.arms, confirmed) == (range(SITES), list(ARMS), CONFIRMED_SITES)
    if plot := options.plot or (is_reported and PLOT):
        from benchmarks.placing import plots  # Each process of the pools would import matplotlib too.

        plots.draw(simulated, on_testbed, plot)
    result = simulated_figures(simulated) | confirmed_figures(simulated, on_testbed)
    result["seconds"] = round(time.monotonic() - started_s)
    if not options.json:  # Each search has been told of as it ended.
        result = {key: value for key, value in result.items() if key not in ("sites", "testbed")}
    print(json.dumps(result, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
