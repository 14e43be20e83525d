"""Tenants on three unequal workers and real brokers, beside a fixed partition and two orders that know no tenants.

python -m benchmarks.tenants --json
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.intervals import Interval, mean_interval
from benchmarks.sharing.arms import ARMS, PARTITION, WORKERS_FPS
from benchmarks.sharing.teams import IMAGE, Team
from benchmarks.sharing.trials import BORROWERS, NEIGHBOURS, POOL_FPS, TENANTS, TRIALS, Figures, Trial, Trials
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.local.processes import ChildProcess
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import say
from dualplane.client import Cluster, Refused, connect
from dualplane.schemas.site.spec import Site
from tests.support.fakes.throttle import NeverThrottles
from tests.support.samples.worst_images import worst_images
from tests.support.testbed.workload import apply_model

LAYERS = 2
TRIALS_OF = {
    "dualplane": tuple(TRIALS),
    "partition": ("busy_hours",),
    "edf": ("weights", *NEIGHBOURS),
    "fcfs": ("weights", *NEIGHBOURS),
}

_PATIENCE_S = 60.0
_WITHOUT_TENANTS = ("edf", "fcfs")
_ROLES = {"scheduler": "scheduler", "migrator": "migrator"} | dict.fromkeys(WORKERS_FPS, "worker")
_COUNTS = ("victim_frames", "victim_misses", "refused")

Rounds = dict[str, dict[str, list[Figures]]]
"""By arm and trial."""


class Bench(LocalCluster):
    """A local cluster whose scheduler, migrator and workers are those of one arm at a time."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, workers=0, disposable=True)
        self._policies: dict[str, object] = dict.fromkeys(("scheduler", "migrator"), ARMS["dualplane"].placement)

    async def switch_to(self, arm: str, cluster: Cluster) -> None:
        """Replaces the services that differ, and waits until every worker has run the model."""
        sharing = ARMS[arm]
        wanted = {name: sharing.scheduling if role == "worker" else sharing.placement for name, role in _ROLES.items()}
        changed = [name for name, policy in wanted.items() if self._policies.get(name) != policy]
        former, self._policies = [self.services[name] for name in changed if name in self.services], dict(wanted)
        for child in former:
            child.terminate()
        for child in former:
            child.stop()
        for name in changed:
            argv = [sys.executable, "-m", "benchmarks.sharing.arms", arm, _ROLES[name], name]
            variables = self._environment | self._credentials(_ROLES[name]) | {"OPENBLAS_NUM_THREADS": "1"}
            self.services[name] = ChildProcess(name, argv, variables, self.folder / "logs" / f"{name}.log")
            self.services[name].start()
        async with asyncio.timeout(_PATIENCE_S):
            unheard = {self.services[name].pid for name in changed}
            while unheard:
                await asyncio.sleep(0.1)
                status = await cluster.status()
                unheard -= {each.pid for each in (*status.workers, *status.services)}
            if changed:  # Or the partition alone would begin with a scheduler and a migrator that have just started.
                await _warm_up(cluster)


async def _warm_up(cluster: Cluster) -> None:
    """With both tenants, since in a partition neither reaches every worker."""
    owner, other = (Team(cluster, tenant, POOL_FPS / 4, random.Random(0), [IMAGE] * 3) for tenant in PARTITION)
    async with other.sending(), owner.sending():
        while len(owner.workers | other.workers) < len(WORKERS_FPS):  # noqa: ASYNC110
            await asyncio.sleep(0.1)


async def run_once(trial: Trial, trials: Trials) -> Figures:
    try:
        return await trial.run(trials) | {"refused": 0}
    except Refused as refusal:
        say(f"refused: {refusal}")
        return trial.if_refused | {"refused": 1}


async def measure(bench: Bench, options: argparse.Namespace) -> Rounds:
    await apply_model(bench, layers=LAYERS)
    async with contextlib.aclosing(bench.gateway()) as gateway:
        await LocalSite(Site.model_validate({"tenants": TENANTS}), bench.folder).apply(gateway)
    await asyncio.to_thread(worst_images)
    rounds: Rounds = defaultdict(lambda: defaultdict(list))
    unthrottled = Cluster(bench.gateway(), throttle=NeverThrottles)
    async with connect(bench.url, bench.token) as cluster, contextlib.aclosing(unthrottled):
        for number in range(options.rounds):
            seed = options.first_seed + number
            arms = [arm for arm in options.arms if number < options.baseline_rounds or arm not in _WITHOUT_TENANTS]
            for arm in arms[:: -1 if number % 2 else 1]:
                await bench.switch_to(arm, cluster)
                for name in TRIALS_OF[arm]:
                    rng = random.Random(f"{name} {seed}")
                    found = await run_once(
                        TRIALS[name], Trials(cluster, unthrottled, options.seconds, rng, arm == "partition")
                    )
                    say(f"{arm} {name} {seed}: " + ", ".join(f"{key} {value:.4g}" for key, value in found.items()))
                    rounds[arm][name].append(found)
    return rounds


def _combined(trials: list[Figures]) -> dict[str, Any]:
    by_key = defaultdict[str, list[float]](list)
    for key, value in (item for figures in trials for item in figures.items()):
        by_key[key].append(value)
    return {key: sum(values) if key in _COUNTS else mean_interval(values) for key, values in by_key.items()}


def _against_partition(ours: list[Figures], theirs: list[Figures]) -> dict[str, Interval]:
    """Each round's two trials had the same seed. A round in which the partition was refused shows no gain."""

    def ratio(key: str, their_key: str = "") -> Interval:
        pairs = zip(ours, theirs, strict=True)
        return mean_interval(0.0 if b["refused"] else a[key] / max(b[their_key or key], 1) for a, b in pairs)

    return {
        "answered": ratio("frames_answered"),
        "on_time": ratio("frames_on_time"),
        "if_it_never_idled": ratio("frames_answered", "frames_a_partition_could_answer"),
        "both_busy": ratio("frames_answered_both_busy"),
    }


def summarise(rounds: Rounds) -> dict[str, Any]:
    """The headline figures are of the worse case: means over the rounds, but the longest `reclaim_s`."""
    arms = {arm: {name: _combined(trials) for name, trials in own.items()} for arm, own in rounds.items()}
    ours = arms["dualplane"]
    on_time = {neighbour: ours[neighbour]["victim_on_time"]["value"] for neighbour in NEIGHBOURS}
    summary = {
        "trials_refused": sum(figures["refused"] for own in arms.values() for figures in own.values()),
        "victim_on_time": min(on_time.values()),
        "victim_on_time_beside": on_time,
        "idle_share_used": min(ours[borrower]["idle_share_used"]["value"] for borrower in BORROWERS),
        "reclaim_s": round(max(each["reclaim_s"] for name in BORROWERS for each in rounds["dualplane"][name]), 2),
        "fairness": ours["weights"]["fairness"]["value"],
        "deadline_misses": {
            arm: mean_interval(1 - each["victim_on_time"] for name in NEIGHBOURS for each in own[name])
            for arm, own in rounds.items()
            if arm != "partition"
        },
    }
    if "partition" in rounds:
        ratios = _against_partition(rounds["dualplane"]["busy_hours"], rounds["partition"]["busy_hours"])
        summary |= {"vs_partition": ratios["answered"]["value"], "vs_partition_in": ratios}
    return summary | {"arms": arms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline-rounds", type=int, default=1, help="of the orders that know no tenants")
    parser.add_argument("--first-seed", type=int, default=0, help="tune on 1000 and up")
    parser.add_argument("--seconds", type=float, default=5.0, help="for which a victim is judged; all trials scale")
    parser.add_argument("--no-baselines", dest="arms", action="store_const", const=["dualplane"], default=list(ARMS))
    options, started_s = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="dualplane-tenants-") as folder:
        bench = Bench(Path(folder))
        with bench.running(restart=False):
            summary = summarise(uvloop.run(measure(bench, options)))
    print(json.dumps(summary | {"seconds": round(time.monotonic() - started_s)}, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
