"""What a second plane is for: commands while the data links are full, and moves and failovers in bursts. Needs root.

python -m benchmarks.planes --json
"""

import argparse
import asyncio
import gc
import json
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from benchmarks.flooding import bursts, commands
from benchmarks.intervals import Interval
from tests.support.testbed import Testbed, WorkerHost

T = TypeVar("T")
Figures = dict[str, float | Interval]


def on_testbed(workers: Mapping[str, WorkerHost], measure: Callable[[Testbed], Awaitable[T]]) -> T:
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-planes-") as folder,
        Testbed(Path(folder), workers).running() as testbed,
        testbed.client.entered(),
    ):
        return asyncio.run(measure(testbed))


def burst_figures(seeds: Sequence[int], connections: int) -> Figures:
    """Both arms at once, so that they meet the same machine. Links limit them, and not the cores."""
    in_step = threading.Barrier(len(bursts.ARMS))

    def run(planes: int) -> list[bursts.Trial]:
        try:
            return on_testbed(bursts.hosts(connections), lambda bed: bursts.measure(bed, planes, seeds, in_step))
        except BaseException:
            in_step.abort()
            raise

    with ThreadPoolExecutor(len(bursts.ARMS)) as threads:
        return bursts.figures_of(dict(zip(bursts.ARMS, threads.map(run, bursts.ARMS), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=5, help="of commands; 0 leaves them out")
    parser.add_argument("--seeds", type=int, default=4, help="of bursts; 0 leaves them out")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--connections", type=int, default=4, help="of each worker's lanes")
    options = parser.parse_args()
    gc.disable()  # A pause to collect would hold up the cameras.
    started_s, figures = time.monotonic(), Figures()
    if options.rounds:
        figures |= on_testbed(commands.hosts(options.connections), lambda bed: commands.measure(bed, options.rounds))
    if seeds := range(options.first_seed, options.first_seed + options.seeds):
        figures |= burst_figures(seeds, options.connections)
    figures["seconds"] = time.monotonic() - started_s
    intervals = {key: each for key, each in figures.items() if isinstance(each, dict)}
    values = {key: each["value"] if isinstance(each, dict) else round(each, 3) for key, each in figures.items()}
    if options.json:
        print(json.dumps(values | {"intervals": intervals}))
        return
    for key, value in values.items():
        print(f"{key}: {value}" + (" ({low} to {high})".format(**intervals[key]) if key in intervals else ""))


if __name__ == "__main__":
    main()
