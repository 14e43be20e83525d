"""The most live streams that unequal workers on unequal links hold, by how streams are placed. Needs root.

python -m benchmarks.capacity --json
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.fleet import Fleet
from benchmarks.placing import plots
from benchmarks.placing.arms import ARMS
from benchmarks.placing.mixes import CORES, LAYERS, MIXES, Mix
from benchmarks.placing.search import Search, Trial
from dualplane.cli.terminal import say
from dualplane.client import Refused, connect
from tests.support.testbed import Testbed, WorkerHost
from tests.support.testbed.workload import apply_model

ROOT = Path(__file__).parent.parent
MANAGEMENT_MBPS = 1.0
FIRST_TRIAL = 18

Searches = dict[str, dict[str, Search]]


async def start_arm(testbed: Testbed, arm: str) -> None:
    testbed.network.use_planes(ARMS[arm].planes)
    testbed.spawn(
        testbed.server, "control", [sys.executable, "-m", "benchmarks.placing.arms", arm], PYTHONPATH=str(ROOT)
    )
    await testbed.wait_until_heard("control")


async def try_holding(testbed: Testbed, mix: Mix, name: str, streams: int, settle_s: float, seconds: float) -> Trial:
    async with connect(testbed.url, testbed.token) as cluster:
        try:
            async with Fleet(cluster).running() as fleet:
                await fleet.add(itertools.islice(mix.cameras(name), streams))
                verdict = await fleet.judge(settle_s, seconds)
                moves = sum(len(stream.moves) for stream in (await cluster.status()).streams)
        except Refused:
            return Trial(streams, held=False, failure="refused")
        finally:
            for each in fleet.names:
                await cluster.delete_stream(each, force=True)
    failure = None if verdict.held else "shed" if verdict.shed else "slow"
    return Trial(streams, verdict.held, verdict.p99_s and round(verdict.p99_s * 1000), failure, moves)


async def measure(testbed: Testbed, mix_name: str, options: argparse.Namespace) -> dict[str, Search]:
    """The arms take turns, one trial each."""
    mix, numbers = MIXES[mix_name], itertools.count()
    for model, layers in LAYERS.items():
        await apply_model(testbed, model, layers)
    await start_arm(testbed, "round_robin")  # Which has every worker load and run both models.
    await try_holding(testbed, mix, "warm-up", FIRST_TRIAL // 2, 0.0, 5.0)
    searches = {arm: Search(FIRST_TRIAL) for arm in options.arms}
    while turns := [(arm, streams) for arm, search in searches.items() if (streams := search.next_streams())]:
        for arm, streams in turns:
            await start_arm(testbed, arm)
            trial = await try_holding(testbed, mix, f"t{next(numbers)}", streams, options.settle, options.seconds)
            searches[arm].trials.append(trial)
            say(f"{mix_name}, {arm}: {streams} streams: {trial.failure or 'held'} after {trial.moves} moves")
    return searches


def run_mix(name: str, options: argparse.Namespace) -> dict[str, Search]:
    workers = {
        worker: WorkerHost([MIXES[name].mbps[worker]], cores, MANAGEMENT_MBPS, declare_mbps=True)
        for worker, cores in CORES.items()
    }
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-capacity-") as folder,
        Testbed(Path(folder), workers, control=()).running() as testbed,
        testbed.client.entered(),
    ):
        return uvloop.run(measure(testbed, name, options))


def figures(searches: Searches) -> dict[str, Any]:
    by_mix = {
        mix: {f"vs_{arm}": by_arm["dualplane"].held / max(by_arm[arm].held, 1) for arm in by_arm if arm != "dualplane"}
        for mix, by_arm in searches.items()
    }
    means = {
        key: round(statistics.geometric_mean(max(ratios[key], 1e-9) for ratios in by_mix.values()), 2)
        for key in next(iter(by_mix.values()))
    }
    mixes = {
        mix: {key: round(ratio, 2) for key, ratio in by_mix[mix].items()}
        | {"streams": {arm: search.held for arm, search in by_arm.items()}}
        | {"trials": {arm: [trial._asdict() for trial in search.trials] for arm, search in by_arm.items()}}
        for mix, by_arm in searches.items()
    }
    return means | {"mixes": mixes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--settle", type=float, default=8.0, help="seconds that are not judged, in each trial")
    parser.add_argument("--seconds", type=float, default=15.0, help="that are")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "results" / "capacity.png")
    options = parser.parse_args()
    options.arms = list(dict.fromkeys(["dualplane", *options.arms]))
    searches = {mix: run_mix(mix, options) for mix in options.mixes}
    result = figures(searches)
    plots.draw(searches, options.plot)
    print(json.dumps(result, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
